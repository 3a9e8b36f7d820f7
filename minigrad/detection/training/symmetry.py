"""Which flips and turns leave a data set's objects as they might have been."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ..model.boxes import Array
from ..model.patches import Patch

# Of each class. More would not change the answer.
OUTLINES = 300
CELLS = 8
# A longer mask is sampled at about this many rows or columns.
LONGEST = 512
# A class with fewer outlines can hardly tell, so such classes are also taken together.
FEW = 14


def allowed_moves(classes: Iterable[Iterable[Patch]]) -> dict[str, Any]:
    """A recipe's `flips` and `turns`, from each class's masks.

    Objects have an up if a quarter or a half turn changes a class's mean outline.
    Left and right stay apart only if one class is another's mirror image.
    """
    outlines = [np.array([_thumbnail(patch.pixels) for patch in patches]) for patches in classes]
    means = np.array([own.mean(axis=0) for own in outlines])
    for label, own in enumerate(outlines):
        nearest = np.square(means - means[label, :, ::-1]).sum(axis=(1, 2)).argmin()
        if nearest != label and _differ(own, own[:, :, ::-1]):
            return {"flips": "none", "turns": False}
    if rare := [own for own in outlines if len(own) < FEW]:
        outlines.append(np.concatenate(rare))
    if any(_differ(own, np.rot90(own, quarters, (1, 2))) for own in outlines for quarters in (1, 2)):
        return {"flips": "horizontal", "turns": False}
    return {"flips": "both", "turns": True}


def _thumbnail(mask: Array) -> Array:
    """In the middle of a square, so that tall stays tall."""
    if max(mask.shape) > LONGEST:
        lines = [
            np.linspace(0, n - 1, -(-n * LONGEST // max(mask.shape))).round().astype(int) for n in mask.shape
        ]
        mask = mask[np.ix_(*lines)]
    # Doubled, a mask has the same margin on both sides.
    margins = [(max(mask.shape) - n,) * 2 for n in mask.shape]
    square = Image.fromarray(np.pad(mask.repeat(2, axis=0).repeat(2, axis=1), margins) * np.uint8(255))
    return np.asarray(square.resize((CELLS, CELLS), Image.Resampling.BILINEAR)) / 255


def _differ(outlines: Array, moved: Array) -> bool:
    """Whether the changes point one way: by more than chance, and by enough to matter.

    The square of their sum is about the sum of their squares if they are random, and n times it if all agree.
    """
    changes = outlines - moved
    changes[abs(changes) < 0.02] = 0  # rounding
    return np.square(changes.sum(axis=0)).sum() > (8 + len(changes) / 20) * np.square(changes).sum()
