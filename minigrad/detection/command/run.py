"""One whole training run: data, steps, checkpoints, scoring, and the files that it leaves."""

import contextlib
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..data.dataset import LabelledImages
from ..data.scenes import Dataset
from ..errors import UserError, note
from ..model.network import CHECKPOINT, MODEL
from ..training.ranks import Ranks
from ..training.trainer import Trainer
from . import checkpoint, evaluating, outputs, pictures
from .options import Options
from .outputs import OUTPUTS
from .preparing import prepare
from .resuming import read_checkpoint


class Stopped(Exception):
    """A signal ended the run, after a checkpoint. The argument is its number."""


def run(options: Options, device: Any, ranks: Ranks) -> dict[str, Any]:
    """Every rank trains. The first alone reads and writes --out, and gets the scores."""
    out, first = options.out, ranks.rank == 0
    with contextlib.ExitStack() as stack:
        with ranks.together():
            content = read_checkpoint(options) if first else None
        content = ranks.from_first(content)
        with ranks.together():
            saved = None if content is None else checkpoint.load(out / CHECKPOINT, content)
            trainer, validation_set, identity = prepare(options, saved, device, ranks)
            if first:
                stack.enter_context(outputs.claimed(out))
                # Again, as checking the data can take minutes, in which another run may have come and gone.
                if saved is None and not options.overwrite:
                    outputs.refuse_existing(out, OUTPUTS, "--overwrite")
        del content, saved
        if len(set(ranks.share(identity["fingerprint"]))) > 1:
            raise UserError("--data must hold the same images and labels on every machine")
        _train(trainer, options, identity)
        return _finish(trainer, validation_set, out) if first else {}


def _train(trainer: Trainer, options: Options, identity: dict[str, Any]) -> None:
    file, steps, kept = options.out / CHECKPOINT, trainer.model.recipe.steps, len(trainer.history)
    with _deferred_signals() as received:
        if kept == 0:
            # An earlier run's results go, or they would pass for this one's. Then the folder is this run's.
            for name in OUTPUTS if trainer.ranks.rank == 0 else ():
                if name != CHECKPOINT:
                    (options.out / name).unlink(missing_ok=True)
            checkpoint.save(file, trainer, identity)
        bar = tqdm(range(kept + 1, steps + 1), "training", steps, unit="step", initial=kept, disable=None)
        try:
            for step in bar:
                started = time.perf_counter()
                trainer.step()
                trainer.seconds += time.perf_counter() - started
                bar.set_postfix(loss=f"{_recent_loss(trainer.history):.3f}", refresh=False)
                if bar.disable and step % max(steps // 10, 50) == 0:
                    note(f"Step {step:,} of {steps:,}: loss {_recent_loss(trainer.history):.3f}")
                # Ranks may hear of a signal at different steps, and must stop at the same one.
                number = max(trainer.ranks.share(max(received, default=0)))
                if number or step % identity["checkpoint_every"] == 0 or step == steps:
                    checkpoint.save(file, trainer, identity)
                    kept = step
                if number:
                    bar.close()
                    note(f"Stopped after step {step:,} of {steps:,}. To go on, pass --resume.")
                    raise Stopped(number)
        except UserError as error:
            bar.close()
            raise UserError(f"{error}\nThe last good checkpoint, of step {kept:,}, is {file}") from None


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, since only the state between two steps is worth saving."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, frame: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)


def _finish(trainer: Trainer, validation_set: Dataset, out: Path) -> dict[str, Any]:
    model = trainer.model
    outputs.write_model(out / MODEL, model)  # Scoring may fail or be stopped.
    pictures.draw_losses(out / "loss.png", trainer.history)
    if len(validation_set):
        scores = evaluating.validate(model, validation_set, out, choose_min_score=True)
        scores["note"] = evaluating.FLATTERY
        if isinstance(validation_set, LabelledImages):
            model.record(validated_on=[entry.digest for entry in validation_set.entries])
        outputs.write_model(out / MODEL, model)
    else:
        evaluating.draw_training_images(model, trainer.dataset, out)
        scores = dict.fromkeys(["mask_ap", "mask_ap50", "box_ap"]) | {"min_score": model.min_score}
    metrics = scores | {
        "final_loss": _recent_loss(trainer.history),
        "seconds_per_step": trainer.seconds / len(trainer.history),
    }
    outputs.write_json(out / "metrics.json", metrics, indent=2)
    return metrics


def _recent_loss(history: list[dict[str, float]]) -> float:
    """One step's loss depends mostly on its crops, so the last 20 are averaged."""
    return statistics.fmean(losses["total"] for losses in history[-20:])
