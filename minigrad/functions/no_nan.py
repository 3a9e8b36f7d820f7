"""Products and quotients in which a factor of 0 gives 0, even if the other is infinite.

They serve derivatives that may be infinite, as those of sqrt and log are at 0. A mask before such an op stops
its infinite gradient. The next backward runs the other way, and multiplies the mask's 0 by that derivative.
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

    def _needs_mask(self, y: Array) -> bool:
        """Whether `y` may hold a NaN to remove. On a GPU, a check would cost more than the mask."""
        return self.keeps_zeros and (is_cuda(y) or bool(np.isnan(y).any()))


class MultiplyNoNaN(_NoNaN):
    label = "Multiply"

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        (a, b), y = inputs, pointwise(operator.mul, *inputs)
        return (masked(y, (a != 0) & (b != 0)) if self._needs_mask(y) else y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        xs = self.get_retained_inputs()
        return [sum_to(absorbing_product(grads[0], xs[1 - i]), xs[i].shape) for i in indexes]


class DivideNoNaN(_NoNaN):
    label = "Divide"

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        y = pointwise(operator.truediv, *inputs)
        return (masked(y, inputs[0] != 0) if self._needs_mask(y) else y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        a, b = self.get_retained_inputs()
        ga = _absorbing_quotient(grads[0], b)
        return [
            sum_to(-absorbing_product(ga, _absorbing_quotient(a, b)), b.shape) if i else sum_to(ga, a.shape)
            for i in indexes
        ]


def _absorbing_quotient(a: Variable, b: Variable) -> Variable:
    return DivideNoNaN(keeps_zeros=True).apply((a, b))[0]


def absorbing_product(a: Variable, b: Variable) -> Variable:
    """`a * b`, but 0 wherever either is 0."""
    return MultiplyNoNaN(keeps_zeros=True).apply((a, b))[0]


def multiply_no_nan(gy: Any, slope: Any) -> Any:
    """`gy * slope`, whose own derivatives keep zeros. With no graph to record, these may be arrays."""
    return MultiplyNoNaN(keeps_zeros=False).apply((gy, slope))[0] if is_recorded() else gy * slope


def divide_no_nan(gy: Any, divisor: Any) -> Any:
    """`gy / divisor`, as `multiply_no_nan`."""
    return DivideNoNaN(keeps_zeros=False).apply((gy, divisor))[0] if is_recorded() else gy / divisor
