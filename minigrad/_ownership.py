"""Who else holds a gradient's memory.

A backward may hand one array to several inputs, or a view of the caller's, and users get their own. But most
gradients are fresh, and reference counts tell which: those need no copy, and can be added to in place.
"""

import operator
import sys
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.dispatch import kernels
from minigrad.backends.layout import is_channels_last, move_channels_first, move_channels_last
from minigrad.backends.pointwise import pointwise
from minigrad.configuration import config
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.variable import Variable


def _references(table: dict[Any, Variable], key: Any) -> tuple[int, ...]:
    array = table[key]._array
    return (
        sys.getrefcount(table[key]),
        sys.getrefcount(array),
        0 if array.base is None else sys.getrefcount(array.base),
    )


# The counts differ between Pythons, so they are measured: of an array, and of a view, that nobody else holds.
_ALONE = _references({0: Variable(np.empty(1))}, 0), _references({0: Variable(np.empty(1)[:])}, 0)


def _is_alone(table: dict[Any, Variable], key: Any) -> bool:
    """Whether only `table` leads to this gradient's memory, and it uses all of that, once."""
    if type(table[key]._array) is not np.ndarray or _references(table, key) not in _ALONE:
        return False
    array = table[key]._array
    owner = array if array.base is None else array.base
    is_whole = type(owner) is np.ndarray and owner.flags.owndata and owner.nbytes == array.nbytes
    return is_whole and array.flags.writeable and (array.flags.c_contiguous or is_channels_last(array))


def add_in_place(table: dict[Any, Variable], key: Any, gradient: Variable) -> bool:
    """Add to a gradient in `table`, if that is safe and it is large enough to be worth asking."""
    if gradient._array.size < blocks.STREAM // 8 or config.enable_backprop or not _is_alone(table, key):
        return False
    if type(gradient._array) is not np.ndarray:
        return False
    pointwise(operator.iadd, table[key]._array, gradient._array)
    return True


def take(table: dict[Any, Variable], key: Any, x: Variable) -> Variable:
    """Remove the gradient of `x` from `table`, as `copy` would give it."""
    if not config.enable_backprop and _is_alone(table, key) and table[key].creator is None:
        array = table[key]._array
        if array.flags.c_contiguous if not is_channels_last(x.array) else is_channels_last(array):
            return Variable(array, requires_grad=table.pop(key).requires_grad)
    return copy(table.pop(key), x)


def copy(gradient: Variable, x: Variable) -> Variable:
    """In memory of its own, which is channels-last if that of `x` is, and else contiguous."""
    return _Copy(is_channels_last(x.array)).apply((gradient,))[0]


class _Copy(FunctionNode):
    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def forward(self, inputs: Arrays) -> Arrays:
        (array,) = inputs
        if self.channels_last:
            return (move_channels_first(move_channels_last(array).copy()),)
        if is_channels_last(array):
            return (kernels("minigrad.backends.arrays", array).channels_first(array),)
        return (array.copy(),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads
