"""Saving the trainer, or a part of it, as a run goes on."""

import dataclasses
import glob
import re
import string
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrad._errors import bad_type, integer
from minigrad.serializers import load_npz, save_npz
from minigrad.training.extension import PRIORITY_SNAPSHOT, Extension


def snapshot(
    savefun: Callable[[str, Any], Any] | None = None,
    filename: str | Callable[[Any], str] = "snapshot_iter_{.updater.iteration}",
    *,
    target: Any = None,
    condition: Callable[[], bool] | None = None,
    snapshot_on_error: bool = False,
    n_retains: int = -1,
    autoload: bool = False,
) -> Extension:
    """An extension that saves the trainer, or `target`, by default each epoch and after all other extensions.

    `filename` is formatted with the trainer, or is a function of it. `savefun(path, target)` defaults to
    `save_npz`, and the file gets its name only once it is whole. Nothing is saved while `condition()` is
    false. `snapshot_on_error` also saves when the run fails.

    A positive `n_retains` deletes all but that many of the newest, and `autoload` starts the run from the
    newest. Both look in the trainer's folder, for `filename` with a number for each field.
    """
    if (integer("snapshot", "n_retains", n_retains) > 0 or autoload) and not isinstance(filename, str):
        raise bad_type("snapshot", "filename", "be a string for n_retains or autoload", repr(filename))
    if not (savefun is None or callable(savefun)):
        raise bad_type("snapshot", "savefun", "be a function (the name is filename=)", repr(savefun))
    return _Snapshot(savefun, filename, target, condition, snapshot_on_error, n_retains, autoload)


def snapshot_object(target: Any, filename: Any, savefun: Any = None, **kwargs: Any) -> Extension:
    """`snapshot` of `target`, such as a link."""
    return snapshot(savefun, filename, target=target, **kwargs)


@dataclasses.dataclass(eq=False)
class _Snapshot(Extension):
    trigger = 1, "epoch"
    priority = PRIORITY_SNAPSHOT
    _whole_at = -1  # The iteration of the last snapshot, or the one that the run began at.

    savefun: Any
    filename: Any
    target: Any
    condition: Any
    snapshot_on_error: bool
    n_retains: int
    autoload: bool

    def initialize(self, trainer: Any) -> None:
        if self.autoload and (files := self._files(trainer)):
            load_npz(files[-1], trainer if self.target is None else self.target)
        self._whole_at = trainer.updater.iteration

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self._save(trainer, self.n_retains)
            self._whole_at = trainer.updater.iteration

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        # An update that failed has not counted, and must not put half a step in place of a whole one.
        if self.snapshot_on_error and not (
            trainer.updater.iteration == self._whole_at and self._path(trainer).exists()
        ):
            self._save(trainer)

    def _path(self, trainer: Any) -> Path:
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        return Path(trainer.out, name)

    def _save(self, trainer: Any, n_retains: int = -1) -> None:
        if not trainer.is_writer:
            return
        path, target = self._path(trainer), trainer if self.target is None else self.target
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.savefun in (None, save_npz):
            save_npz(path, target)
        else:
            with tempfile.TemporaryDirectory(".partial", ".", path.parent) as folder:
                self.savefun(str(partial := Path(folder, path.name)), target)
                partial.replace(path)
        if n_retains > 0:
            older = [file for file in self._files(trainer) if file != path]
            for file in older[::-1][n_retains - 1 :]:
                file.unlink()

    def _files(self, trainer: Any) -> list[Path]:
        """Oldest first. Where a disk's clock cannot tell, the numbers in their names do."""
        parts = string.Formatter().parse(self.filename)
        # A NUL, which no path has, stands for each field.
        form = str(Path(trainer.out, "".join(text + "\0" * (key is not None) for text, key, _, _ in parts)))
        pattern, ages = re.escape(form).replace("\0", r"(\d+(?:\.\d+)?)"), {}
        for file in map(Path, glob.glob(glob.escape(form).replace("\0", "*"), include_hidden=True)):
            if match := re.fullmatch(pattern, str(file)):
                ages[file] = file.stat().st_mtime_ns, list(map(float, match.groups()))
        return sorted(ages, key=ages.__getitem__)
