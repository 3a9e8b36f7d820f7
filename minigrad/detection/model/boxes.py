"""Box arithmetic on plain arrays. A box is (y1, x1, y2, x2), and pixel k covers [k, k + 1]."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A box may grow by this factor at most, which keeps exp finite for an untrained network.
MAX_LOG_GROWTH = math.log(1000 / 16)


def sizes(boxes: Array) -> Array:
    return boxes[:, 2:] - boxes[:, :2]


def iou(a: Array, b: Array) -> Array:
    """Intersection over union, as (len(a), len(b))."""
    height = np.minimum(a[:, 2:3], b[:, 2]) - np.maximum(a[:, 0:1], b[:, 0])
    width = np.minimum(a[:, 3:4], b[:, 3]) - np.maximum(a[:, 1:2], b[:, 1])
    intersection = np.maximum(height, 0) * np.maximum(width, 0)
    return intersection / (sizes(a).prod(axis=1)[:, None] + sizes(b).prod(axis=1) - intersection)


def encode(sources: Array, targets: Array) -> Array:
    """The box codes: the centre's shift, in units of the source's size, and the log of the size ratio."""
    shift = (targets[:, :2] + targets[:, 2:] - sources[:, :2] - sources[:, 2:]) / 2
    return np.concatenate([shift / sizes(sources), np.log(sizes(targets) / sizes(sources))], axis=1)


def decode(sources: Array, codes: Array) -> Array:
    centres = (sources[:, :2] + sources[:, 2:]) / 2 + codes[:, :2] * sizes(sources)
    halves = np.exp(np.minimum(codes[:, 2:], MAX_LOG_GROWTH)) * sizes(sources) / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def clip(boxes: Array, image_size: tuple[int, ...]) -> Array:
    return np.clip(boxes, 0, np.array(image_size * 2, boxes.dtype))


def expand(boxes: Array, fraction: float) -> Array:
    """The boxes with each edge moved out by `fraction` of the side."""
    margins = sizes(boxes) * fraction
    return np.concatenate([boxes[:, :2] - margins, boxes[:, 2:] + margins], axis=1)


def from_masks(masks: Array) -> Array:
    """The tightest box of each mask of (K, H, W), none of which is empty."""
    lines: list[Any] = [masks.any(axis=2), masks.any(axis=1)]
    starts = [line.argmax(axis=1) for line in lines]
    stops = [line.shape[1] - line[:, ::-1].argmax(axis=1) for line in lines]
    return np.stack(starts + stops, axis=1).astype(np.float32)


def image_indices(per_image: list[Array]) -> Array:
    """The image index of each row, once the rows of all images are concatenated."""
    return np.repeat(np.arange(len(per_image)), [len(rows) for rows in per_image])
