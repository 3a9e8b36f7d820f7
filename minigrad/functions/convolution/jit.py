"""Convolution with a compiled lowering, on the thread pool."""

import numpy as np

from minigrad.backends.arrays import jit
from minigrad.backends.blocks import Span
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array
from minigrad.functions.convolution.lowered import Lowered
from minigrad.functions.convolution.stencils import Stencil


def _lower(cells: Array, stencil: Stencil, rows: Span) -> Array:
    _, groups, channels = cells.shape
    out = np.empty((rows.size, groups, len(stencil.offsets), channels), cells.dtype)
    # An array, where tuples would have the kernel compiled again for each number of axes.
    axes = np.array([stencil.size, stencil.grid, stencil.step])
    _copy_taps(cells, axes, stencil.offsets, rows.start, out)
    return out


@kernel
def _copy_taps(cells: Array, axes: Array, offsets: Array, first_row: int, out: Array) -> None:
    size, grid, step = axes[0], axes[1], axes[2]
    rows, groups, taps, channels = out.shape
    origin = np.empty(len(size), np.int64)
    for row in range(rows):
        image = first_row + row
        for axis in range(len(size) - 1, -1, -1):
            origin[axis] = image % grid[axis] * step[axis]
            image //= grid[axis]
        for tap in range(taps):
            cell, inside = image, True
            for axis in range(len(size)):
                place = origin[axis] + offsets[tap, axis]
                inside &= 0 <= place < size[axis]
                cell = cell * size[axis] + place
            for group in range(groups):
                if inside:
                    for c in range(channels):
                        out[row, group, tap, c] = cells[cell, group, c]
                else:
                    for c in range(channels):
                        out[row, group, tap, c] = 0


_lowered = Lowered(jit, _lower)
convolve, deconvolve, weight_gradient = _lowered.convolve, _lowered.deconvolve, _lowered.weight_gradient
