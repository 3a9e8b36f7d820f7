"""Max pooling in Numba."""

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array, Shape
from minigrad.backends.layout import move_channels_first
from minigrad.backends.threads import run
from minigrad.functions._windows import Window
from minigrad.functions.pooling.cpu import scatter as scatter
from minigrad.functions.pooling.cpu import window_sum as window_sum


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    source = channels_last(x)
    y = np.empty((len(x), *window.small, x.shape[1]), source.dtype)
    winners = np.empty(y.shape, np.int64)
    rows = blocks.stream(len(x) * window.small[0], window.small[1] * x.shape[1] * window.taps)
    run(lambda span: _max_pool(source, window.ksize, window.stride, window.before, y, winners, *span), rows)
    return move_channels_first(y).astype(x.dtype, copy=False), winners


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
                        value, so_far, best_cell = values[c], best[c], winner[c]
                        better = (best_cell < 0) | (value > so_far) | ((value != value) & (so_far == so_far))
                        best[c] = value if better else so_far
                        winner[c] = cell if better else best_cell
