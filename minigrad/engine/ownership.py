"""Who may write into a gradient's array.

The walk *owns* a gradient if nothing else can reach its memory, and only then adds to it in place or hands
it to the user without a copy. It owns the sums that it makes, and what an op that `gives_up_gradients`
returns, unless that shares memory with another gradient or with one that the walk did not own. While a
graph of the backward is being recorded it owns nothing, as that graph may keep any gradient.
"""

import operator
from collections.abc import Iterable

import numpy as np

from minigrad.backends.arrays import kernels
from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.layout import is_channels_last, is_dense, move_channels_first, move_channels_last
from minigrad.backends.pointwise import pointwise
from minigrad.engine.function import Arrays, Gradients, Indexes, Op, Variables
from minigrad.engine.variable import Variable, VariableNode


class Table(dict[VariableNode, Variable]):
    """The gradient of each node so far."""

    def __init__(self, may_own: bool) -> None:
        self.may_own = may_own
        self.owned: set[VariableNode] = set()

    def add(self, node: VariableNode, gradient: Variable, owned: bool = False) -> None:
        if (earlier := self.get(node)) is not None:
            if node in self.owned and _is_whole(earlier._array):
                pointwise(operator.iadd, earlier._array, gradient._array)
                return
            if owned and _is_whole(gradient._array):
                pointwise(operator.iadd, gradient._array, earlier._array)
            else:
                gradient, owned = earlier + gradient, self.may_own
        self[node] = gradient
        if owned:
            self.owned.add(node)

    def take(self, node: VariableNode, x: Variable) -> Variable:
        """Remove the gradient of `x`, and give it as `copy` would."""
        gradient = self.pop(node)
        array = gradient._array
        if node in self.owned and _is_whole(array) and is_channels_last(array) == is_channels_last(x._array):
            return Variable(array, requires_grad=gradient.requires_grad)
        return copy(gradient, x)


def memories(gradients: Iterable[Variable | None]) -> list[int]:
    """A number for each gradient, which is the same for all views of one array."""
    arrays = [None if gradient is None else gradient._array for gradient in gradients]
    return [id(a if a is None or a.base is None else a.base) for a in arrays]


def _is_whole(array: Array) -> bool:
    """Whether it uses all of its memory, once, so that it can be written and pins nothing else."""
    if not (array.flags.writeable if type(array) is np.ndarray else is_cuda(array)):
        return False
    is_all = array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
    return is_all and is_dense(array)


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
