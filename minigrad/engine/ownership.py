"""Who may write into a gradient's array.

The walk *owns* a gradient if nothing else can reach its memory, and only then adds to it in place or hands
it to the user without a copy. It owns the sums that it makes, and what an op that `gives_up_gradients`
returns, unless that overlaps another gradient or one that the walk did not own. While a graph of the
backward is being recorded it owns nothing, as that graph may keep any gradient.

Overlap is judged by addresses. An array's `base` does not tell whose memory it is.
"""

import numpy as np

from minigrad.backends.arrays import kernels
from minigrad.backends.devices import Array, is_writable
from minigrad.backends.layout import is_channels_last, is_dense, move_channels_first, move_channels_last
from minigrad.engine.function import Arrays, Gradients, Indexes, Op, Variables
from minigrad.engine.variable import Variable


def overlapping(arrays: list[Array]) -> set[int]:
    """The indexes of the arrays whose range of addresses meets that of another."""
    if len(arrays) == 2 and type(arrays[0]) is type(arrays[1]) is np.ndarray:  # Most calls.
        return {0, 1} if np.may_share_memory(arrays[0], arrays[1]) else set()
    found, furthest, end = set(), 0, 0
    for low, high, i in sorted((*_addresses(array), i) for i, array in enumerate(arrays) if array.size):
        if low < end:
            found.update((furthest, i))
        if high > end:
            furthest, end = i, high
    return found


def _addresses(array: Array) -> tuple[int, int]:
    """That of the lowest byte, and the one past the highest."""
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    first, reaches = array.data.ptr, [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    return first + sum(r for r in reaches if r < 0), first + sum(r for r in reaches if r > 0) + array.itemsize


def is_whole(array: Array) -> bool:
    """Whether an owned array uses all of its memory, once, so that it can be written and pins no more."""
    is_all = array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
    return is_all and is_writable(array) and is_dense(array)


def copy(gradient: Variable, x: Variable) -> Variable:
    """In memory of its own, which is channels-last if that of `x` is, and else contiguous."""
    return _Copy(is_channels_last(x.array)).apply((gradient,))[0]


class _Copy(Op):
    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def forward(self, inputs: Arrays) -> Arrays:
        (array,) = inputs
        if self.channels_last:
            return (move_channels_first(move_channels_last(array).copy()),)
        return (kernels(array).channels_first(array) if is_channels_last(array) else array.copy(),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads
