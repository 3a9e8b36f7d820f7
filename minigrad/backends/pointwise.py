"""Single passes over whole arrays: functions of one element at a time, and sums."""

from collections.abc import Callable

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays import cpu
from minigrad.backends.devices import Array, array_module, is_cuda
from minigrad.backends.dispatch import kernels
from minigrad.backends.layout import inverse_permutation, memory_order


def pointwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, in the order that memory is in.

    NumPy keeps that order by itself, but on one thread. CuPy walks and writes in C order, so on channels-last
    maps its reads would be scattered, and the next convolution would have to transpose the result back.
    """
    first = arrays[0]
    if type(first) is np.ndarray or not is_cuda(first):
        if first.size < 2 * blocks.STREAM:
            return function(*arrays)
        return kernels("minigrad.backends.arrays", first).streamed(function, arrays)
    lead = max(arrays, key=lambda array: (array.ndim, array.size, 0 not in array.strides))
    if lead.flags.c_contiguous or 0 in lead.strides:
        return function(*arrays)
    order = memory_order(lead)
    views = [array[(None,) * (lead.ndim - array.ndim)].transpose(order) for array in arrays]
    return function(*views).transpose(inverse_permutation(order))


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """The float64 sums over `axes`, in C order but in any shape."""
    if type(x) is np.ndarray and x.size < blocks.STREAM:
        return cpu.total(x, axes)
    return kernels("minigrad.backends.arrays", x).total(x, axes)


def rectified(x: Array) -> Array:
    return array_module(x).maximum(x, 0)


def where_positive(values: Array, signs: Array) -> Array:
    return values * (signs > 0)
