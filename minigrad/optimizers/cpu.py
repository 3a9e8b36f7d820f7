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


def adam(w: Array, g: Array, m: Array, v: Array, scalars: tuple[float, ...]) -> None:
    rate, mix1, mix2, eps, decay = scalars
    # A block at a time, so that the dozen passes over it find it in the cache.
    for span in blocks.stream(w.size, 2):
        at = span.slice
        m[at] += mix1 * (g[at] - m[at])
        v[at] += mix2 * (g[at] * g[at] - v[at])
        w[at] = decay * w[at] - rate * m[at] / (np.sqrt(v[at]) + eps)


def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, scalars: tuple[float, ...]) -> None:
    rate, mix1, mix2, eps, decay, low, high = scalars
    for span in blocks.stream(w.size, 2):
        at = span.slice
        m[at] += mix1 * (g[at] - m[at])
        v[at] += mix2 * (g[at] * g[at] - v[at])
        np.maximum(vhat[at], v[at], out=vhat[at])
        w[at] = decay * w[at] - np.clip(rate / (np.sqrt(vhat[at]) + eps), low, high) * m[at]


def rmsprop(w: Array, g: Array, ms: Array, scalars: tuple[float, ...]) -> None:
    lr, alpha, mix, eps_in, eps_out = scalars
    for span in blocks.stream(w.size, 2):
        at = span.slice
        ms[at] = alpha * ms[at] + mix * g[at] * g[at]
        w[at] -= lr * g[at] / (np.sqrt(ms[at] + eps_in) + eps_out)


def squared_norm(g: Array) -> Array:
    return np.einsum("i,i", g, g, dtype=np.float64)
