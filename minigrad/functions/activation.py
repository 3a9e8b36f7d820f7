"""Activations."""

from typing import Any

from minigrad.backends.devices import Array, array_module, widen
from minigrad.backends.pointwise import pointwise, rectified, where_positive
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions import broadcasting
from minigrad.functions._arguments import floats, one_axis
from minigrad.functions.elementwise import Unary, exp
from minigrad.variable import Tensor, Variable


class ReLU(FunctionNode):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))
        return (pointwise(rectified, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return WherePositive(self.get_retained_outputs()[0].array).apply(grads)


class WherePositive(FunctionNode):
    def __init__(self, signs: Array) -> None:
        self.signs = signs

    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(where_positive, inputs[0], self.signs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return WherePositive(self.signs).apply(grads)


class Tanh(Unary):
    keeps_output = only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy * (1 - y * y)


class Sigmoid(Unary):
    keeps_output = only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        # Neither exponent is positive, so nothing overflows and tiny results keep their digits.
        wide = widen(x)
        return (xp.exp(xp.minimum(wide, 0)) / (1 + xp.exp(-xp.abs(wide)))).astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy * y * (1 - y)


class Softmax(Unary):
    keeps_output = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))  # As Unary does, but the axes must stay in their order.
        return (self.value(array_module(inputs[0]), inputs[0]),)

    def value(self, xp: Any, x: Array) -> Array:
        powers = xp.exp(_below_zero(x, self.axis))
        return (powers / powers.sum(self.axis, keepdims=True)).astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return y * (gy - broadcasting.sum(y * gy, self.axis, keepdims=True))


class LogSoftmax(Softmax):
    def value(self, xp: Any, x: Array) -> Array:
        shifted = _below_zero(x, self.axis)
        if x.size:
            shifted -= xp.log(xp.exp(shifted).sum(self.axis, keepdims=True))
        return shifted.astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy - exp(y) * broadcasting.sum(gy, self.axis, keepdims=True)


def _below_zero(x: Array, axis: int) -> Array:
    return widen(x) - x.max(axis, keepdims=True) if x.size else x.copy()


def relu(x: Tensor) -> Variable:
    """`max(x, 0)`, with derivative 0 at 0."""
    return ReLU().apply((floats("relu", "x", x),))[0]


def tanh(x: Tensor) -> Variable:
    """The hyperbolic tangent."""
    return Tanh().apply((floats("tanh", "x", x),))[0]


def sigmoid(x: Tensor) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return Sigmoid().apply((floats("sigmoid", "x", x),))[0]


def softmax(x: Tensor, axis: int = 1) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = floats("softmax", "x", x)
    return Softmax(one_axis("softmax", "axis", axis, x.ndim)).apply((x,))[0]


def log_softmax(x: Tensor, axis: int = 1) -> Variable:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = floats("log_softmax", "x", x)
    return LogSoftmax(one_axis("log_softmax", "axis", axis, x.ndim)).apply((x,))[0]
