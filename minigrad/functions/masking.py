"""Setting values to 0 by a boolean mask."""

from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.pointwise import masked, pointwise
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.sums import sum_to


class ApplyMask(Op):
    """Passes values where a boolean mask holds, with broadcasting, and gives 0 elsewhere."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(masked, inputs[0], self.mask),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return (sum_to(ApplyMask(self.mask).apply(grads)[0], self.inputs[0].shape),)


def apply_mask(mask: Array, x: Variable) -> Variable:
    """`x` where `mask` holds, and 0 elsewhere. The CPU skips a mask that is all true. A GPU does not look."""
    return x if not is_cuda(mask) and mask.all() else ApplyMask(mask).apply((x,))[0]
