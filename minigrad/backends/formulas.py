"""Functions of one element at a time that take NumPy several passes, and a GPU one kernel."""

from minigrad.backends.devices import Array, array_module, widen
from minigrad.backends.pointwise import masked


def logistic(x: Array) -> Array:
    # Neither exponent is positive, so nothing overflows and tiny results keep their digits.
    xp, wide = array_module(x), widen(x)
    return (xp.exp(xp.minimum(wide, 0)) / (1 + xp.exp(-xp.abs(wide)))).astype(x.dtype, copy=False)


def binary_cross_entropy(x: Array, t: Array) -> Array:
    xp = array_module(x)
    slope: Array = (x > 0) - t  # 0 for a logit on its target's side, which may be infinite.
    return masked(x, slope != 0) * slope + xp.log1p(xp.exp(-xp.abs(x)))


def huber(delta: float, x: Array) -> Array:
    near = array_module(x).clip(x, -delta, delta)
    return near * (x - near * 0.5)
