"""Convolution on a GPU by im2col, cuBLAS and col2im.

A row of the im2col matrix holds what one position reads, ordered (tap, channel), and rows are taken a chunk
at a time. A plain 1x1 kernel needs no im2col or col2im. Where the kernel size equals the stride, each moves
every value once. A small matrix is ordered (channel, tap), as the weights are: its scattered reads stay in
the cache, and cost less than a launch that would transpose the weights.
"""

import math

import cupy

from minigrad.backends import blocks
from minigrad.backends.arrays.transpose_cuda import swap_last_axes
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape, widen
from minigrad.backends.launch import Source, pack_width
from minigrad.functions._windows import Window
from minigrad.functions._windows_cuda import launch
from minigrad.functions.convolution.stencils import stencil_of

IM2COL = Source("backends/pack.cuh", "functions/_windows.cuh", "functions/convolution/im2col.cu")
SMALL = 1 << 21  # values of an im2col matrix


def convolve(window: Window, groups: int, x: Array, W: Array, y: Array) -> None:
    cells, rows = _rows(x, groups), _rows(y, groups)
    matrix = _matrix(window, cells, W)
    for chunk in _chunks(window, cells, rows):
        _multiply(_im2col(window, cells, chunk), matrix.transpose(0, 2, 1), _by_group(rows, chunk))


def deconvolve(window: Window, groups: int, y: Array, W: Array, x: Array) -> None:
    cells, rows = _rows(x, groups), _rows(y, groups)
    matrix, filled = _matrix(window, cells, W), 0
    for chunk in _chunks(window, cells, rows):
        if stencil_of(window).is_identity:
            _multiply(_by_group(rows, chunk), matrix, _by_group(cells, chunk))
        else:
            filled = _col2im(window, _multiply(_by_group(rows, chunk), matrix), cells, chunk, filled)


def weight_gradient(window: Window, groups: int, x: Array, y: Array, shape: Shape) -> Array:
    cells, rows = _rows(x, groups), _rows(y, groups)
    products = (
        _multiply(_by_group(rows, chunk).transpose(0, 2, 1), _im2col(window, cells, chunk))
        for chunk in _chunks(window, cells, rows)
    )
    total = next(products)
    for product in products:
        total = widen(total)
        total += product
    total = total.astype(x.dtype, copy=False)
    if not _is_small(window, cells):
        total = swap_last_axes(total.reshape(shape[0], window.taps, shape[1]))
    return total.reshape(shape)


def _rows(array: Array, groups: int) -> Array:
    """A contiguous (N, ..., C) as (cells, groups, channels)."""
    return array.reshape(-1, groups, array.shape[-1] // groups)


def _by_group(rows: Array, chunk: Span) -> Array:
    return rows[chunk.slice].transpose(1, 0, 2)


def _is_small(window: Window, cells: Array) -> bool:
    return cells.size // math.prod(window.large) * math.prod(window.small) * window.taps <= SMALL


def _matrix(window: Window, cells: Array, W: Array) -> Array:
    """The weights as (groups, outputs, taps * channels), in the order of the im2col matrix."""
    groups = cells.shape[1]
    if not _is_small(window, cells):
        W = swap_last_axes(W.reshape(*W.shape[:2], -1))
    return cupy.ascontiguousarray(W).reshape(groups, len(W) // groups, -1)


def _multiply(a: Array, b: Array, out: Array | None = None) -> Array:
    """A product for each group. CuPy's batched one copies strided operands, so one group avoids it."""
    if len(a) == 1:
        return cupy.dot(a[0], b[0], None if out is None else out[0])[None]
    return cupy.matmul(a, b, out=out)


def _chunks(window: Window, cells: Array, rows: Array) -> list[Span]:
    _, groups, channels = cells.shape
    scratch = 0 if stencil_of(window).is_identity else groups * window.taps * channels * cells.itemsize
    if groups > 1:
        # What the batched product may copy: its operand and its result, in at least float32.
        scratch += groups * (window.taps * channels + rows.shape[2]) * max(cells.itemsize, 4)
    return blocks.within_workspace(len(rows), scratch)


def _im2col(window: Window, cells: Array, chunk: Span) -> Array:
    if stencil_of(window).is_identity:
        return _by_group(cells, chunk)
    _, groups, channels = cells.shape
    patches = cupy.empty((groups, chunk.size, window.taps * channels), cells.dtype)
    small = _is_small(window, cells)
    width = 1 if small else pack_width(channels, cells)
    arguments = cells, patches, groups, chunk.start, chunk.size, channels // width, int(small)
    threads = patches.size // width
    launch(IM2COL, "im2col", cells.dtype, threads, window, *arguments, reach=chunk.stop, WIDTH=width)
    return patches


def _col2im(window: Window, patches: Array, cells: Array, chunk: Span, filled: int) -> int:
    """Add a chunk into `cells`, of which the first `filled` have been written. Returns how many now have."""
    count, groups, channels = cells.shape
    extent = (window.ksize[0] - 1) * window.dilate[0] + 1
    is_last = chunk.stop * math.prod(window.large) == count * math.prod(window.small)
    first = min(_line(window, chunk.start, 0), filled)
    end = count if is_last else _line(window, chunk.stop - 1, extent)
    small = _is_small(window, cells)
    width = 1 if small else pack_width(channels)
    sizes = groups, chunk.start, chunk.size, window.taps, channels // width, int(small), first, filled, end
    threads, reach = (end - first) * groups * channels // width, chunk.stop + math.prod(window.small)
    launch(IM2COL, "col2im", cells.dtype, threads, window, patches, cells, *sizes, reach=reach, WIDTH=width)
    return end


def _line(window: Window, row: int, offset: int) -> int:
    """The first cell of the line, on the first axis, that is `offset` past the start of a row's window."""
    image, i = divmod(row // math.prod(window.small[1:]), window.small[0])
    line = min(max(i * window.stride[0] - window.before[0] + offset, 0), window.large[0])
    return (image * window.large[0] + line) * math.prod(window.large[1:])
