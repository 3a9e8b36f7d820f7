"""`train --resume`: the checkpoint to continue from, and the options that its run began with."""

import dataclasses
from pathlib import Path

from ..errors import UserError, note
from ..model.network import CHECKPOINT
from ..model.recipes import BACKBONES, Recipe
from ..training.ranks import Ranks
from . import checkpoint, outputs
from .options import FLAGS, Options, flag_of, spelt
from .outputs import OUTPUTS


def read_checkpoint(options: Options) -> bytes | None:
    """The checkpoint to go on from, if there is one."""
    file = options.out / CHECKPOINT
    if options.resume and file.exists():
        try:
            return file.read_bytes()
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}") from None
    if not options.overwrite:
        remedy = "--resume or --overwrite" if file.exists() else "--overwrite: it has no checkpoint to resume"
        outputs.refuse_existing(options.out, OUTPUTS, remedy)
    if options.resume and not (options.data or options.recipe):
        # A mistyped --out must not start a run on the generated shapes.
        raise UserError(
            f"--resume needs a checkpoint, but {options.out} holds none. "
            "Check --out, or give --data or --recipe to start from the beginning"
        )
    if options.resume:
        note(f"{options.out} holds no checkpoint, so training starts from the beginning.")
    return None


def resumed_options(options: Options, saved: checkpoint.Checkpoint, ranks: Ranks) -> Options:
    """The run's own options. One that is given again must agree, but the data may have moved."""
    was = saved.state["run"]
    pairs = {FLAGS[name]: (getattr(saved.model.recipe, name), now) for name, now in options.chosen.items()}
    pairs |= {"--recipe": (was["recipe"], options.recipe), "--seed": (was["seed"], options.seed)}
    pairs["--backbone"] = _backbone(saved.model.recipe), options.backbone
    pairs["--init"] = was.get("init"), options.init and options.init.resolve()
    pairs["mpiexec -n"] = len(saved.state["streams"]), ranks.size
    places = ("images", "labels")
    pairs |= {
        flag_of(name): (was["said"].get(name), now)
        for name, now in options.said.items()
        if name not in places
    }
    if changed := [
        f"{flag} {spelt(old)}, not {spelt(new)}"
        for flag, (old, new) in pairs.items()
        if new is not None and spelt(new) != spelt(old)
    ]:
        raise UserError(
            f"--resume needs the options that {options.out} was started with: {'; '.join(changed)}"
        )
    return dataclasses.replace(
        options,
        data=options.data or (was["data"] and Path(was["data"])),
        said={
            name: _moved(value, was["data"], options.data) if name in places else value
            for name, value in was["said"].items()
        }
        | options.said,
        init=was.get("init") and Path(was["init"]),
        recipe=was["recipe"],
        seed=was["seed"],
        checkpoint_every=options.checkpoint_every or was["checkpoint_every"],
        skip_bad=options.skip_bad or was["skip_bad"],
    )


def _moved(path: str, old_data: str, data: Path | None) -> Path:
    """A folder within --data has moved with it."""
    is_inside = Path(path).is_relative_to(old_data)
    return data / Path(path).relative_to(old_data) if data and is_inside else Path(path)


def _backbone(recipe: Recipe) -> str | None:
    return next((name for name, own in BACKBONES.items() if own["widths"] == recipe.widths), None)
