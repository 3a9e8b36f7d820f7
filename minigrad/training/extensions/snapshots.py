"""Saving the trainer, or a part of it, as a run goes on."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrad._errors import bad_type, bad_value, check_flags, integer
from minigrad.backends.replacing import remove_leftovers, replacing_by_name
from minigrad.serializers import load_npz, save_npz
from minigrad.training.extension import PRIORITY_SNAPSHOT, Extension
from minigrad.training.extensions.snapshot_files import SnapshotFiles, has_fields, time_field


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
    `save_npz`. It writes in an empty folder, whose files move to the trainer's once complete. Nothing
    is saved while `condition()` is false. `snapshot_on_error` also saves when the run fails.

    A positive `n_retains` keeps that many files up to the present iteration, and `autoload` starts the run
    from the highest iteration. Both look in the trainer's folder, for `filename` with numbers in its fields.
    """
    check_flags("snapshot", snapshot_on_error=snapshot_on_error, autoload=autoload)
    if integer("snapshot", "n_retains", n_retains) > 0 or autoload:
        if not isinstance(filename, str):
            raise bad_type("snapshot", "filename", "be a string for n_retains or autoload", repr(filename))
        holds_iteration = target is None and savefun in (None, save_npz)
        if has_fields(filename) and not (time_field(filename) or holds_iteration):
            rule = "have {.updater.iteration} or {.updater.epoch} for n_retains or autoload"
            raise bad_value("snapshot", "filename", rule, repr(filename))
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
        if isinstance(self.filename, str):
            files = SnapshotFiles(self.filename, trainer)
            remove_leftovers(files.example)
            if self.autoload and (times := files.times()):
                load_npz(max(times, key=times.__getitem__), trainer if self.target is None else self.target)
        self._whole_at = trainer.updater.iteration

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self._save(trainer, self.n_retains)
            self._whole_at = trainer.updater.iteration

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        # A failed update is not counted, and its partial step must not replace a complete one.
        is_new_iteration = trainer.updater.iteration != self._whole_at
        if self.snapshot_on_error and (is_new_iteration or not self._path(trainer).exists()):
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
            with replacing_by_name(path) as partial:
                self.savefun(str(partial), target)
        if n_retains > 0 and path in (times := SnapshotFiles(self.filename, trainer).times()):
            # Later files are of a run that went further than this one has.
            older = [file for file in times if file != path and times[file] <= times[path]]
            for file in sorted(older, key=times.__getitem__, reverse=True)[n_retains - 1 :]:
                file.unlink()
