"""Convolution on the thread pool: by Winograd's method where that pays, and else with a compiled lowering."""

import math

import numpy as np

from minigrad.backends.arrays import jit
from minigrad.backends.blocks import Span
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array
from minigrad.functions._windows import Window
from minigrad.functions.convolution import winograd
from minigrad.functions.convolution.lowered import Lowered
from minigrad.functions.convolution.stencils import Stencil


def _lower(cells: Array, stencil: Stencil, rows: Span) -> Array:
    _, groups, channels = cells.shape
    out = np.empty((rows.size, groups, len(stencil.offsets), channels), cells.dtype)
    # An array, where tuples would have the kernel compiled again for each number of axes.
    offsets = stencil.offsets
    axes = np.array([stencil.size, stencil.grid, stencil.step, offsets.min(axis=0), offsets.max(axis=0)])
    jumps = offsets @ [math.prod(stencil.size[axis + 1 :]) for axis in range(len(stencil.size))]
    _copy_taps(cells, axes, offsets, jumps, rows.start, out)
    return out


@kernel
def _copy_taps(cells: Array, axes: Array, offsets: Array, jumps: Array, first_row: int, out: Array) -> None:
    """`jumps` are the offsets as flat cells. Only a window at an edge has to test its taps one by one."""
    size, grid, step, lowest, highest = axes[0], axes[1], axes[2], axes[3], axes[4]
    rows, groups, taps, channels = out.shape
    origin = np.empty(len(size), np.int64)
    for row in range(rows):
        start, at_edge = first_row + row, False
        for axis in range(len(size) - 1, -1, -1):
            origin[axis] = start % grid[axis] * step[axis]
            start //= grid[axis]
        for axis in range(len(size)):
            start = start * size[axis] + origin[axis]
            at_edge |= origin[axis] + lowest[axis] < 0 or origin[axis] + highest[axis] >= size[axis]
        for group in range(groups):
            for tap in range(taps):
                inside, cell = True, np.uint64(start + jumps[tap])
                for axis in range(len(size) if at_edge else 0):
                    inside &= 0 <= origin[axis] + offsets[tap, axis] < size[axis]
                if inside:
                    for c in range(channels):
                        out[row, group, tap, c] = cells[cell, group, c]
                else:
                    for c in range(channels):
                        out[row, group, tap, c] = 0


_direct = Lowered(jit, _lower)


def convolve(window: Window, groups: int, x: Array, W: Array, b: Array | None = None) -> Array:
    method = winograd.choose(window, groups, len(x), W.shape[1], len(W))
    y = winograd.convolve(method, window, x, W, b) if method else None
    return _direct.convolve(window, groups, x, W, b) if y is None else y


def deconvolve(window: Window, groups: int, y: Array, W: Array, b: Array | None = None) -> Array:
    method = winograd.choose(window, groups, len(y), len(W), W.shape[1])
    x = winograd.deconvolve(method, window, y, W, b) if method else None
    return _direct.deconvolve(window, groups, y, W, b) if x is None else x


def weight_gradient(window: Window, groups: int, x: Array, y: Array) -> Array:
    method = winograd.choose(window, groups, len(x), x.shape[1], y.shape[1])
    gW = winograd.weight_gradient(method, window, x, y) if method else None
    return _direct.weight_gradient(window, groups, x, y) if gW is None else gW
