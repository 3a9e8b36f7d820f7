"""Convolution on a GPU where each group has one input channel, which is too thin for matrix products."""

import math

import cupy

from minigrad.backends.arrays.sums_cuda import total
from minigrad.backends.arrays.transpose_cuda import swap_last_axes
from minigrad.backends.devices import Array, Shape, sum_dtype
from minigrad.backends.launch import Source, pack_width, parts
from minigrad.functions._windows import Window
from minigrad.functions._windows_cuda import launch

DEPTHWISE = Source("backends/pack.cuh", "functions/_windows.cuh", "functions/convolution/depthwise.cu")

# The positions that one thread of the weight gradient adds up, unless that would take over this many threads.
RUN, MOST_THREADS = 32, 1 << 20


def convolve(window: Window, groups: int, x: Array, W: Array, y: Array) -> None:
    _launch("depthwise_forward", window, x, y, y.size, x, _by_tap(W), y)


def deconvolve(window: Window, groups: int, y: Array, W: Array, x: Array) -> None:
    _launch("depthwise_input_gradient", window, x, y, x.size, y, _by_tap(W), x)


def weight_gradient(window: Window, groups: int, x: Array, y: Array, shape: Shape) -> Array:
    runs = min(parts(y.size // shape[0], RUN), parts(MOST_THREADS, math.prod(shape)))
    sums = cupy.empty((runs, *shape), sum_dtype(x.dtype))
    _launch("depthwise_weight_gradient", window, x, y, sums.size, x, y, sums, runs)
    return total(sums, (0,), x.dtype).reshape(shape)


def _by_tap(W: Array) -> Array:
    """(taps, outputs), so that neighbouring threads read neighbouring weights."""
    return swap_last_axes(W.reshape(1, len(W), -1))


def _launch(name: str, window: Window, x: Array, y: Array, values: int, *arguments: Array | int) -> None:
    """`values` is the size of the result. The first two arguments are read in packs."""
    multiplier = y.shape[-1] // x.shape[-1]
    width = pack_width(x.shape[-1], *arguments[:2]) if multiplier == 1 else 1
    sizes = len(x), x.shape[-1] // width, multiplier, window.taps
    launch(DEPTHWISE, name, x.dtype, values // width, window, *arguments, *sizes, WIDTH=width)
