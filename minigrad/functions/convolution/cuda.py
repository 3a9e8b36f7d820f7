"""Convolution on a GPU: cuBLAS, between a kernel that lowers a map and one that lifts it back.

A row of the lowered matrix holds what one position reads, ordered (tap, channel), and rows are taken a
chunk at a time. A plain 1x1 kernel needs neither kernel. Where the kernel size equals the stride, each
moves every value once. A small matrix is ordered (channel, tap), as the weights are: its scattered reads
stay in the cache, and cost less than a launch that would transpose the weights.
"""

import math

import cupy

from minigrad.backends import blocks
from minigrad.backends.arrays.cuda import COMPUTE_IN_S, WIDER, channels_last, swap_last_axes
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, widen
from minigrad.backends.launch import Source, address
from minigrad.backends.layout import move_channels_first, move_channels_last
from minigrad.functions._windows import Window
from minigrad.functions._windows_cuda import launch
from minigrad.functions.convolution.finish import Finish
from minigrad.functions.convolution.stencils import stencil_of

LOWERING = Source("functions/_windows.cuh", "functions/convolution/lowering.cu")
SMALL = 1 << 21  # values of a lowered matrix

_finish = cupy.ElementwiseKernel(
    "T scale, T bias, T residual, float64 slope",
    "T y",
    COMPUTE_IN_S
    + """
    S sum = S(y) * S(scale) + S(bias) + S(residual);
    y = T(sum > 0 || sum != sum ? sum : slope == 0 ? S(0) : sum * S(slope));
    """,
    "minigrad_finish",
    preamble=WIDER,
)


def convolve(window: Window, groups: int, x: Array, W: Array, finish: Finish) -> Array:
    y = cupy.empty((len(x), *window.small, len(W)), x.dtype)
    if y.size:
        cells, rows = _rows(channels_last(x), groups), _rows(y, groups)
        matrix = _matrix(window, cells, W)
        for chunk in _chunks(window, cells, rows):
            _multiply(_lower(window, cells, chunk), matrix.transpose(0, 2, 1), _by_group(rows, chunk))
    return _finished(y, finish)


def deconvolve(window: Window, groups: int, y: Array, W: Array, finish: Finish) -> Array:
    x = cupy.empty((len(y), *window.large, groups * W.shape[1]), y.dtype)
    if x.size:
        cells, rows = _rows(x, groups), _rows(channels_last(y), groups)
        matrix = _matrix(window, cells, W)
        if stencil_of(window).is_identity:
            for chunk in _chunks(window, cells, rows):
                _multiply(_by_group(rows, chunk), matrix, _by_group(cells, chunk))
        else:
            bias, filled = None, 0
            if finish.scale is None and finish.bias is not None:  # The lifting adds it for nothing.
                bias, finish = cupy.ascontiguousarray(finish.bias), finish._replace(bias=None)
            for chunk in _chunks(window, cells, rows):
                filled = _lift(window, _multiply(_by_group(rows, chunk), matrix), bias, cells, chunk, filled)
    return _finished(x, finish)


def weight_gradient(window: Window, groups: int, x: Array, y: Array) -> Array:
    shape = (y.shape[1], x.shape[1] // groups, *window.ksize)
    if not len(x):
        return cupy.zeros(shape, x.dtype)
    cells, rows = _rows(channels_last(x), groups), _rows(channels_last(y), groups)
    products = (
        _multiply(_by_group(rows, chunk).transpose(0, 2, 1), _lower(window, cells, chunk))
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


def _finished(sums: Array, finish: Finish) -> Array:
    """`Finish.apply` in one launch, from (N, ..., C) to (N, C, ...)."""
    if sums.size and any(part is not None for part in finish):
        scale, bias, residual, slope = finish
        parts = scale, bias, None if residual is None else move_channels_last(residual), slope
        neutral = (*map(sums.dtype.type, (1, 0, 0)), 1.0)
        _finish(*(none if part is None else part for part, none in zip(parts, neutral)), sums)
    return move_channels_first(sums)


def _rows(array: Array, groups: int) -> Array:
    """A contiguous (N, ..., C) as (cells, groups, channels)."""
    return array.reshape(-1, groups, array.shape[-1] // groups)


def _by_group(rows: Array, chunk: Span) -> Array:
    return rows[chunk.slice].transpose(1, 0, 2)


def _is_small(window: Window, cells: Array) -> bool:
    return cells.size // math.prod(window.large) * math.prod(window.small) * window.taps <= SMALL


def _matrix(window: Window, cells: Array, W: Array) -> Array:
    """(groups, outputs, taps * channels), in the order of the lowered matrix."""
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


def _lower(window: Window, cells: Array, chunk: Span) -> Array:
    if stencil_of(window).is_identity:
        return _by_group(cells, chunk)
    _, groups, channels = cells.shape
    lowered = cupy.empty((groups, chunk.size, window.taps * channels), cells.dtype)
    small = _is_small(window, cells)
    width = 1 if small else _pack_width(channels, cells)
    arguments = cells, lowered, groups, chunk.start, chunk.size, channels // width, int(small)
    launch(
        LOWERING,
        "lower",
        cells.dtype,
        lowered.size // width,
        window,
        *arguments,
        reach=chunk.stop,
        WIDTH=width,
    )
    return lowered


def _lift(window: Window, lowered: Array, bias: Array | None, cells: Array, chunk: Span, filled: int) -> int:
    """Add a chunk into `cells`, of which the first `filled` have been written. Returns how many now have."""
    count, groups, channels = cells.shape
    extent = (window.ksize[0] - 1) * window.dilate[0] + 1
    is_last = chunk.stop * math.prod(window.large) == count * math.prod(window.small)
    first = min(_line(window, chunk.start, 0), filled)
    end = count if is_last else _line(window, chunk.stop - 1, extent)
    small = _is_small(window, cells)
    width = 1 if small else _pack_width(channels, bias)
    sizes = groups, chunk.start, chunk.size, window.taps, channels // width, int(small), first, filled, end
    threads, reach = (end - first) * groups * channels // width, chunk.stop + math.prod(window.small)
    launch(
        LOWERING, "lift", cells.dtype, threads, window, lowered, bias, cells, *sizes, reach=reach, WIDTH=width
    )
    return end


def _line(window: Window, row: int, offset: int) -> int:
    """The first cell of the line, on the first axis, that is `offset` past the start of a row's window."""
    image, i = divmod(row // math.prod(window.small[1:]), window.small[0])
    line = min(max(i * window.stride[0] - window.before[0] + offset, 0), window.large[0])
    return (image * window.large[0] + line) * math.prod(window.large[1:])


def _pack_width(channels: int, given: Array | None) -> int:
    """Four channels at a time where the loads are then aligned. A view may start anywhere."""
    aligned = given is None or address(given) % (4 * given.itemsize) == 0
    return 4 if aligned and channels % 4 == 0 else 1
