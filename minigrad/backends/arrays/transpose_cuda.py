"""Changes between NCHW and NHWC memory on a GPU."""

import math

import cupy

from minigrad.backends.devices import Array
from minigrad.backends.launch import BLOCK, WARP, Source, parts
from minigrad.backends.layout import is_channels_last, move_channels_last

TRANSPOSE = Source("backends/arrays/transpose.cu")


def swap_last_axes(a: Array) -> Array:
    """(B, R, S) to a contiguous (B, S, R)."""
    batch, rows, columns = a.shape
    if 1 in (rows, columns) or not a.flags.c_contiguous:
        return cupy.ascontiguousarray(a.transpose(0, 2, 1))
    out = cupy.empty((batch, columns, rows), a.dtype)
    tiles = batch * parts(rows, WARP) * parts(columns, WARP)
    TRANSPOSE.launch("swap_last_axes", a.dtype, tiles * BLOCK, a, out, rows, columns)
    return out


def channels_last(x: Array) -> Array:
    """(N, C, ...) to a contiguous (N, ..., C). Free if memory is in that order."""
    if not x.flags.c_contiguous:
        return cupy.ascontiguousarray(move_channels_last(x))
    n, channels, *size = x.shape
    return swap_last_axes(x.reshape(n, channels, math.prod(size))).reshape(n, *size, channels)


def channels_first(x: Array) -> Array:
    """Any array as a contiguous one. Free if it is that already."""
    if x.flags.c_contiguous:
        return x
    if not is_channels_last(x):
        return x.copy()
    n, channels, *size = x.shape
    return swap_last_axes(move_channels_last(x).reshape(n, math.prod(size), channels)).reshape(x.shape)
