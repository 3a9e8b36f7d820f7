"""RoI kernels in NumPy: a small matrix product for each axis of each box."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.backends.arrays.cpu import channels_last
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.functions.roi.geometry import MAX_COORD, Regions


def indices_within(indices: Array, limit: int) -> Array:
    """The indices as int64, with -1 for any that is not a whole number in [0, limit)."""
    values = indices.astype(np.float64)
    valid = (values >= 0) & (values < limit) & (values == np.floor(values))
    return np.where(valid, values, -1).astype(np.int64)


def levels_by_size(boxes: Array, shift: int, count: int) -> Array:
    corners = np.clip(np.nan_to_num(boxes), -MAX_COORD, MAX_COORD)
    # A box with no area belongs to the finest level.
    sides = np.maximum(corners[:, 2:] - corners[:, :2], 0)
    side = np.maximum(np.sqrt(sides[:, 0] * sides[:, 1]), 1 / MAX_COORD)
    return np.clip(np.floor(4 + np.log2(side / 224) + 1e-6) + shift, 0, count - 1).astype(np.int64)


def pool(xs: Sequence[Array], regions: Regions) -> Array:
    dtype = xs[0].dtype
    out = np.zeros((len(regions.boxes), *regions.outsize, xs[0].shape[1]), sum_dtype(dtype))
    source = functools.lru_cache(1)(lambda level: channels_last(xs[level]))
    for level, row, cells, matrices in _boxes(regions, out.dtype):
        out[row] = _products(source(level)[cells], dict(enumerate(matrices)))
    return move_channels_first(out).astype(dtype, copy=False)


def pool_adjoint(y: Array, regions: Regions) -> list[Array]:
    source = channels_last(y)
    maps = [np.zeros((batch, *size, channels), source.dtype) for batch, channels, *size in regions.shapes]
    for level, row, cells, matrices in _boxes(regions, source.dtype):
        maps[level][cells] += _products(source[row], {axis: A.T for axis, A in enumerate(matrices)})
    return [move_channels_first(x).astype(y.dtype, copy=False) for x in maps]


def weight_gradient(xs: Sequence[Array], y: Array, regions: Regions, axis: int) -> Array:
    """The gradient of `sum(y * pool(xs))` in the given weights of one axis, which must all be nonzero."""
    entries, gy = regions.given[axis].cells, channels_last(y)
    gradient, others = np.zeros(entries.shape), [a for a in range(y.ndim - 1) if a != axis]
    source = functools.lru_cache(1)(lambda level: channels_last(xs[level]))
    for level, row, cells, matrices in _boxes(regions, gy.dtype):
        pooled = _products(source(level)[cells], {a: A for a, A in enumerate(matrices) if a != axis})
        with np.errstate(invalid="ignore"):
            by_cell = np.tensordot(gy[row], pooled, (others, others))
        picked = np.take_along_axis(by_cell, np.maximum(entries[row] - cells[1 + axis].start, 0), axis=1)
        gradient[row] = np.where(entries[row] >= 0, picked, 0)
    return gradient


def suppress(columns: Array, run_ends: Array, threshold: float) -> Array:
    """Which boxes are kept. `columns` is (4, R), and box i competes with those up to `run_ends[i]`."""
    y1, x1, y2, x2 = columns
    areas = np.maximum(y2 - y1, 0) * np.maximum(x2 - x1, 0)
    kept = np.ones(len(areas), bool)
    for i, end in enumerate(run_ends.tolist()):
        if kept[i]:
            rest = slice(i + 1, end)
            height = np.maximum(np.minimum(y2[i], y2[rest]) - np.maximum(y1[i], y1[rest]), 0)
            width = np.maximum(np.minimum(x2[i], x2[rest]) - np.maximum(x1[i], x1[rest]), 0)
            shared = height * width
            with np.errstate(invalid="ignore"):
                kept[rest] &= ~(shared / (areas[i] + areas[rest] - shared) > threshold)
    return kept


def _boxes(regions: Regions, dtype: Any) -> Iterator[tuple[int, int, Any, list[Array]]]:
    """For each box that touches its map: its level, its row, the index of its cells, and its matrices."""
    groups = (
        (level, group) for batch in regions.batches() for level, own in enumerate(batch) for group in own
    )
    for level, (rows, images, axes) in groups:
        tables = [axis.table.astype(dtype) for axis in axes]
        extents = np.stack([np.stack([axis.first, axis.cells], 1) for axis in axes], 1).tolist()
        for i, (row, image, extent) in enumerate(zip(rows.tolist(), images.tolist(), extents)):
            if all(count for _, count in extent):
                cells = image, *(slice(first, first + count) for first, count in extent)
                yield level, row, cells, [table[i, :, :count] for table, (_, count) in zip(tables, extent)]


def _products(values: Array, matrices: dict[int, Array]) -> Array:
    """`values`, (..., C), multiplied along each of some axes by its matrix."""
    with np.errstate(invalid="ignore"):
        out = values
        for axis, A in matrices.items():
            before, after = out.shape[:axis], out.shape[axis + 1 :]
            out = (A @ out.reshape(*before, A.shape[1], math.prod(after))).reshape(*before, len(A), *after)
        if np.isfinite(out).all():
            return out
        # Zero times NaN or inf is NaN, which would reach cells whose weight for that value is 0.
        for axis, A in matrices.items():
            values = np.stack(
                [np.tensordot(row[row != 0], values.compress(row != 0, axis), (0, axis)) for row in A], axis
            )
        return values
