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
_bounded_adam = cupy.ElementwiseKernel(
    "T g, T rate, T pull1, T pull2, T eps, T keep, T low, T high",
    "T w, T m, T v, T vhat",
    """
    m += pull1 * (g - m);
    v += pull2 * (g * g - v);
    if (!(v <= vhat)) vhat = v;
    T step = rate / (sqrt(vhat) + eps);
    if (step < low) step = low;
    if (step > high) step = high;
    w = keep * w - step * m;
    """,
    "minigrad_bounded_adam",
)
_rmsprop = cupy.ElementwiseKernel(
    "T g, T lr, T alpha, T pull, T inner, T outer",
    "T w, T ms",
    "ms = alpha * ms + pull * g * g; w -= lr * g / (sqrt(ms + inner) + outer)",
    "minigrad_rmsprop",
)
_square = cupy.ElementwiseKernel("T g", "float64 y", "y = (double)g * (double)g", "minigrad_wide_square")


def sgd(w: Array, g: Array, lr: float) -> None:
    _sgd(g, lr, w)


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    _momentum(g, lr, momentum, w, v)


def adam(w: Array, g: Array, m: Array, v: Array, numbers: tuple[float, ...]) -> None:
    _adam(g, *numbers, w, m, v)


def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, numbers: tuple[float, ...]) -> None:
    _bounded_adam(g, *numbers, w, m, v, vhat)


def rmsprop(w: Array, g: Array, ms: Array, numbers: tuple[float, ...]) -> None:
    _rmsprop(g, *numbers, w, ms)


def squared_norm(g: Array) -> Array:
    return _square(g).sum()
