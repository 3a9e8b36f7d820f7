"""Masks that cost their own size, and not their image's."""

from typing import NamedTuple

import numpy as np

from . import boxes
from .boxes import Array


class Patch(NamedTuple):
    """A mask kept as the part of the image that holds it. Hundreds of whole ones would not fit in memory."""

    top: int
    left: int
    pixels: Array

    @classmethod
    def of(cls, mask: Array) -> "Patch":
        top, left, bottom, right = map(int, boxes.around(mask[None])[0])
        return cls(top, left, mask[top:bottom, left:right].astype(bool))

    @property
    def place(self) -> tuple[slice, slice]:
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
        seen = self.pixels[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
        out[max(y, 0) : max(y, 0) + seen.shape[0], max(x, 0) : max(x, 0) + seen.shape[1]] = seen
        return out
