"""Updates in Numba: one pass over memory each. They round exactly as the NumPy ones do."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import exact_kernel, kernel
from minigrad.backends.devices import Array
from minigrad.backends.threads import run

F = TypeVar("F", bound=Callable[..., None])


def _threaded(function: F) -> F:
    """Compile a kernel whose arguments are flat arrays and then scalars, and run it in blocks."""
    compiled = exact_kernel(function)

    def update(w: Array, *others: Any) -> None:
        arrays = [w, *(other for other in others if isinstance(other, np.ndarray))]
        real = w.dtype.type
        scalars = [tuple(map(real, n)) if type(n) is tuple else real(n) for n in others[len(arrays) - 1 :]]
        if w.size < 2 * blocks.STREAM:
            compiled(*arrays, *scalars)  # Most parameters are small, and the pool would double their cost.
        else:
            run(lambda span: compiled(*(a[span.slice] for a in arrays), *scalars), blocks.stream(w.size, 1))

    return cast(F, update)


@_threaded
def sgd(w: Array, g: Array, lr: float) -> None:
    for i in range(w.size):
        w[i] -= lr * g[i]


@_threaded
def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    for i in range(w.size):
        v[i] = v[i] * momentum - lr * g[i]
        w[i] += v[i]


@_threaded
def adam(w: Array, g: Array, m: Array, v: Array, scalars: tuple[float, ...]) -> None:
    rate, mix1, mix2, eps, decay = scalars
    for i in range(w.size):
        m[i] += mix1 * (g[i] - m[i])
        v[i] += mix2 * (g[i] * g[i] - v[i])
        w[i] = decay * w[i] - rate * m[i] / (np.sqrt(v[i]) + eps)


@_threaded
def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, scalars: tuple[float, ...]) -> None:
    rate, mix1, mix2, eps, decay, low, high = scalars
    for i in range(w.size):
        m[i] += mix1 * (g[i] - m[i])
        v[i] += mix2 * (g[i] * g[i] - v[i])
        vhat[i] = np.maximum(vhat[i], v[i])
        w[i] = decay * w[i] - np.minimum(np.maximum(rate / (np.sqrt(vhat[i]) + eps), low), high) * m[i]


@_threaded
def rmsprop(w: Array, g: Array, ms: Array, scalars: tuple[float, ...]) -> None:
    lr, alpha, mix, eps_in, eps_out = scalars
    for i in range(w.size):
        ms[i] = alpha * ms[i] + mix * g[i] * g[i]
        w[i] -= lr * g[i] / (np.sqrt(ms[i] + eps_in) + eps_out)


def squared_norm(g: Array) -> Array:
    spans = blocks.stream(g.size, 1)
    parts = np.zeros(len(spans))
    run(lambda i: parts.put(i, _squared_norm(g[spans[i].slice])), range(len(spans)))
    return parts.sum()


@kernel
def _squared_norm(g: Array) -> float:
    total = 0.0
    for i in range(g.size):
        total += np.float64(g[i]) ** 2
    return total
