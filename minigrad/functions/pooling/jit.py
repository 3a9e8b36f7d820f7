"""Max pooling in Numba."""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array, Shape, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.backends.threads import run
from minigrad.functions._windows import Window
from minigrad.functions.pooling.cpu import gather  # Only higher derivatives gather, so NumPy's will do.

__all__ = ["gather", "max_pool", "scatter"]


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    source = channels_last(x)
    y = np.empty((len(x), *window.small, x.shape[1]), source.dtype)
    winners = np.empty(y.shape, np.int64)
    rows = blocks.stream(len(x) * window.small[0], window.small[1] * x.shape[1] * window.taps)
    run(lambda span: _max_pool(source, window.ksize, window.stride, window.before, y, winners, *span), rows)
    return move_channels_first(y).astype(x.dtype, copy=False), move_channels_first(winners)


def scatter(y: Array, winners: Array, window: Window) -> Array:
    (batch, channels), count, size = y.shape[:2], math.prod(window.small), window.large
    values, cells = (channels_last(a).reshape(batch, count, channels) for a in (y, winners))
    x = np.empty((batch, math.prod(size), channels), sum_dtype(y.dtype))
    run(lambda span: _scatter(values, cells, x, *span), blocks.stream(batch, math.prod(size) * channels))
    return move_channels_first(x.reshape(batch, *size, channels)).astype(y.dtype, copy=False)


@kernel
def _max_pool(
    x: Array, ksize: Shape, stride: Shape, before: Shape, y: Array, winners: Array, start: int, stop: int
) -> None:
    _, height, width, channels = x.shape
    for item in range(start, stop):
        n, i = item // y.shape[1], item % y.shape[1]
        top = i * stride[0] - before[0]
        for j in range(y.shape[2]):
            left = j * stride[1] - before[1]
            best, winner = y[n, i, j], winners[n, i, j]
            for c in range(channels):
                best[c], winner[c] = -np.inf, -1
            for row in range(max(top, 0), min(top + ksize[0], height)):
                for column in range(max(left, 0), min(left + ksize[1], width)):
                    cell, values = row * width + column, x[n, row, column]
                    for c in range(channels):
                        # Selects and not branches, so that the loop vectorises.
                        value, so_far, holder = values[c], best[c], winner[c]
                        better = (holder < 0) | (value > so_far) | ((value != value) & (so_far == so_far))
                        best[c] = value if better else so_far
                        winner[c] = cell if better else holder


@kernel
def _scatter(values: Array, cells: Array, x: Array, start: int, stop: int) -> None:
    for n in range(start, stop):
        x[n] = 0
        for i in range(values.shape[1]):
            for c in range(values.shape[2]):
                if cells[n, i, c] >= 0:
                    x[n, cells[n, i, c], c] += values[n, i, c]
