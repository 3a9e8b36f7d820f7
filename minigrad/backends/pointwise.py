"""Single passes over whole arrays: functions of one element at a time, and sums."""

from collections.abc import Callable

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays import cpu, kernels
from minigrad.backends.devices import Array, array_module


def pointwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, in the order that memory is in."""
    first = arrays[0]
    if type(first) is np.ndarray and first.size < 2 * blocks.STREAM:
        return function(*arrays)
    return kernels(first).streamed(function, arrays)


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """The float64 sums over `axes`, in C order but in any shape."""
    if type(x) is np.ndarray and x.size < blocks.STREAM:
        return cpu.total(x, axes)
    return kernels(x).total(x, axes)


def rectified(x: Array) -> Array:
    return array_module(x).maximum(x, 0)


def where_positive(values: Array, signs: Array) -> Array:
    return values * (signs > 0)
