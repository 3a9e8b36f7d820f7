"""One whole run: data, training, scoring, and the files that it leaves."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from minigrad import serializers

from . import coco, pictures, pretrained, scoring
from .data import Dataset
from .errors import UserError
from .inference import detect
from .model import MaskRCNN
from .recipes import Recipe
from .shapes import Shapes
from .training import train

OUTPUTS = ("model.npz", "loss.png", "detections.json", "predictions.png", "metrics.json")
PICTURED_IMAGES = 12


def open_data(folder: Path | None) -> tuple[Dataset, Dataset]:
    return (Shapes(10**6, stream=0), Shapes(100, stream=1)) if folder is None else coco.open_folder(folder)


def new_model(recipe: Recipe, class_names: list[str], seed: int, backbone_weights: Path | None) -> MaskRCNN:
    np.random.seed(seed)  # The initializers draw from it.
    model = MaskRCNN(recipe, class_names)
    if backbone_weights or recipe.pretrained:
        pretrained.load(model.resnet, backbone_weights or pretrained.fetch())
    return model


def run(
    recipe: Recipe,
    data: Path | None,
    out: Path,
    seed: int,
    backbone_weights: Path | None,
    overwrite: bool,
    device: Any = "cpu",
) -> dict[str, float]:
    if not overwrite and (taken := [name for name in OUTPUTS if (out / name).exists()]):
        raise UserError(f"{out} already holds {', '.join(taken)}. Choose another --out, or pass --overwrite")
    training_set, validation_set = open_data(data)
    model = new_model(recipe, training_set.class_names, seed, backbone_weights).to_device(device)
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"--out must be a folder that can be written, got {out}: {error.strerror}") from None

    history, started = [], time.perf_counter()
    with tqdm(train(model, training_set, seed), "training", recipe.steps, unit="step") as progress:
        for losses in progress:
            history.append(losses)
            progress.set_postfix(loss=f"{_recent_loss(history):.3f}", refresh=False)
    seconds = time.perf_counter() - started

    # The model first, so that a failure in scoring cannot cost the training. An earlier run's scores go.
    serializers.save_npz(out / "model.npz", model, compression=False)
    for name in OUTPUTS[1:]:
        (out / name).unlink(missing_ok=True)
    pictures.draw_losses(out / "loss.png", history)
    metrics = _validate(model, validation_set, out)
    metrics |= {"final_loss": _recent_loss(history), "seconds_per_step": seconds / recipe.steps}
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def _validate(model: MaskRCNN, dataset: Dataset, out: Path) -> dict[str, float]:
    detections = [
        detect(model, dataset[i].image) for i in tqdm(range(len(dataset)), "validating", unit="image")
    ]
    truth = dataset.annotations()
    results = scoring.as_results(detections, truth)
    (out / "detections.json").write_text(json.dumps(results))
    images = [dataset[i].image for i in range(min(len(dataset), PICTURED_IMAGES))]
    pictures.draw_predictions(out / "predictions.png", images, detections, model.class_names)
    return scoring.score(results, truth, model.recipe.detections_per_image)


def _recent_loss(history: list[dict[str, float]]) -> float:
    """One step's loss depends mostly on its crops, so the last 20 are averaged."""
    return statistics.fmean(losses["total"] for losses in history[-20:])
