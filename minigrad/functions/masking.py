"""Setting values to 0 by a boolean mask."""

from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.pointwise import masked, pointwise
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.sums import sum_to


class ApplyMask(Op):
    """The input where a boolean mask is true, and 0 elsewhere, with broadcasting."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(masked, inputs[0], self.mask),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return (sum_to(zero_outside(self.mask, grads[0]), self.inputs[0].shape),)


def zero_outside(mask: Array, x: Variable) -> Variable:
    """`x` where `mask` is true and 0 elsewhere, even where a product would give NaN."""
    return ApplyMask(mask).apply((x,))[0]


def apply_mask(mask: Array, x: Variable) -> Variable:
    """`zero_outside`, or `x` itself if the mask is on the CPU and all true."""
    return x if not is_cuda(mask) and mask.all() else zero_outside(mask, x)
