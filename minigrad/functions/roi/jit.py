"""RoI kernels in Numba. A zero weight is skipped, which saves work and keeps NaN where it belongs."""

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
from minigrad.function import Arrays
from minigrad.functions.roi.cpu import indices_within, levels_by_size
from minigrad.functions.roi.geometry import Group, Regions

__all__ = ["indices_within", "levels_by_size", "pool", "spread", "suppress"]


def pool(xs: Sequence[Array], regions: Regions) -> Array:
    dtype, channels = xs[0].dtype, xs[0].shape[1]
    out = np.zeros((len(regions.boxes), *regions.outsize, channels), sum_dtype(dtype))
    tasks = []
    for x, groups in zip(xs, regions.by_level):
        if not groups:
            continue
        source = channels_last(x)
        for group in groups:
            arguments = source, _unpacked(group, out.dtype), out
            spans = blocks.stream(len(group.rows), 4 * math.prod(out.shape[1:]))
            tasks += [functools.partial(_pool, *arguments, *span) for span in spans]
    run(lambda task: task(), tasks)
    return move_channels_first(out).astype(dtype, copy=False)


def spread(y: Array, regions: Regions) -> list[Array]:
    source, maps, tasks = channels_last(y), [], []

    def fill_band(task: tuple[list[Arrays], Array, blocks.Span]) -> None:
        groups, out, band = task
        for group in groups:
            _spread(source, group, out, *band)

    for (batch, channels, height, width), groups in zip(regions.shapes, regions.by_level):
        maps.append(np.zeros((batch, height, width, channels), source.dtype))
        # A task owns a band of rows and adds the boxes to it in order, so no two threads write one
        # cell. Boxes that cross bands are started twice, which is why bands are not made thin.
        wanted = blocks.stream(sum(len(group.rows) for group in groups), 4 * math.prod(y.shape[1:]))
        bands = blocks.split(batch * height, min(len(wanted), -(-batch * height // 8)))
        unpacked = [_unpacked(group, source.dtype) for group in groups]
        tasks += [(unpacked, maps[-1], band) for band in bands]
    run(fill_band, tasks)
    return [move_channels_first(x).astype(y.dtype, copy=False) for x in maps]


def _unpacked(group: Group, dtype: Any) -> Arrays:
    """A plain tuple, since Numba's cache pickles the class of a named one and breaks if that is renamed."""
    rows, images, y, x = group
    return rows, images, y.first, y.cells, y.table.astype(dtype), x.first, x.cells, x.table.astype(dtype)


@kernel
def _add_scaled(target: Array, weight: float, source: Array) -> None:
    for i in range(target.size):
        target[i] += weight * source[i]


@kernel
def _pool(x: Array, group: Arrays, out: Array, start: int, stop: int) -> None:
    rows, images, tops, heights, Ay, lefts, widths, Ax = group
    _, bins_y, bins_x, channels = out.shape
    lines = x.reshape(x.shape[0], x.shape[1], x.shape[2] * channels)
    scratch = np.empty(Ax.shape[2] * channels, out.dtype)
    for box in range(start, stop):
        top, left, width = tops[box], lefts[box] * channels, widths[box]
        line = scratch[: width * channels]
        for i in range(bins_y):
            # First down the rows, which leaves one line as wide as the box. Then along that line.
            line[:] = 0
            for k in range(heights[box]):
                weight = Ay[box, i, k]
                if weight != 0:
                    _add_scaled(line, weight, lines[images[box], top + k, left:])
            for j in range(bins_x):
                target = out[rows[box], i, j]
                for k in range(width):
                    weight = Ax[box, j, k]
                    if weight != 0:
                        _add_scaled(target, weight, line[k * channels :])


@kernel
def _spread(y: Array, group: Arrays, out: Array, start: int, stop: int) -> None:
    rows, images, tops, heights, Ay, lefts, widths, Ax = group
    _, bins_y, bins_x, channels = y.shape
    lines = out.reshape(out.shape[0] * out.shape[1], out.shape[2] * channels)
    scratch = np.empty(Ax.shape[2] * channels, out.dtype)
    for box in range(len(rows)):
        top = images[box] * out.shape[1] + tops[box]
        left, width = lefts[box] * channels, widths[box]
        line = scratch[: width * channels]
        for i in range(bins_y):
            ready = False
            for k in range(max(start - top, 0), min(stop - top, heights[box])):
                if Ay[box, i, k] == 0:
                    continue
                if not ready:
                    ready = True
                    line[:] = 0
                    for j in range(bins_x):
                        for m in range(width):
                            weight = Ax[box, j, m]
                            if weight != 0:
                                cell = line[m * channels : (m + 1) * channels]
                                _add_scaled(cell, weight, y[rows[box], i, j])
                _add_scaled(lines[top + k, left : left + line.size], Ay[box, i, k], line)


@exact_kernel
def suppress(columns: Array, run_ends: Array, threshold: float) -> Array:
    y1, x1, y2, x2 = columns[0], columns[1], columns[2], columns[3]
    kept = np.ones(len(run_ends), np.bool_)
    for i in range(len(kept)):
        if kept[i]:
            top, left, bottom, right = y1[i], x1[i], y2[i], x2[i]
            area = max(bottom - top, 0.0) * max(right - left, 0.0)
            # Unsigned indices spare the test for negative ones, and let the loop vectorise.
            for j in range(np.uint64(i + 1), np.uint64(run_ends[i])):
                height = max(min(bottom, y2[j]) - max(top, y1[j]), 0.0)
                shared = height * max(min(right, x2[j]) - max(left, x1[j]), 0.0)
                other = max(y2[j] - y1[j], 0.0) * max(x2[j] - x1[j], 0.0)
                kept[j] &= not shared / (area + other - shared) > threshold
    return kept
