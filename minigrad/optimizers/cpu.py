"""Updates in NumPy, in place on flat arrays."""

import contextlib

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.devices import Array


def together() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def sgd(w: Array, g: Array, lr: float) -> None:
    w -= lr * g


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    v *= momentum
    v -= lr * g
    w += v


def adam(w: Array, g: Array, m: Array, v: Array, numbers: tuple[float, ...]) -> None:
    rate, pull1, pull2, eps, keep = numbers
    # A block at a time, so that the dozen passes over it find it in the cache.
    for span in blocks.stream(w.size, 2):
        at = span.slice
        m[at] += pull1 * (g[at] - m[at])
        v[at] += pull2 * (g[at] * g[at] - v[at])
        w[at] = keep * w[at] - rate * m[at] / (np.sqrt(v[at]) + eps)


def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, numbers: tuple[float, ...]) -> None:
    rate, pull1, pull2, eps, keep, low, high = numbers
    for span in blocks.stream(w.size, 2):
        at = span.slice
        m[at] += pull1 * (g[at] - m[at])
        v[at] += pull2 * (g[at] * g[at] - v[at])
        np.maximum(vhat[at], v[at], out=vhat[at])
        w[at] = keep * w[at] - np.clip(rate / (np.sqrt(vhat[at]) + eps), low, high) * m[at]


def rmsprop(w: Array, g: Array, ms: Array, numbers: tuple[float, ...]) -> None:
    lr, alpha, pull, inner, outer = numbers
    for span in blocks.stream(w.size, 2):
        at = span.slice
        ms[at] = alpha * ms[at] + pull * g[at] * g[at]
        w[at] -= lr * g[at] / (np.sqrt(ms[at] + inner) + outer)


def squared_norm(g: Array) -> Array:
    return np.einsum("i,i", g, g, dtype=np.float64)
