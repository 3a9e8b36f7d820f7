"""Draws docs/roi.png: `python docs/draw_rois.py`. The shading is each op's own gradient."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import minigrad
import minigrad.functions as F

BOX, BINS, SIZE = np.array([[0.7, 1.4, 5.6, 6.7]]), 2, 8
FEATURES = np.random.default_rng(3).random((1, 1, SIZE, SIZE))
PANELS: list[tuple[str, Any, dict[str, Any]]] = [
    ("Average align", F.roi_average_align_2d, {"sampling_ratio": 2}),
    ("Average align, aligned", F.roi_average_align_2d, {"sampling_ratio": 2, "aligned": True}),
    ("Max align", F.roi_max_align_2d, {"sampling_ratio": 2}),
    ("Precise pooling", F.roi_precise_pooling_2d, {}),
    ("Average pooling", F.roi_average_pooling_2d, {}),
    ("Max pooling", F.roi_max_pooling_2d, {}),
]


def draw(axes: Any, title: str, op: Any, options: dict[str, Any]) -> None:
    x = minigrad.Variable(FEATURES)
    op(x, BOX, np.zeros(1, int), BINS, 1.0, **options)[0, 0, 0, 0].backward()
    axes.imshow(x.grad[0, 0], cmap="Blues", vmin=0, vmax=1.4 * x.grad.max())
    for (row, column), weight in np.ndenumerate(x.grad[0, 0]):
        if weight >= 0.005:
            axes.text(column, row + 0.3, f"{weight:.2f}".removeprefix("0"), ha="center", va="center", size=7)

    near, far = BOX.reshape(2, 2) - 0.5 * options.get("aligned", False)
    step = (far - near) / BINS
    for place in np.ndindex(BINS, BINS):
        top, left = near + step * place
        axes.add_patch(Rectangle((left, top), step[1], step[0], fill=False, color="#d95f02", linewidth=1.5))
    if "sampling_ratio" in options:
        ys, xs = (near + (np.arange(2 * BINS)[:, None] + 0.5) * step / 2).T
        axes.plot(*np.meshgrid(xs, ys), "o", color="#d95f02", markersize=3.5)
    axes.set(title=title, xticks=range(SIZE), yticks=range(SIZE))
    axes.set_xticks(np.arange(SIZE) + 0.5, minor=True)
    axes.set_yticks(np.arange(SIZE) + 0.5, minor=True)
    axes.grid(which="minor", color="0.85")
    axes.tick_params(which="both", length=0, labelsize=8)


if __name__ == "__main__":
    figure = Figure((9.6, 6.6), layout="constrained")
    for axes, panel in zip(figure.subplots(2, 3).flat, PANELS):
        draw(axes, *panel)
    figure.savefig(Path(__file__).with_name("roi.png"), dpi=90)
