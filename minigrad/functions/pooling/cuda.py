"""Max pooling on a GPU."""

import cupy

from minigrad.backends.arrays.cuda import channels_last
from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import Source
from minigrad.backends.layout import move_channels_first, move_channels_last
from minigrad.functions._windows import Window
from minigrad.functions._windows_cuda import launch

POOLING = Source("functions/_windows.cuh", "functions/pooling/pooling.cu")


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    y = cupy.empty((len(x), *window.small, x.shape[1]), x.dtype)
    winners = cupy.empty(y.shape, "int64")
    launch(POOLING, "max_pool", x.dtype, y.size, window, channels_last(x), y, winners, *x.shape[:2])
    return move_channels_first(y), move_channels_first(winners)


def scatter(y: Array, winners: Array, window: Window) -> Array:
    return _route("scatter", y, winners, window, window.large)


def gather(x: Array, winners: Array, window: Window) -> Array:
    return _route("gather", x, winners, window, window.small)


def _route(kernel: str, values: Array, winners: Array, window: Window, size: Shape) -> Array:
    batch, channels = values.shape[:2]
    out = cupy.empty((batch, *size, channels), values.dtype)
    arguments = channels_last(values), move_channels_last(winners), out, batch, channels
    launch(POOLING, kernel, values.dtype, out.size, window, *arguments)
    return move_channels_first(out)
