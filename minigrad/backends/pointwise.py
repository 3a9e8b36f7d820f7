"""Single passes over whole arrays: elementwise functions, and sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays import cpu, kernels
from minigrad.backends.devices import Array, array_module, sum_dtype

_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def pointwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, computed in memory order."""
    first = arrays[0]
    if type(first) is np.ndarray and first.size < 2 * blocks.LIGHT:
        return function(*arrays)
    return kernels(first).elementwise(function, arrays)


def summed(x: Array, axes: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """The sums over `axes`, made in float64 and given in `dtype`, in C order but in any shape."""
    if type(x) is np.ndarray and x.size < blocks.STREAM:
        return cpu.total(x, axes, dtype)
    return kernels(x).total(x, axes, dtype)


def rectified(x: Array) -> Array:
    return array_module(x).maximum(x, 0)


def where_positive(values: Array, signs: Array) -> Array:
    return masked(values, signs > 0)


def leaked(slope: float, values: Array, signs: Array) -> Array:
    passes = (signs > 0).astype(sum_dtype(values.dtype))  # Arithmetic is several times faster than `where`.
    return (values * (passes + (1 - passes) * slope)).astype(values.dtype, copy=False)


def masked(values: Array, mask: Array) -> Array:
    """`values` where `mask` holds, and 0 elsewhere. A product would turn a masked infinity into NaN."""
    if type(values) is np.ndarray:
        # A product of the bits, which is ten times as fast as `where` on an irregular mask.
        return (values.view(_BITS[values.itemsize]) * mask).view(values.dtype)
    return array_module(values).where(mask, values, values.dtype.type(0))


def signs_of(x: Array) -> Array:
    """-1, 0, 1 or NaN. CuPy 13's `sign` gives 0 for NaN."""
    xp = array_module(x)
    return np.sign(x) if xp is np else xp.where(xp.isnan(x), x, xp.sign(x))


def ascending(x: Array) -> Array:
    """A stable `argsort` of floats, with NaN last. CuPy sorts by bits, so NaN and 0 must lose their signs."""
    xp = array_module(x)
    return xp.argsort(xp.where(xp.isnan(x), np.nan, x + 0), kind="stable")
