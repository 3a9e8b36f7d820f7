"""The flips and rotations that are safe augmentations for a data set."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ..model.boxes import Array
from ..model.patches import Patch

# For each class. More would not change the answer.
MAX_OUTLINES = 300
THUMBNAIL_SIDE = 8
# A longer mask is sampled at about this many rows or columns.
MAX_SIDE = 512
# Classes with fewer outlines than this say little alone, so they are also tested together.
MIN_OUTLINES = 14


def allowed_augmentations(classes: Iterable[Iterable[Patch]]) -> dict[str, Any]:
    """A recipe's `flips` and `turns`, from each class's masks.

    Objects count as upright if a rotation by 90 or 180 degrees changes a class's mean outline.
    Horizontal flips are left out only if one class is another's mirror image.
    """
    outlines = [np.array([_thumbnail(patch.pixels) for patch in patches]) for patches in classes]
    means = np.array([shapes.mean(axis=0) for shapes in outlines])
    for label, shapes in enumerate(outlines):
        nearest = np.square(means - means[label, :, ::-1]).sum(axis=(1, 2)).argmin()
        if nearest != label and _differ(shapes, shapes[:, :, ::-1]):
            return {"flips": "none", "turns": False}
    if rare := [shapes for shapes in outlines if len(shapes) < MIN_OUTLINES]:
        outlines.append(np.concatenate(rare))
    if any(_differ(shapes, np.rot90(shapes, quarters, (1, 2))) for shapes in outlines for quarters in (1, 2)):
        return {"flips": "horizontal", "turns": False}
    return {"flips": "both", "turns": True}


def _thumbnail(mask: Array) -> Array:
    """The mask, centred in a square to keep its aspect ratio, and shrunk."""
    if max(mask.shape) > MAX_SIDE:
        lines = [
            np.linspace(0, n - 1, -(-n * MAX_SIDE // max(mask.shape))).round().astype(int) for n in mask.shape
        ]
        mask = mask[np.ix_(*lines)]
    # Doubled, a mask has the same margin on both sides.
    margins = [(max(mask.shape) - n,) * 2 for n in mask.shape]
    square = Image.fromarray(np.pad(mask.repeat(2, axis=0).repeat(2, axis=1), margins) * np.uint8(255))
    return np.asarray(square.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)) / 255


def _differ(outlines: Array, transformed: Array) -> bool:
    """Whether the mean change is larger than chance, and large enough to matter.

    The square of their sum is about the sum of their squares if they are random, and n times it if all agree.
    """
    changes = outlines - transformed
    changes[abs(changes) < 0.02] = 0  # rounding
    return np.square(changes.sum(axis=0)).sum() > (8 + len(changes) / 20) * np.square(changes).sum()
