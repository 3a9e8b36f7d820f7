"""Elementwise functions that take several passes in NumPy, and one kernel on a GPU."""

from minigrad.backends.devices import Array, array_module, widen
from minigrad.backends.pointwise import masked


def logistic(x: Array) -> Array:
    # Neither exponent is positive, so nothing overflows and tiny results keep their digits.
    xp, wide = array_module(x), widen(x)
    power = xp.exp(-xp.abs(wide))
    return (xp.maximum(power, wide > 0) / (1 + power)).astype(x.dtype, copy=False)


def times_sech_squared(rate: float, height: float, values: Array, x: Array) -> Array:
    """`values * height / cosh(rate * x)**2`, from an exponential that cannot overflow."""
    xp = array_module(x)
    power = xp.exp(xp.abs(widen(x)) * (-2 * rate))
    divisor = power + 1
    divisor *= divisor
    power *= 4 * height
    power /= divisor
    return (power * values).astype(x.dtype, copy=False)


def logistic_error(x: Array, t: Array) -> Array:
    """`logistic(x) - t`, which keeps its digits where the logistic rounds to 1."""
    xp, positive = array_module(x), x > 0
    power = xp.exp(-xp.abs(x))
    return (positive - t) + power / (1 + power) * (1 - 2 * positive.astype(x.dtype))


def binary_cross_entropy(x: Array, t: Array) -> Array:
    xp = array_module(x)
    slope: Array = (x > 0) - t  # 0 for a logit on its target's side, which may be infinite.
    return masked(x, slope != 0) * slope + xp.log1p(xp.exp(-xp.abs(x)))


def huber(delta: float, x: Array) -> Array:
    near = array_module(x).clip(x, -delta, delta)
    return near * (x - near * 0.5)
