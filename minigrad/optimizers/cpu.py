"""Updates in NumPy, in place on flat arrays."""

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.devices import Array


def sgd(w: Array, g: Array, lr: float) -> None:
    w -= lr * g


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    v *= momentum
    v -= lr * g
    w += v


def adam(
    w: Array, g: Array, m: Array, v: Array, rate: float, pull1: float, pull2: float, eps: float, keep: float
) -> None:
    # A block at a time, so that the dozen passes over it find it in the cache.
    for span in blocks.stream(w.size, 2):
        at = span.slice
        m[at] += pull1 * (g[at] - m[at])
        v[at] += pull2 * (g[at] * g[at] - v[at])
        w[at] = keep * w[at] - rate * m[at] / (np.sqrt(v[at]) + eps)
