"""Pooling on a GPU."""

import cupy

from minigrad.backends.arrays.cuda import channels_last
from minigrad.backends.devices import Array
from minigrad.backends.launch import Source
from minigrad.backends.layout import move_channels_first
from minigrad.functions._windows import Window
from minigrad.functions._windows_cuda import launch
from minigrad.functions.sparse.patterns import Winners

POOLING = Source("functions/_windows.cuh", "functions/pooling/pooling.cu")
SUMS = Source("functions/_windows.cuh", "functions/pooling/sums.cu")


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    y = cupy.empty((len(x), *window.small, x.shape[1]), x.dtype)
    winners = cupy.empty(y.shape, "int64")
    launch(POOLING, "max_pool", x.dtype, y.size, window, channels_last(x), y, winners, *x.shape[:2])
    return move_channels_first(y), winners


def scatter(y: Array, winners: Winners, window: Window) -> Array:
    x = cupy.empty((len(y), *window.large, y.shape[1]), y.dtype)
    launch(POOLING, "scatter", y.dtype, x.size, window, channels_last(y), winners.cells, x, *y.shape[:2])
    return move_channels_first(x)


def window_sum(x: Array, window: Window, transposed: bool, count: int) -> Array:
    y = cupy.empty((len(x), *(window.large if transposed else window.small), x.shape[1]), x.dtype)
    name = "spread_windows" if transposed else "sum_windows"
    launch(SUMS, name, x.dtype, y.size, window, channels_last(x), y, *x.shape[:2], float(count))
    return move_channels_first(y)
