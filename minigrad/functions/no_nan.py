"""The chain rule at a slope that may be infinite, as those of a root and a logarithm are at 0.

A mask before such an op stops its infinite gradient. The next backward runs the other way: it sends the
mask's 0 through the slope, and on to all that follows the op. So there, a factor of 0 beats any other.
"""

import operator
from typing import Any

import numpy as np

from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.pointwise import masked, pointwise
from minigrad.backends.settings import is_recorded
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.sums import sum_to


class _NoNaN(Op):
    def __init__(self, keeps_zeros: bool) -> None:
        self.keeps_zeros = keeps_zeros

    def _may_be_spoilt(self, y: Array) -> bool:
        """On a GPU, looking would cost more than the mask."""
        return self.keeps_zeros and (is_cuda(y) or bool(np.isnan(y).any()))


class Product(_NoNaN):
    label = "Multiply"

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        (a, b), y = inputs, pointwise(operator.mul, *inputs)
        return (masked(y, (a != 0) & (b != 0)) if self._may_be_spoilt(y) else y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        xs = self.get_retained_inputs()
        return [sum_to(absorbing_product(grads[0], xs[1 - i]), xs[i].shape) for i in indexes]


class Quotient(_NoNaN):
    label = "Divide"

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        y = pointwise(operator.truediv, *inputs)
        return (masked(y, inputs[0] != 0) if self._may_be_spoilt(y) else y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        a, b = self.get_retained_inputs()
        (share,) = Quotient(keeps_zeros=True).apply((grads[0], b))
        return [
            sum_to(-absorbing_product(share, Quotient(keeps_zeros=True).apply((a, b))[0]), b.shape)
            if i
            else sum_to(share, a.shape)
            for i in indexes
        ]


def absorbing_product(a: Variable, b: Variable) -> Variable:
    """`a * b`, but 0 wherever either is."""
    return Product(keeps_zeros=True).apply((a, b))[0]


def multiply_no_nan(gy: Any, slope: Any) -> Any:
    """`gy * slope`, whose own derivatives keep zeros. With no graph to record, these may be arrays."""
    return Product(keeps_zeros=False).apply((gy, slope))[0] if is_recorded() else gy * slope


def divide_no_nan(gy: Any, divisor: Any) -> Any:
    """`gy / divisor`, as `multiply_no_nan`."""
    return Quotient(keeps_zeros=False).apply((gy, divisor))[0] if is_recorded() else gy / divisor
