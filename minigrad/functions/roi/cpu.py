"""RoI kernels in NumPy: two small matrix products a box."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.backends.arrays.cpu import channels_last
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.functions.roi.geometry import FAR, Group, Regions


def indices_within(indices: Array, limit: int) -> Array:
    """As int64, with -1 for any that is not a whole number in [0, limit)."""
    values = indices.astype(np.float64)
    return np.where((values >= 0) & (values < limit) & (values == np.floor(values)), values, -1).astype(
        np.int64
    )


def levels_by_size(boxes: Array, shift: int, count: int) -> Array:
    corners = np.clip(np.nan_to_num(boxes), -FAR, FAR)
    # A box with no area belongs to the finest level.
    sides = np.maximum(corners[:, 2:] - corners[:, :2], 0)
    side = np.maximum(np.sqrt(sides[:, 0] * sides[:, 1]), 1 / FAR)
    return np.clip(np.floor(4 + np.log2(side / 224) + 1e-6) + shift, 0, count - 1).astype(np.int64)


def pool(xs: Sequence[Array], regions: Regions) -> Array:
    dtype = xs[0].dtype
    out = np.zeros((len(regions.boxes), *regions.outsize, xs[0].shape[1]), sum_dtype(dtype))
    for x, groups in zip(xs, regions.by_level):
        if groups:
            source = channels_last(x)
            for row, cells, Ay, Ax in _boxes(groups, out.dtype):
                out[row] = _sandwich(Ay, source[cells], Ax)
    return move_channels_first(out).astype(dtype, copy=False)


def spread(y: Array, regions: Regions) -> list[Array]:
    source, maps = channels_last(y), []
    for (batch, channels, *size), groups in zip(regions.shapes, regions.by_level):
        out = np.zeros((batch, *size, channels), source.dtype)
        for row, cells, Ay, Ax in _boxes(groups, out.dtype):
            out[cells] += _sandwich(Ay.T, source[row], Ax.T)
        maps.append(move_channels_first(out).astype(y.dtype, copy=False))
    return maps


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


def _boxes(groups: list[Group], dtype: Any) -> Iterator[tuple[int, Any, Array, Array]]:
    """For each box that touches the map: its row, the index of its cells, and its two matrices."""
    for rows, images, y, x in groups:
        Ay, Ax = y.table.astype(dtype), x.table.astype(dtype)
        numbers = np.stack([rows, images, y.first, y.cells, x.first, x.cells], axis=1)
        for i, (row, image, top, height, left, width) in enumerate(numbers.tolist()):
            if height and width:
                cells = image, slice(top, top + height), slice(left, left + width)
                yield row, cells, Ay[i, :, :height], Ax[i, :, :width]


def _sandwich(Ay: Array, values: Array, Ax: Array) -> Array:
    """`Ay @ values @ Ax.T` for each channel of `values`, (h, w, C)."""
    height, width, channels = values.shape
    with np.errstate(invalid="ignore"):
        out = Ax @ (Ay @ values.reshape(height, width * channels)).reshape(len(Ay), width, channels)
        if np.isfinite(out).all():
            return out
        # Zero times NaN or inf is NaN, which would reach cells that have no share in that value.
        return _skipping_zeros(Ax, _skipping_zeros(Ay, values).transpose(1, 0, 2)).transpose(1, 0, 2)


def _skipping_zeros(A: Array, values: Array) -> Array:
    return np.stack([np.tensordot(row[row != 0], values[row != 0], axes=1) for row in A])
