"""Convolution in NumPy by im2col, a block of rows at a time so that scratch memory is bounded.

A row of the im2col matrix holds what one position reads, ordered (group, tap, channel). Maps are NHWC here,
which makes each tap one contiguous copy. Results are returned as NCHW views.
"""

import math
from collections.abc import Iterator

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.cpu import channels_last, swap_last_axes
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array
from minigrad.backends.layout import move_channels_first
from minigrad.functions._windows import Window
from minigrad.functions.convolution.epilogue import Epilogue
from minigrad.functions.convolution.stencils import Stencil, phases_of, stencil_of


def convolve(window: Window, groups: int, x: Array, W: Array, epilogue: Epilogue) -> Array:
    matrix = swap_last_axes(W.reshape(*W.shape[:2], window.taps)).reshape(groups, len(W) // groups, -1)
    y = _multiply(_cells(x, groups), len(x), stencil_of(window), matrix.transpose(0, 2, 1))
    return epilogue.apply(move_channels_first(y)).astype(x.dtype, copy=False)


def deconvolve(window: Window, groups: int, y: Array, W: Array, epilogue: Epilogue) -> Array:
    cells, channels = _cells(y, groups), W.shape[1]
    by_tap = swap_last_axes(W.reshape(groups, -1, window.taps))
    x = np.zeros((len(y), *window.large, groups * channels), cells.dtype)
    for phase in phases_of(window):
        if phase.taps:
            matrix = by_tap[:, phase.taps].reshape(groups, -1, channels)
            x[:, *phase.cells] = _multiply(cells, len(y), phase.stencil, matrix)
    return epilogue.apply(move_channels_first(x)).astype(y.dtype, copy=False)


def weight_gradient(window: Window, groups: int, x: Array, y: Array) -> Array:
    gy, channels = _cells(y, groups).transpose(1, 2, 0), x.shape[1] // groups
    total = np.zeros((groups, gy.shape[1], window.taps * channels), gy.dtype)
    for block, patches in _blocks(_cells(x, groups), len(x), stencil_of(window)):
        total += gy[:, :, block.slice] @ patches
    gW = swap_last_axes(total.reshape(-1, window.taps, channels))
    return gW.reshape(-1, channels, *window.ksize).astype(x.dtype, copy=False)


def _multiply(cells: Array, batch: int, stencil: Stencil, matrix: Array) -> Array:
    """The im2col matrix times `matrix`, (groups, depth, outputs), as (batch, *grid, all outputs)."""
    groups, _, outputs = matrix.shape
    out = np.empty((batch * math.prod(stencil.grid), groups, outputs), cells.dtype)
    for block, patches in _blocks(cells, batch, stencil):
        np.matmul(patches, matrix, out=out[block.slice].transpose(1, 0, 2))
    return out.reshape(batch, *stencil.grid, groups * outputs)


def _blocks(cells: Array, batch: int, stencil: Stencil) -> Iterator[tuple[Span, Array]]:
    """The im2col matrix, in blocks of (groups, rows, taps * channels)."""
    _, groups, channels = cells.shape
    rows, width = batch * math.prod(stencil.grid), groups * len(stencil.offsets) * channels
    # Wide rows may take up to four times the scratch size, to fill two panels.
    most = max(blocks.SCRATCH // width, min(2 * blocks.PANEL, 4 * blocks.SCRATCH // width), 1)
    for block in blocks.split(rows, -(-rows // most)):
        patches = cells[block.slice] if stencil.is_identity else _im2col(cells, stencil, block)
        yield block, patches.reshape(block.size, groups, -1).transpose(1, 0, 2)


def _im2col(cells: Array, stencil: Stencil, rows: Span) -> Array:
    _, groups, channels = cells.shape
    image, position = np.divmod(np.arange(*rows), math.prod(stencil.grid))
    index = image[:, None]
    outside = np.zeros((rows.size, len(stencil.offsets)), bool)
    for axis, along in enumerate(np.unravel_index(position, stencil.grid)):
        place = along[:, None] * stencil.step[axis] + stencil.offsets[:, axis]
        outside |= (place < 0) | (place >= stencil.size[axis])
        index = index * stencil.size[axis] + place
    index = index[:, None, :] * groups + np.arange(groups)[:, None]
    patches = cells.reshape(-1, channels).take(index, axis=0, mode="clip")
    patches.transpose(0, 2, 1, 3)[outside] = 0
    return patches


def _cells(x: Array, groups: int) -> Array:
    return channels_last(x).reshape(-1, groups, x.shape[1] // groups)
