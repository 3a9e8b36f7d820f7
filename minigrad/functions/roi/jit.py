"""RoI kernels in Numba. A zero weight is skipped, which saves work and avoids 0 * NaN.

They work on volumes, and take a plane as a volume of depth 1.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last
from minigrad.backends.compiler import exact_kernel, kernel
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.backends.threads import run
from minigrad.engine import Arrays
from minigrad.functions.roi.cpu import indices_within, levels_by_size
from minigrad.functions.roi.geometry import Group, Regions, Weights

__all__ = ["indices_within", "levels_by_size", "pool", "pool_adjoint", "suppress", "weight_gradient"]


def pool(xs: Sequence[Array], regions: Regions) -> Array:
    dtype, channels = xs[0].dtype, xs[0].shape[1]
    out = np.zeros((len(regions.boxes), *regions.outsize, channels), sum_dtype(dtype))
    source = functools.cache(lambda level: _volume(channels_last(xs[level])))
    for batch in regions.batches():
        tasks = []
        for level, groups in enumerate(batch):
            for group in groups:
                arguments = source(level), _unpacked(group, out.dtype), _volume(out)
                spans = blocks.stream(len(group.rows), 4 * math.prod(out.shape[1:]))
                tasks += [functools.partial(_pool, *arguments, *span) for span in spans]
        run(lambda task: task(), tasks)
    return move_channels_first(out).astype(dtype, copy=False)


def pool_adjoint(y: Array, regions: Regions) -> list[Array]:
    source = _volume(channels_last(y))
    maps = [np.zeros((batch, *size, channels), source.dtype) for batch, channels, *size in regions.shapes]

    def fill_band(task: tuple[list[Any], Array, blocks.Span]) -> None:
        groups, out, band = task
        for group in groups:
            _pool_adjoint(source, group, out, *band)

    for batch in regions.batches():
        tasks = []
        for x, groups in zip(maps, batch):
            # A task owns a band of lines and adds the boxes to it in order, so no two threads write one
            # cell. Boxes that cross bands are started twice, which is why bands are not made thin.
            wanted = blocks.stream(sum(len(group.rows) for group in groups), 4 * math.prod(y.shape[1:]))
            lines, unpacked = math.prod(x.shape[:-2]), [_unpacked(group, source.dtype) for group in groups]
            bands = blocks.split(lines, min(len(wanted), -(-lines // 8)))
            tasks += [(unpacked, _volume(x), band) for band in bands]
        run(fill_band, tasks)
    return [move_channels_first(x).astype(y.dtype, copy=False) for x in maps]


def weight_gradient(xs: Sequence[Array], y: Array, regions: Regions, axis: int) -> Array:
    count, flat = len(y), 3 - len(regions.given)
    cells = (np.zeros((count, 1, 1), np.int64),) * flat + tuple(e.cells.copy("C") for e in regions.given)
    weights = (np.ones((count, 1, 1)),) * flat + tuple(e.weights.copy("C") for e in regions.given)
    gy, gradient, tasks = _volume(channels_last(y)), np.zeros(cells[flat + axis].shape), []
    for level, x in enumerate(xs):
        source, rows = _volume(channels_last(x)), np.flatnonzero(regions.levels == level)
        arguments = regions.images, cells, weights, flat + axis, gradient
        spans = blocks.stream(len(rows), 4 * math.prod(y.shape[1:]))
        tasks += [functools.partial(_weight_gradient, source, gy, rows[s.slice], *arguments) for s in spans]
    run(lambda task: task(), tasks)
    return gradient


def _volume(array: Array) -> Array:
    return array.reshape(len(array), *[1] * (5 - array.ndim), *array.shape[1:])


def _unpacked(group: Group, dtype: Any) -> Any:
    """The group as plain tuples. Numba's cache pickles a named tuple's class, and breaks on a rename."""
    count = len(group.rows)
    flat = Weights(np.zeros(count, np.int64), np.ones(count, np.int64), np.ones((count, 1, 1)))
    axes = [flat] * (3 - len(group.axes)) + group.axes
    return group.rows, group.images, *((axis.first, axis.cells, axis.table.astype(dtype)) for axis in axes)


@kernel
def _add_scaled(target: Array, weight: float, source: Array) -> None:
    for i in range(target.size):
        target[i] += weight * source[i]


@kernel
def _pool(x: Array, group: Any, out: Array, start: int, stop: int) -> None:
    rows, images, (fronts, depths, Az), (tops, heights, Ay), (lefts, widths, Ax) = group
    _, bins_z, bins_y, bins_x, channels = out.shape
    lines = x.reshape(x.shape[0] * x.shape[1], x.shape[2], x.shape[3] * channels)
    scratch = np.empty(Ax.shape[2] * channels, out.dtype)
    for box in range(start, stop):
        front, top, left = images[box] * x.shape[1] + fronts[box], tops[box], lefts[box] * channels
        line = scratch[: widths[box] * channels]
        for h, i in np.ndindex(bins_z, bins_y):
            # First over the other axes, which leaves one line as wide as the box. Then along that line.
            line[:] = 0
            for d in range(depths[box]):
                for k in range(heights[box] if Az[box, h, d] != 0 else 0):
                    if Ay[box, i, k] != 0:
                        _add_scaled(line, Az[box, h, d] * Ay[box, i, k], lines[front + d, top + k, left:])
            for j in range(bins_x):
                target = out[rows[box], h, i, j]
                for k in range(widths[box]):
                    weight = Ax[box, j, k]
                    if weight != 0:
                        _add_scaled(target, weight, line[k * channels :])


@kernel
def _pool_adjoint(y: Array, group: Any, out: Array, start: int, stop: int) -> None:
    rows, images, (fronts, depths, Az), (tops, heights, Ay), (lefts, widths, Ax) = group
    (_, bins_z, bins_y, _, channels), (batch, depth, height, width, _) = y.shape, out.shape
    lines = out.reshape(batch * depth * height, width * channels)
    scratch = np.empty(Ax.shape[2] * channels, out.dtype)
    for box in range(len(rows)):
        left, line = lefts[box] * channels, scratch[: widths[box] * channels]
        for h, i in np.ndindex(bins_z, bins_y):
            ready = False
            for d in range(depths[box]):
                top = (images[box] * depth + fronts[box] + d) * height + tops[box]
                count = heights[box] if Az[box, h, d] != 0 else 0
                for k in range(max(start - top, 0), min(stop - top, count)):
                    if Ay[box, i, k] == 0:
                        continue
                    if not ready:
                        ready = True
                        _adjoint_along_x(line, Ax[box], widths[box], y[rows[box], h, i])
                    _add_scaled(lines[top + k, left : left + line.size], Az[box, h, d] * Ay[box, i, k], line)


@kernel
def _adjoint_along_x(line: Array, A: Array, width: int, values: Array) -> None:
    bins, channels = values.shape
    line[:] = 0
    for j in range(bins):
        for m in range(width):
            if A[j, m] != 0:
                _add_scaled(line[m * channels : (m + 1) * channels], A[j, m], values[j])


@kernel
def _weight_gradient(
    x: Array, y: Array, rows: Array, images: Array, cells: Arrays, weights: Arrays, axis: int, out: Array
) -> None:
    (cz, cy, cx), (wz, wy, wx) = cells, weights
    for box in rows:
        for h, d, i, k in np.ndindex(cz.shape[1], cz.shape[2], cy.shape[1], cy.shape[2]):
            if cz[box, h, d] < 0 or cy[box, i, k] < 0 or wz[box, h, d] == 0 or wy[box, i, k] == 0:
                continue
            line, pooled = x[images[box], cz[box, h, d], cy[box, i, k]], y[box, h, i]
            for j, m in np.ndindex(cx.shape[1], cx.shape[2]):
                if cx[box, j, m] < 0 or wx[box, j, m] == 0:
                    continue
                product, a, b = x.dtype.type(0), line[cx[box, j, m]], pooled[j]
                for c in range(len(a)):
                    product += a[c] * b[c]
                bin_, entry = (h, d) if axis == 0 else (i, k) if axis == 1 else (j, m)
                out[box, bin_, entry] += product * wz[box, h, d] * wy[box, i, k] * wx[box, j, m]


@exact_kernel
def suppress(columns: Array, run_ends: Array, threshold: float) -> Array:
    y1, x1, y2, x2 = columns[0], columns[1], columns[2], columns[3]
    kept = np.ones(len(run_ends), np.bool_)
    for i in range(len(kept)):
        if kept[i]:
            top, left, bottom, right = y1[i], x1[i], y2[i], x2[i]
            area = max(bottom - top, 0.0) * max(right - left, 0.0)
            # Unsigned indices avoid the test for negative ones, and let the loop vectorise.
            for j in range(np.uint64(i + 1), np.uint64(run_ends[i])):
                height = max(min(bottom, y2[j]) - max(top, y1[j]), 0.0)
                shared = height * max(min(right, x2[j]) - max(left, x1[j]), 0.0)
                other = max(y2[j] - y1[j], 0.0) * max(x2[j] - x1[j], 0.0)
                kept[j] &= not shared / (area + other - shared) > threshold
    return kept
