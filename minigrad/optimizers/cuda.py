"""Updates on a GPU: one launch each."""

import cupy

from minigrad.backends.devices import Array

_sgd = cupy.ElementwiseKernel("T g, T lr", "T w", "w -= lr * g", "minigrad_sgd")
_momentum = cupy.ElementwiseKernel(
    "T g, T lr, T momentum", "T w, T v", "v = v * momentum - lr * g; w += v", "minigrad_momentum"
)
_adam = cupy.ElementwiseKernel(
    "T g, T rate, T pull1, T pull2, T eps, T keep",
    "T w, T m, T v",
    """
    m += pull1 * (g - m);
    v += pull2 * (g * g - v);
    w = keep * w - rate * m / (sqrt(v) + eps);
    """,
    "minigrad_adam",
)


def sgd(w: Array, g: Array, lr: float) -> None:
    _sgd(g, lr, w)


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    _momentum(g, lr, momentum, w, v)


def adam(
    w: Array, g: Array, m: Array, v: Array, rate: float, pull1: float, pull2: float, eps: float, keep: float
) -> None:
    _adam(g, rate, pull1, pull2, eps, keep, w, m, v)
