"""Anchors, and the boxes that the proposal head makes of them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import minigrad
import minigrad.functions as F

from . import boxes
from .boxes import Array
from .recipes import ANCHOR_RATIOS

# NMS of up to this many boxes runs on the host. On a GPU it would take two dozen launches and three waits.
FEW_BOXES = 1024


def make_anchors(
    image_size: tuple[int, ...],
    map_sizes: list[tuple[int, ...]],
    sizes: Sequence[int],
    ratios: Sequence[float] = ANCHOR_RATIOS,
) -> list[Array]:
    """For each level, its anchors in the order of the proposal head's outputs."""
    anchors = []
    for map_size, size in zip(map_sizes, sizes):
        stretch = np.sqrt(ratios)[:, None]
        halves = np.round(np.hstack([size * stretch, size / stretch]) / 2).clip(1)
        strides = np.floor_divide(image_size, map_size)
        centres = np.indices(map_size).reshape(2, -1).T[:, None] * strides
        corners = np.concatenate([centres - halves, centres + halves], axis=2, dtype=np.float32)
        anchors.append(corners.reshape(-1, 4))
    return anchors


def propose(
    anchors: list[Array],
    logits: Array,
    codes: Array,
    image_size: tuple[int, ...],
    per_level: int,
    total: int,
    device: Any = "cpu",
) -> Array:
    """One image's best boxes: the top of each level, after NMS within that level."""
    edges = np.cumsum([0] + [len(level) for level in anchors])
    best = [a + np.argsort(-logits[a:b], kind="stable")[:per_level] for a, b in itertools.pairwise(edges)]
    rows, levels = np.concatenate(best), boxes.image_indices(best)
    found = boxes.clip(boxes.decode(np.concatenate(anchors)[rows], codes[rows]), image_size)
    nonempty = (boxes.sizes(found) >= 1e-3).all(axis=1)
    found = found[nonempty]
    nms_device = minigrad.get_device(device if len(found) > FEW_BOXES else "cpu")
    corners, scores, groups = nms_device.send([found, logits[rows[nonempty]], levels[nonempty]])
    return found[minigrad.cuda.to_cpu(F.nms(corners, scores, 0.7, groups=groups)[:total])]
