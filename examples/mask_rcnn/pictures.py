"""The two pictures of a run."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import minigrad.functions as F

from .boxes import Array
from .inference import Detection

MIN_SCORE = 0.5
# With more objects than this in an image, their names would hide them.
MAX_CAPTIONS = 12


def draw_predictions(
    file: Path, images: list[Array], detections: list[list[Detection]], names: list[str]
) -> None:
    columns = min(len(images), 4)
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(4 * columns, 4 * rows + 0.4), layout="constrained")
    figure.suptitle(f"Validation images: each object's best mask, if it scores at least {MIN_SCORE}")
    for i, (image, found) in enumerate(zip(images, detections)):
        shown = _worth_showing(found)
        axes = figure.add_subplot(rows, columns, i + 1)
        axes.imshow(image)
        axes.set_title(f"{len(shown)} found", fontsize=10)
        axes.set_axis_off()
        for j, detection in enumerate(shown):
            name = names[detection.label - 1] if len(shown) <= MAX_CAPTIONS else None
            _draw_detection(axes, detection, colormaps["hsv"](j * 0.382 % 1), name)
        axes.set(xlim=(-0.5, image.shape[1] - 0.5), ylim=(image.shape[0] - 0.5, -0.5))
    figure.savefig(file, dpi=90)


def _draw_detection(axes: Axes, detection: Detection, colour: Any, name: str | None) -> None:
    """A tinted mask and its outline. One with a name also gets a white rim and a caption."""
    box, _, score, mask = detection
    if not mask.pixels.any():
        return
    # A border of zeros closes the outline of a mask that fills its patch.
    pixels = np.pad(mask.pixels, 1)
    y, x = mask.top - 1 + np.arange(pixels.shape[0]), mask.left - 1 + np.arange(pixels.shape[1])
    axes.contourf(x, y, pixels, [0.5, 1.5], colors=[colour], alpha=0.35)
    if name is not None:
        axes.contour(x, y, pixels, [0.5], colors=["white"], linewidths=1.8)
        caption = axes.text(
            box[1], box[0], f"{name} {score:.2f}", color="white", size=8, va="top", clip_on=True
        )
        caption.set(parse_math=False, bbox={"facecolor": "black", "alpha": 0.6, "pad": 1.5, "linewidth": 0})
    axes.contour(x, y, pixels, [0.5], colors=[colour], linewidths=0.9)


def _worth_showing(found: list[Detection]) -> list[Detection]:
    """One object may be found under two classes, whose outlines and captions would cover each other."""
    sure = [detection for detection in found if detection.score >= MIN_SCORE]
    boxes, scores = np.array([d.box for d in sure]).reshape(-1, 4), np.array([d.score for d in sure])
    return [sure[i] for i in F.nms(boxes, scores, 0.7)]


def draw_losses(file: Path, history: list[dict[str, float]]) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    window = max(len(history) // 40, 1)
    for name in history[0]:
        smooth = np.convolve([losses[name] for losses in history], np.ones(window) / window, "valid")
        style: dict[str, Any] = {"color": "black", "linewidth": 2} if name == "total" else {}
        axes.plot(np.arange(len(smooth)) + window, smooth, label=name.replace("_", " "), **style)
    axes.set(
        xlabel="step", ylabel=f"loss (mean of the last {window} steps)", yscale="log", title="Training loss"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(file, dpi=110)
