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
from ..data.listing import AS_FOUND, Reading
from ..data.scenes import Dataset
from ..data.shapes import Shapes
from ..errors import UserError, note, some
from ..model import pretrained
from ..model.inference import checked_factor
from ..model.network import CHECKPOINT, MODEL, MaskRCNN, load_model, model_file
from ..model.pixels import BY_PERCENTILES
from ..model.recipes import BACKBONES, RECIPES, Recipe
from ..training import fitting, starting
from ..training.ranks import Ranks
from ..training.trainer import Trainer
from . import applying, checkpoint, outputs, pictures
from .options import FLAGS, Options, settings, spelt

OUTPUTS = (MODEL, "loss.png", "detections.json", "predictions.png", "metrics.json", CHECKPOINT)


class Stopped(Exception):
    """A signal ended the run, after a checkpoint. The argument is its number."""


def open_data(
    data: Path | None, skip_bad: bool = False, reading: Reading = AS_FOUND, first_format: bool = False
) -> tuple[Dataset, Dataset]:
    if data is None:
        return Shapes(10**6, stream=0), Shapes(100, stream=1)
    return splits.for_training(data, skip_bad, reading, first_format)


def new_model(recipe: Recipe, class_names: list[str], seed: int, backbone_weights: Path | None) -> MaskRCNN:
    np.random.seed(seed)  # The initializers draw from it.
    model = MaskRCNN(recipe, class_names)
    if backbone_weights or recipe.pretrained:
        pretrained.load(model.resnet, backbone_weights or pretrained.fetch(recipe.bottleneck))
    return model


def run(options: Options, device: Any, ranks: Ranks) -> dict[str, Any]:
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
    if options.said and not options.data:
        raise UserError(f"{_flag(next(iter(options.said)))} needs --data")
    first_format = bool(saved and saved.state["run"]["first_format"])
    old = None if saved else _initial_model(options)
    rule = BY_PERCENTILES._replace(channels=old.pixel_rule.channels if old else ())
    reading = Reading.of(options.said, saved.model.pixel_rule if saved else rule)
    training_set, validation_set = open_data(options.data, options.skip_bad, reading, first_format)
    if len(training_set) < ranks.size:
        raise UserError(f"{ranks.size} ranks need a training image each, got {len(training_set)}")
    identity: dict[str, Any] = {
        "data": options.data and str(options.data.resolve()),
        "fingerprint": training_set.fingerprint() if isinstance(training_set, LabelledImages) else None,
        "recipe": options.recipe or ("adaptive" if options.data else "small"),
        "seed": options.seed or 0,
        "skip_bad": options.skip_bad,
        "checkpoint_every": options.checkpoint_every or 50,
        "said": {name: str(v.resolve()) if isinstance(v, Path) else v for name, v in options.said.items()},
        "first_format": first_format,
        "init": options.init and str(options.init.resolve()),
    }
    if saved and identity["fingerprint"] != saved.state["run"]["fingerprint"]:
        raise UserError(
            f"--resume needs the images and labels that {options.out} was started with, "
            f"but those in {options.data} are different"
        )
    model = saved.model if saved else _fitted_model(options, identity, training_set, old, ranks)
    if isinstance(training_set, LabelledImages):
        # Images shrink before they are cropped, or each mask would be as large as the crop's whole field.
        size, shrinking = model.recipe.image_size, min(model.recipe.scale, 1)
        training_set = LabelledImages(
            training_set.entries, training_set.category_ids, size, training_set.rule, shrinking
        )
        # Scoring or drawing them would otherwise fail, once training is over.
        for entry in training_set.entries + getattr(validation_set, "entries", []):
            checked_factor(model.recipe, entry.size)
        _describe(model, len(training_set), len(validation_set))
    if old and isinstance(validation_set, LabelledImages):
        seen = set(old.trained_on)
        if shared := [entry.file.name for entry in validation_set.entries if entry.digest in seen]:
            note(f"Validation images that --init's model was trained on flatter the scores: {some(shared)}.")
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
    pairs["--backbone"] = _backbone(saved.model.recipe), options.backbone
    pairs["--init"] = was.get("init"), options.init and options.init.resolve()
    pairs["mpiexec -n"] = len(saved.state["streams"]), ranks.size
    places = ("images", "labels")
    pairs |= {
        _flag(name): (was["said"].get(name), now) for name, now in options.said.items() if name not in places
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
    return (
        data / Path(path).relative_to(old_data)
        if data and Path(path).is_relative_to(old_data)
        else Path(path)
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _backbone(recipe: Recipe) -> str | None:
    return next((name for name, own in BACKBONES.items() if own["widths"] == recipe.widths), None)


def _initial_model(options: Options) -> MaskRCNN | None:
    if options.init is None:
        return None
    for name in ("recipe", "backbone", "backbone_weights"):
        if getattr(options, name):
            raise UserError(f"{_flag(name)} cannot go with --init, whose model has its own")
    file = model_file(options.init)
    if file.resolve() in [(options.out / name).resolve() for name in OUTPUTS]:
        raise UserError(f"--out must be another folder than that of --init, or the run would replace {file}")
    return load_model(file)


def _fitted_model(
    options: Options, identity: dict[str, Any], dataset: Dataset, old: MaskRCNN | None, ranks: Ranks
) -> MaskRCNN:
    recipe, chosen = RECIPES[identity["recipe"]], options.chosen
    if chosen.get("flips", "both") != "both":
        chosen = {"turns": False} | chosen  # They would undo the user's choice.
    if old:
        recipe, kept = starting.recipe_after(old, dataset.class_names)
        # The others follow a size that the user chooses.
        if chosen.keys() & {"image_size", "scale"}:
            kept = {name: kept[name] for name in ("flips", "turns") if name in kept}
        chosen = kept | chosen
    elif options.backbone:
        recipe = dataclasses.replace(recipe, **BACKBONES[options.backbone])
    if isinstance(dataset, LabelledImages):
        recipe = fitting.fitted(recipe, chosen, dataset, ranks.size)
    elif options.chosen.get("image_size"):
        raise UserError("--image-size needs --data: the generated shapes have one size")
    else:
        recipe = dataclasses.replace(dataclasses.replace(recipe, **chosen), image_size=0)
    if old:
        np.random.seed(identity["seed"])
        model = MaskRCNN(recipe, dataset.class_names)
        starting.inherit(model, old)
    else:
        model = new_model(recipe, dataset.class_names, identity["seed"], options.backbone_weights)
    if isinstance(dataset, LabelledImages):
        digests = [entry.digest for entry in dataset.entries]
        model.record(
            category_ids=list(dataset.category_ids.values()),
            trained_on=list(dict.fromkeys([*digests, *old.trained_on])) if old else digests,
            trained_sides=dataset.sides(),
            pixel_rule=dataset.rule,
        )
    return model


def _describe(model: MaskRCNN, training_images: int, validation_images: int) -> None:
    note(
        f"{training_images:,} images to train on and {validation_images:,} to validate on. "
        f"Classes: {some(model.class_names, 10)}.\nSettings: {settings(model.recipe)}"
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
    def save() -> None:
        with outputs.replacing(out / MODEL) as stream:
            serializers.save_npz(stream, model, compression=False)

    model = trainer.model
    save()  # Scoring may fail or be stopped.
    pictures.draw_losses(out / "loss.png", trainer.history)
    if len(validation_set):
        scores = applying.validate(model, validation_set, out, choose_min_score=True) | {
            "note": applying.FLATTERY
        }
        if isinstance(validation_set, LabelledImages):
            model.record(validated_on=[entry.digest for entry in validation_set.entries])
        save()
    else:
        applying.draw_training_images(model, trainer.dataset, out)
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
