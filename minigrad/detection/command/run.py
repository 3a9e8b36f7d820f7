"""One whole training run: data, steps, checkpoints, scoring, and the files that it leaves."""

import contextlib
import dataclasses
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from minigrad import serializers

from ..data import splits
from ..data.dataset import LabelledImages
from ..data.scenes import Dataset
from ..data.shapes import Shapes
from ..errors import UserError, note, some
from ..model import pretrained
from ..model.network import MaskRCNN
from ..model.recipes import RECIPES, Recipe
from ..training import scaling
from ..training.ranks import Ranks
from ..training.trainer import Trainer
from . import applying, checkpoint, outputs, pictures
from .options import FLAGS, Options

CHECKPOINT = "checkpoint.npz"
OUTPUTS = ("model.npz", "loss.png", "detections.json", "predictions.png", "metrics.json", CHECKPOINT)


class Stopped(Exception):
    """A signal ended the run, after a checkpoint. The argument is its number."""


def open_data(data: Path | None, skip_bad: bool = False) -> tuple[Dataset, Dataset]:
    if data is None:
        return Shapes(10**6, stream=0), Shapes(100, stream=1)
    return splits.for_training(data, skip_bad)


def new_model(recipe: Recipe, class_names: list[str], seed: int, backbone_weights: Path | None) -> MaskRCNN:
    np.random.seed(seed)  # The initializers draw from it.
    model = MaskRCNN(recipe, class_names)
    if backbone_weights or recipe.pretrained:
        pretrained.load(model.resnet, backbone_weights or pretrained.fetch())
    return model


def run(options: Options, device: Any, ranks: Ranks) -> dict[str, float]:
    """Every rank trains. The first alone reads and writes --out, and gets the scores."""
    out, first = options.out, ranks.rank == 0
    with contextlib.ExitStack() as stack:
        with ranks.together():
            content = _earlier_run(options) if first else None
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


def _earlier_run(options: Options) -> bytes | None:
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


def prepare(
    options: Options, saved: checkpoint.Checkpoint | None, device: Any, ranks: Ranks
) -> tuple[Trainer, Dataset, dict[str, Any]]:
    """The trainer, the validation set, and what a checkpoint must know of this run."""
    if saved:
        options = _resumed(options, saved, ranks)
    training_set, validation_set = open_data(options.data, options.skip_bad)
    if len(training_set) < ranks.size:
        raise UserError(f"{ranks.size} ranks need a training image each, got {len(training_set)}")
    identity: dict[str, Any] = {
        "data": options.data and str(options.data.resolve()),
        "fingerprint": training_set.fingerprint() if isinstance(training_set, LabelledImages) else None,
        "recipe": options.recipe or ("aligned" if options.data else "small"),
        "seed": options.seed or 0,
        "skip_bad": options.skip_bad,
        "checkpoint_every": options.checkpoint_every or 50,
    }
    if saved and identity["fingerprint"] != saved.state["run"]["fingerprint"]:
        raise UserError(
            f"--resume needs the images and labels that {options.out} was started with, "
            f"but those in {options.data} are different"
        )
    model = saved.model if saved else _fitted_model(options, identity, training_set, ranks)
    if isinstance(training_set, LabelledImages):
        training_set = LabelledImages(
            training_set.entries, training_set.category_ids, model.recipe.image_size
        )
        _describe(model, len(training_set), len(validation_set))
    trainer = Trainer(model.to_device(device), training_set, identity["seed"], ranks)
    if saved:
        saved.restore(trainer)
        note(f"Resuming after step {len(trainer.history):,} of {model.recipe.steps:,}.")
    return trainer, validation_set, identity


def _resumed(options: Options, saved: checkpoint.Checkpoint, ranks: Ranks) -> Options:
    """The run's own options. One that is given again must agree, but the data may have moved."""
    was = saved.state["run"]
    pairs = {FLAGS[name]: (getattr(saved.model.recipe, name), now) for name, now in options.chosen.items()}
    pairs |= {"--recipe": (was["recipe"], options.recipe), "--seed": (was["seed"], options.seed)}
    pairs["mpiexec -n"] = len(saved.state["streams"]), ranks.size
    if changed := [
        f"{flag} {old}, not {new}" for flag, (old, new) in pairs.items() if new not in (None, old)
    ]:
        raise UserError(
            f"--resume needs the options that {options.out} was started with: {'; '.join(changed)}"
        )
    return dataclasses.replace(
        options,
        data=options.data or (was["data"] and Path(was["data"])),
        recipe=was["recipe"],
        seed=was["seed"],
        checkpoint_every=options.checkpoint_every or was["checkpoint_every"],
        skip_bad=options.skip_bad or was["skip_bad"],
    )


def _fitted_model(options: Options, identity: dict[str, Any], dataset: Dataset, ranks: Ranks) -> MaskRCNN:
    recipe, seed, weights = RECIPES[identity["recipe"]], identity["seed"], options.backbone_weights
    if not isinstance(dataset, LabelledImages):
        if options.chosen.get("image_size"):
            raise UserError("--image-size needs --data: the generated shapes have one size")
        return new_model(dataclasses.replace(recipe, **options.chosen), dataset.class_names, seed, weights)
    recipe = scaling.fit(recipe, options.chosen, dataset.object_sizes(), len(dataset), ranks.size)
    model = new_model(recipe, dataset.class_names, seed, weights)
    model.record_data(list(dataset.category_ids.values()), [entry.digest for entry in dataset.entries])
    return model


def _describe(model: MaskRCNN, training_images: int, validation_images: int) -> None:
    recipe = model.recipe
    note(
        f"{training_images:,} images to train on and {validation_images:,} to validate on. "
        f"Classes: {some(model.class_names, 10)}.\n"
        f"Settings: --image-size {recipe.image_size} --crop-size {recipe.crop} --anchor-sizes "
        f"{','.join(map(str, recipe.anchor_sizes))} --steps {recipe.steps} "
        f"--batch-size {recipe.batch_size} --lr {recipe.learning_rate:g}"
    )


def _train(trainer: Trainer, options: Options, identity: dict[str, Any]) -> None:
    file, steps, kept = options.out / CHECKPOINT, trainer.model.recipe.steps, len(trainer.history)
    with _deferred_signals() as received:
        if kept == 0:
            # An earlier run's results go, or they would pass for this one's. Then the folder is this run's.
            for name in OUTPUTS if trainer.ranks.rank == 0 else ():
                if name != CHECKPOINT:
                    (options.out / name).unlink(missing_ok=True)
            checkpoint.save(file, trainer, identity)
        try:
            for step in (
                bar := tqdm(range(kept + 1, steps + 1), "training", steps, unit="step", initial=kept)
            ):
                started = time.perf_counter()
                trainer.step()
                trainer.seconds += time.perf_counter() - started
                bar.set_postfix(loss=f"{_recent_loss(trainer.history):.3f}", refresh=False)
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


def _finish(trainer: Trainer, validation_set: Dataset, out: Path) -> dict[str, float]:
    with outputs.replacing(out / "model.npz") as stream:
        serializers.save_npz(stream, trainer.model, compression=False)
    pictures.draw_losses(out / "loss.png", trainer.history)
    metrics = applying.validate(trainer.model, validation_set, out) | {
        "final_loss": _recent_loss(trainer.history),
        "seconds_per_step": trainer.seconds / len(trainer.history),
    }
    outputs.write_json(out / "metrics.json", metrics, indent=2)
    return metrics


def _recent_loss(history: list[dict[str, float]]) -> float:
    """One step's loss depends mostly on its crops, so the last 20 are averaged."""
    return statistics.fmean(losses["total"] for losses in history[-20:])
