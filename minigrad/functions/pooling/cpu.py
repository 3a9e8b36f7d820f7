"""Max pooling in NumPy."""

import math

import numpy as np

from minigrad.backends.arrays.cpu import channels_last
from minigrad.backends.devices import Array, Shape
from minigrad.backends.layout import move_channels_first, move_channels_last
from minigrad.functions._windows import Window
from minigrad.functions.pooling.taps import tap_slices


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    y = np.full_like(x, -np.inf, shape=x.shape[:2] + window.small)
    winners = np.full_like(y, -1, dtype=np.int64)
    cells = np.arange(math.prod(window.large)).reshape(window.large)
    for _, small, large in tap_slices(window):
        best, winner, value = y[small], winners[small], x[large]
        better = (winner < 0) | ~((value <= best) | np.isnan(best))
        np.copyto(best, value, where=better)
        np.copyto(winner, cells[large], where=better)
    return y, winners


def scatter(y: Array, winners: Array, window: Window) -> Array:
    shape = (len(y), *window.large, y.shape[1])
    index, found = _flat_index(winners, window.large)
    x = np.bincount(index, move_channels_last(y)[found], math.prod(shape))
    return move_channels_first(x.astype(y.dtype, copy=False).reshape(shape))


def gather(x: Array, winners: Array, window: Window) -> Array:
    index, found = _flat_index(winners, window.large)
    y = np.zeros(found.shape, x.dtype)
    y[found] = channels_last(x).reshape(-1)[index]
    return move_channels_first(y)


def _flat_index(winners: Array, size: Shape) -> tuple[Array, Array]:
    """Where the winners are in a flat channels-last map, and which windows have one."""
    cells = move_channels_last(winners)
    images = np.arange(len(cells)).reshape(-1, 1, 1, 1)
    index = (images * math.prod(size) + cells) * cells.shape[-1] + np.arange(cells.shape[-1])
    found = cells >= 0
    return index[found], found
