"""How a box becomes weights. Pooling is separable: `Y[r] = Ay[r] @ X[image of r] @ Ax[r].T`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.devices import Array, Shape

# Coordinates are held within this, so that their differences and products stay finite in float64.
FAR = 1e150


class Weights(NamedTuple):
    """One axis of A for every box, cut to the cells that the box touches."""

    first: Array  # (boxes,) the first such cell
    cells: Array  # (boxes,) how many cells from there on; 0 for a box that is off the map
    table: Array  # (boxes, bins, the most cells)


class Group(NamedTuple):
    """Boxes of one map and of about one size. Tables are as wide as their widest box, hence the latter."""

    rows: Array  # their places in the output
    images: Array
    y: Weights
    x: Weights


@dataclasses.dataclass(frozen=True, eq=False)
class Regions:
    """All that pooling and its transpose need to know, apart from the values."""

    boxes: Array  # (boxes, 4) as (y1, x1, y2, x2), in float64
    images: Array
    levels: Array
    shapes: tuple[Shape, ...]  # of the maps
    scales: tuple[float, ...]
    outsize: Shape
    ratios: tuple[int | None, ...]
    aligned: bool
    # The weights on a GPU, by dtype. cuda.py builds them once for a forward and all its derivatives.
    gpu_tables: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def by_level(self) -> list[list[Group]]:
        """The weights on the CPU, built once for a forward and all its derivatives."""
        # With check_values off, bad rows get this far. They are pooled from nowhere.
        usable = np.isfinite(self.boxes).all(axis=1) & (self.images >= 0) & (self.images < self.shapes[0][0])
        return [
            list(self._groups(np.flatnonzero(usable & (self.levels == level)), shape[2:], scale))
            for level, (shape, scale) in enumerate(zip(self.shapes, self.scales))
        ]

    def _groups(self, rows: Array, size: Shape, scale: float) -> Iterator[Group]:
        corners = np.clip(self.boxes[rows], -FAR / scale, FAR / scale) * scale - 0.5 * self.aligned
        sides = np.abs(corners[:, 2:] - corners[:, :2]).max(axis=1)
        # Each side rounded up to a power of 4. Past the map's size, more costs nothing more.
        spans = 4 ** np.ceil(np.log2(np.clip(sides, 64, 64 * max(size))) / 2)
        for span in np.unique(spans):
            alike = np.flatnonzero(spans == span)
            scratch = len(alike) * max(self.outsize) * int(min(span, 2 * max(size)))
            for part in blocks.split(len(alike), scratch // blocks.SCRATCH):
                some = alike[part.slice]
                y, x = (
                    align_weights(corners[some, a], corners[some, a + 2], n, bins, ratio, self.aligned)
                    for a, (n, bins, ratio) in enumerate(zip(size, self.outsize, self.ratios))
                )
                yield Group(rows[some], self.images[rows[some]], y, x)


def align_weights(
    start: Array, end: Array, size: int, bins: int, ratio: int | None, aligned: bool
) -> Weights:
    """Average, in each bin, the linear interpolations at evenly spaced samples."""
    length = end - start if aligned else np.maximum(end - start, 1)
    width = (length / bins)[:, None, None]
    edges = start[:, None, None] + np.arange(bins)[:, None] * width
    if ratio is None:
        # A huge box has any number of samples, but they are over half a cell apart. So start at the
        # last one before the map, and take no more than can fall on it.
        samples = np.maximum(np.ceil(width), 0)
        skipped = np.where(
            samples > 2, np.maximum(np.floor((-1 - edges) * samples / np.maximum(width, 1)) - 1, 0), 0
        )
        numbers = skipped + np.arange(int(min(samples.max(initial=0), 2 * size + 6)))
    else:
        samples, numbers = np.full_like(width, ratio), np.arange(ratio)
    divisor = np.maximum(samples, 1)
    places = edges + (numbers + 0.5) * width / divisor
    live = (numbers < samples) & (places >= -1) & (places <= size)

    places = np.clip(places, 0, size - 1)
    low = places.astype(np.int64)
    fraction = places - low
    high = low + (fraction > 0)
    first = low.min(axis=(1, 2), where=live, initial=size)
    count = np.maximum(high.max(axis=(1, 2), where=live, initial=-1) + 1 - first, 0)

    shape = (len(start), bins, int(count.max(initial=0)))
    origins = np.arange(shape[0] * bins).reshape(-1, bins, 1) * shape[2] - first[:, None, None]
    cells = np.concatenate([(origins + low)[live], (origins + high)[live]])
    shares = np.concatenate([((1 - fraction) / divisor)[live], (fraction / divisor)[live]])
    table = np.bincount(cells, shares, shape[0] * bins * shape[2]).astype(np.float64, copy=False)
    return Weights(first, count, table.reshape(shape))
