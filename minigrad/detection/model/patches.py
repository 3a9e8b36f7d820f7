"""Masks that are cropped to their boxes."""

from typing import NamedTuple

import numpy as np

from . import boxes
from .boxes import Array


class Patch(NamedTuple):
    """A mask cropped to its box, with its position. Hundreds of full-size masks would not fit in memory."""

    top: int
    left: int
    pixels: Array

    @classmethod
    def of(cls, mask: Array) -> "Patch":
        top, left, bottom, right = map(int, boxes.from_masks(mask[None])[0])
        return cls(top, left, mask[top:bottom, left:right].astype(bool))

    @property
    def slices(self) -> tuple[slice, slice]:
        rows, columns = self.pixels.shape
        return slice(self.top, self.top + rows), slice(self.left, self.left + columns)

    @property
    def box(self) -> Array:
        return np.array([self.top, self.left, *np.add(self[:2], self.pixels.shape)], np.float32)

    def touches(self, top: int, left: int, height: int, width: int) -> bool:
        rows, columns = self.pixels.shape
        return -rows < self.top - top < height and -columns < self.left - left < width

    def window(self, top: int, left: int, height: int, width: int) -> Array:
        """The mask within a window of the image."""
        out = np.zeros((height, width), bool)
        y, x = self.top - top, self.left - left
        overlap = self.pixels[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
        out[max(y, 0) : max(y, 0) + overlap.shape[0], max(x, 0) : max(x, 0) + overlap.shape[1]] = overlap
        return out
