"""The order of an array's axes in memory."""

from collections.abc import Callable, Sequence

from minigrad.backends.devices import Array, is_cuda


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def memory_order(array: Array) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=[-abs(stride) for stride in array.strides].__getitem__)


def pointwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, for a function of one element at a time, in the order that memory is in.

    NumPy does that by itself. CuPy walks and writes in C order, so on channels-last maps its reads would
    be scattered, and the next convolution would have to transpose the result back.
    """
    if not is_cuda(arrays[0]):
        return function(*arrays)
    lead = max(arrays, key=lambda array: (array.ndim, array.size, 0 not in array.strides))
    if lead.flags.c_contiguous or 0 in lead.strides:
        return function(*arrays)
    order = memory_order(lead)
    views = [array[(None,) * (lead.ndim - array.ndim)].transpose(order) for array in arrays]
    return function(*views).transpose(inverse_permutation(order))


def move_channels_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def move_channels_first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
