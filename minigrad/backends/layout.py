"""The order of an array's axes in memory."""

from collections.abc import Sequence

from minigrad.backends.devices import Array


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def memory_order(array: Array) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=[-abs(stride) for stride in array.strides].__getitem__)


def move_channels_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def move_channels_first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def is_channels_last(x: Array) -> bool:
    return x.ndim > 2 and not x.flags.c_contiguous and move_channels_last(x).flags.c_contiguous


def is_dense(x: Array) -> bool:
    return x.flags.c_contiguous or is_channels_last(x)
