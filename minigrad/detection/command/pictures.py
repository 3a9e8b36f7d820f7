"""Pictures of predictions and of the losses."""

import collections
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import short_list
from ..model.boxes import Array
from ..model.inference import Detection
from ..model.network import MIN_SCORE
from ..model.resizing import resize
from .outputs import writing

# With more objects than this in an overlay, their names would hide them. Colours then tell the classes.
MAX_CAPTIONS = 30
# An overlay's longer side is its image's, kept in this range so that captions can be read.
OVERLAY_SIDES = (640, 2048)


class Panel(NamedTuple):
    """One image and the detections to draw on it."""

    image: Array
    size: tuple[int, ...]  # before any shrinking, as the detections have it
    shown: list[Detection]

    def above(self, min_score: float) -> "Panel":
        return self._replace(shown=[detection for detection in self.shown if detection.score >= min_score])


def panel(image: Array, found: list[Detection], longer_side: int, min_score: float = MIN_SCORE) -> Panel:
    size = image.shape[:2]
    shrunk = resize(image, longer_side) if max(size) > longer_side else image
    return Panel(shrunk, size, found).above(min_score)


def count_text(panel: Panel, names: list[str]) -> str:
    counts = collections.Counter(names[detection.label - 1] for detection in panel.shown)
    return short_list(f"{count} {name}" for name, count in counts.most_common()) or "nothing found"


def draw_predictions(file: Path, panels: list[Panel], names: list[str], title: str = "") -> None:
    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4 * columns, 4 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    for i, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, i)
        axes.set_title(count_text(panel, names), fontsize=10, parse_math=False)
        _draw_panel(axes, panel, names, MAX_CAPTIONS // 2)
    _save(figure, file, 90)


def draw_overlay(file: Path, panel: Panel, names: list[str], scores: bool = True) -> None:
    side = np.clip(max(panel.size), *OVERLAY_SIDES)
    height, width = (max(round(n * side / max(panel.size)), 1) for n in panel.size)
    dpi = side / 6.4
    # Matplotlib rounds the number of pixels down.
    figure = Figure(figsize=((width + 0.01) / dpi, (height + 0.01) / dpi))
    _draw_panel(figure.add_axes((0, 0, 1, 1)), panel, names, MAX_CAPTIONS, scores)
    _save(figure, file, dpi)


def _draw_panel(axes: Axes, panel: Panel, names: list[str], max_captions: int, scores: bool = True) -> None:
    height, width = panel.size
    axes.imshow(panel.image, extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    axes.set_axis_off()
    captioned = len(panel.shown) <= max_captions
    for i, detection in enumerate(panel.shown):
        by_class = not captioned and len(names) > 1
        colour = _colour(detection.label if by_class else i)
        caption = names[detection.label - 1] + (f" {detection.score:.2f}" if scores else "")
        _draw_detection(axes, detection, colour, caption if captioned else None, width)
    if not captioned:
        for label, count in collections.Counter(d.label for d in panel.shown).most_common(20):
            marker = "s" if len(names) > 1 else ""
            axes.plot([], [], " ", marker=marker, color=_colour(label), label=f"{count} {names[label - 1]}")
        for text in axes.legend(loc="upper right", fontsize=8, handlelength=1).get_texts():
            text.set_parse_math(False)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))


def _colour(number: int) -> Any:
    return colormaps["hsv"](number * 0.382 % 1)


def _save(figure: Figure, file: Path, dpi: float) -> None:
    with writing(file) as stream:
        figure.savefig(stream, format="png", dpi=dpi)


def _draw_detection(axes: Axes, detection: Detection, colour: Any, name: str | None, width: int) -> None:
    """A tinted mask and its outline. One with a name also gets a white rim and a caption."""
    box, _, _, mask = detection
    if not mask.pixels.any():
        return
    # A border of zeros closes the outline of a mask that fills its patch.
    pixels = np.pad(mask.pixels, 1)
    y, x = mask.top - 1 + np.arange(pixels.shape[0]), mask.left - 1 + np.arange(pixels.shape[1])
    axes.contourf(x, y, pixels, [0.5, 1.5], colors=[colour], alpha=0.35)
    if name is not None:
        axes.contour(x, y, pixels, [0.5], colors=["white"], linewidths=1.8)
        # A caption that started near the right edge would run off it.
        start, side = (box[3], "right") if box[1] > 0.8 * width else (box[1], "left")
        caption = axes.text(start, box[0], name, color="white", size=8, va="top", ha=side)
        caption.set_clip_on(True)
        caption.set(parse_math=False, bbox={"facecolor": "black", "alpha": 0.6, "pad": 1.5, "linewidth": 0})
    axes.contour(x, y, pixels, [0.5], colors=[colour], linewidths=0.9)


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
    _save(figure, file, 110)
