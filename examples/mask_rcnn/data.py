"""Labelled images, and the random crops that are trained on."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import boxes
from .boxes import Array
from .errors import UserError

# An object with fewer pixels than this in a crop is left out of it.
MIN_PIXELS = 4


class Patch(NamedTuple):
    """A mask kept as the part of the image that holds it. Hundreds of whole ones would not fit in memory."""

    top: int
    left: int
    pixels: Array

    @classmethod
    def of(cls, mask: Array) -> "Patch":
        top, left, bottom, right = map(int, boxes.around(mask[None])[0])
        return cls(top, left, mask[top:bottom, left:right].astype(bool))

    def window(self, top: int, left: int, height: int, width: int) -> Array:
        """The mask within a window of the image."""
        out = np.zeros((height, width), bool)
        y, x = self.top - top, self.left - left
        seen = self.pixels[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
        out[max(y, 0) : max(y, 0) + seen.shape[0], max(x, 0) : max(x, 0) + seen.shape[1]] = seen
        return out


class Scene(NamedTuple):
    image: Array  # RGB bytes, (H, W, 3)
    masks: list[Patch]
    labels: list[int]  # from 1


class Dataset(Protocol):
    class_names: list[str]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scene: ...

    def annotations(self) -> dict[str, Any]:
        """The truth in COCO's format, with images in index order and categories in label order."""


@dataclasses.dataclass(frozen=True)
class Example:
    image: Array
    masks: Array  # (K, H, W)
    boxes: Array
    labels: Array


def random_crop(dataset: Dataset, size: int, rng: np.random.Generator) -> Example:
    """A square with at least one object, flipped at random. A smaller image is padded with black."""
    for _ in range(10_000):
        image, patches, labels = dataset[int(rng.integers(len(dataset)))]
        top, left = (int(rng.integers(max(n - size, 0) + 1)) for n in image.shape[:2])
        windows = [patch.window(top, left, size, size) for patch in patches]
        kept = [i for i, window in enumerate(windows) if np.count_nonzero(window) >= MIN_PIXELS]
        if not kept:
            continue
        image = image[top : top + size, left : left + size]
        image = np.pad(image, [(0, size - image.shape[0]), (0, size - image.shape[1]), (0, 0)])
        down, across = (slice(None, None, step) for step in rng.choice([1, -1], 2))
        masks = np.stack([windows[i][down, across] for i in kept])
        return Example(image[down, across], masks, boxes.around(masks), np.array(labels)[kept])
    raise UserError(
        f"no object of {MIN_PIXELS} pixels or more was found in 10,000 crops of the training images"
    )
