"""The largest and smallest values, between two arrays and along axes."""

from typing import Any

import numpy as np

from minigrad._errors import bad_value
from minigrad.backends.devices import array_module, is_cuda, sum_dtype
from minigrad.backends.pointwise import pointwise
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions import broadcasting
from minigrad.functions._arguments import float_pair, floats, on_device, one_axis, some_axes
from minigrad.functions.arithmetic import Binary
from minigrad.functions.elementwise import exp, log
from minigrad.functions.indexing import zero_outside
from minigrad.functions.shape import cast, squeeze


class Choose(Binary):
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


class Extreme(Op):
    """Keeps the axes that it reduces, with size 1."""

    def __init__(self, largest: bool, axes: tuple[int, ...]) -> None:
        self.largest, self.axes = largest, axes

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        self.retain_outputs((0,))
        (x,) = inputs
        return ((x.max if self.largest else x.min)(self.axes, keepdims=True) if self.axes else x,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,), (y,) = self.get_retained_inputs(), self.get_retained_outputs()
        return (zero_outside(x.array == y.array, grads[0]),)


@on_device("x1", "x2")
def maximum(x1: Tensor, x2: Tensor) -> Variable:
    """The larger of each pair of values, with broadcasting. In a tie, `x1` gets the gradient."""
    return Choose(larger=True).apply(float_pair("maximum", x1, x2))[0]


@on_device("x1", "x2")
def minimum(x1: Tensor, x2: Tensor) -> Variable:
    """The smaller of each pair of values, with broadcasting. In a tie, `x1` gets the gradient."""
    return Choose(larger=False).apply(float_pair("minimum", x1, x2))[0]


def max(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The largest value over `axis` (an integer, several, or None for all).

    Each of several equal maxima gets the whole gradient.
    """
    return _extreme("max", x, axis, keepdims)


def min(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The smallest value over `axis`, by the rules of `max`."""
    return _extreme("min", x, axis, keepdims)


@on_device("x")
def argmax(x: Tensor, axis: int | None = None) -> Variable:
    """The int32 index of the first largest value along `axis`, or in the flattened `x` if that is None."""
    return _place("argmax", x, axis)


@on_device("x")
def argmin(x: Tensor, axis: int | None = None) -> Variable:
    """The int32 index of the first smallest value along `axis`, or in the flattened `x` if that is None."""
    return _place("argmin", x, axis)


@on_device("x")
def logsumexp(x: Tensor, axis: Any = None) -> Variable:
    """`log(sum(exp(x), axis))`, without overflow. Of nothing but -inf, it is -inf, with zero gradients."""
    x, axes = _reducible("logsumexp", x, axis)
    wide = cast(x, sum_dtype(x.dtype))
    largest = max(wide.array, axes, keepdims=True).array
    shift = x.xp.where(x.xp.isfinite(largest), largest, 0)  # Any constant gives the same function.
    possible = wide.array != -np.inf
    if is_cuda(possible) or not possible.all():
        # Values of -inf get no gradient, and a row of nothing else must not divide one by its sum of 0.
        empty = largest == -np.inf
        total = broadcasting.sum(zero_outside(possible, exp(wide - shift)), axes, keepdims=True)
        y = zero_outside(~empty, log(total + empty)) + x.xp.where(empty, largest, shift)
    else:
        y = log(broadcasting.sum(exp(wide - shift), axes, keepdims=True)) + shift
    return cast(squeeze(y, axes), x.dtype)


def _extreme(op: str, x: Any, axis: Any, keepdims: bool) -> Variable:
    x, axes = _reducible(op, x, axis)
    (y,) = Extreme(op == "max", axes).apply((x,))
    return y if keepdims else squeeze(y, axes)


def _place(op: str, x: Any, axis: int | None) -> Variable:
    x, _ = _reducible(op, x, axis)
    places = getattr(x.array, op)(None if axis is None else one_axis(op, "axis", axis, x.ndim))
    # Only an index that int32 cannot hold stays wider.
    return Variable(places.astype(np.int32) if x.size <= 2**31 else places)


def _reducible(op: str, x: Any, axis: Any) -> tuple[Variable, tuple[int, ...]]:
    x = floats(op, "x", x)
    axes = some_axes(op, "axis", axis, x.ndim)
    if any(x.shape[a] == 0 for a in axes):
        raise bad_value(op, "x", f"have values along axes {axes}", f"shape {x.shape}")
    return x, axes
