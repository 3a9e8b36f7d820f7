"""The largest and smallest values, between two arrays and along axes."""

import math
from typing import Any

import numpy as np

from minigrad._errors import bad_value, check_flags
from minigrad.backends.devices import array_module, sum_dtype
from minigrad.backends.pointwise import pointwise
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions._arguments import float_pair, floats, on_device, one_axis, some_axes
from minigrad.functions.activation import log_sum_exp_shifted, softmax
from minigrad.functions.arithmetic import Binary
from minigrad.functions.masking import apply_mask, zero_outside
from minigrad.functions.shape import cast, reshape, squeeze, transpose


class MaximumOrMinimum(Binary):
    def __init__(self, larger: bool) -> None:
        self.larger = larger

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        xp = array_module(inputs[0])
        return (pointwise(xp.maximum if self.larger else xp.minimum, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        a, b = (x.array for x in self.get_retained_inputs())
        first_wins = a >= b if self.larger else a <= b
        return zero_outside(~first_wins if index else first_wins, gy)


class MaxOrMin(Op):
    """The maximum or minimum over `axes`, which are kept with size 1."""

    def __init__(self, largest: bool, axes: tuple[int, ...]) -> None:
        self.largest, self.axes = largest, axes

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        self.retain_outputs((0,))
        (x,) = inputs
        return ((x.max if self.largest else x.min)(self.axes, keepdims=True) if self.axes else x,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,), (y,) = self.get_retained_inputs(), self.get_retained_outputs()
        xp, (gy,) = x.xp, grads
        winners, on_host = x.array == y.array, xp is np
        if not on_host or np.isnan(y.array).any():
            winners = winners | xp.isnan(x.array)
        if not self.axes or (on_host and np.count_nonzero(winners) <= y.size):  # Sums along axes are slow.
            return (zero_outside(winners, gy),)
        # There is no winner if `x` has been written to since the forward.
        ties = xp.maximum(winners.sum(self.axes, keepdims=True), 1)
        return (zero_outside(winners, gy / ties),)


class LogSumExp(Op):
    """`log(sum(exp(x)))` over `axis`, which is kept with size 1."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        (x,) = inputs
        xp, largest = array_module(x), x.max(self.axis, keepdims=True)
        return (largest + log_sum_exp_shifted(x - xp.where(xp.isfinite(largest), largest, 0), self.axis),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,) = self.get_retained_inputs()
        return (apply_mask(x.array != -np.inf, grads[0]) * softmax(x, self.axis),)


@on_device("x1", "x2")
def maximum(x1: Tensor, x2: Tensor) -> Variable:
    """The larger of each pair of values, with broadcasting. In a tie, `x1` gets the gradient."""
    return MaximumOrMinimum(larger=True).apply(float_pair("maximum", x1, x2))[0]


@on_device("x1", "x2")
def minimum(x1: Tensor, x2: Tensor) -> Variable:
    """The smaller of each pair of values, with broadcasting. In a tie, `x1` gets the gradient."""
    return MaximumOrMinimum(larger=False).apply(float_pair("minimum", x1, x2))[0]


def max(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The largest value over `axis` (an integer, several, or None for all).

    Equal maxima share the gradient evenly. If a value is NaN, so is the result.
    """
    return _extreme("max", x, axis, keepdims)


def min(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The smallest value over `axis`, by the rules of `max`."""
    return _extreme("min", x, axis, keepdims)


@on_device("x")
def argmax(x: Tensor, axis: int | None = None) -> Variable:
    """The int32 index of the first largest value along `axis`, or in the flattened `x` if that is None."""
    return _arg_extreme("argmax", x, axis)


@on_device("x")
def argmin(x: Tensor, axis: int | None = None) -> Variable:
    """The int32 index of the first smallest value along `axis`, or in the flattened `x` if that is None."""
    return _arg_extreme("argmin", x, axis)


@on_device("x")
def logsumexp(x: Tensor, axis: Any = None) -> Variable:
    """`log(sum(exp(x), axis))`, without overflow. If all is -inf, it is -inf, with zero gradients."""
    x, axes = _reducible("logsumexp", x, axis)
    wide, kept = cast(x, sum_dtype(x.dtype)), [a for a in range(x.ndim) if a not in axes]
    shape = [x.shape[a] for a in kept]
    if len(axes) != 1:
        wide = reshape(transpose(wide, [*kept, *axes]), [*shape, math.prod(x.shape[a] for a in axes)])
    (y,) = LogSumExp(axes[0] if len(axes) == 1 else len(kept)).apply((wide,))
    return cast(reshape(y, shape), x.dtype)


def _extreme(op: str, x: Any, axis: Any, keepdims: bool) -> Variable:
    check_flags(op, keepdims=keepdims)
    x, axes = _reducible(op, x, axis)
    (y,) = MaxOrMin(op == "max", axes).apply((x,))
    return y if keepdims else squeeze(y, axes)


def _arg_extreme(op: str, x: Any, axis: int | None) -> Variable:
    x, _ = _reducible(op, x, axis)
    indices = getattr(x.array, op)(None if axis is None else one_axis(op, "axis", axis, x.ndim))
    # Only an index that int32 cannot hold stays wider.
    return Variable(indices.astype(np.int32) if x.size <= 2**31 else indices)


def _reducible(op: str, x: Any, axis: Any) -> tuple[Variable, tuple[int, ...]]:
    x = floats(op, "x", x)
    axes = some_axes(op, "axis", axis, x.ndim)
    if any(x.shape[a] == 0 for a in axes):
        raise bad_value(op, "x", f"have values along axes {axes}", f"shape {x.shape}")
    return x, axes
