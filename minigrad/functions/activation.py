"""Activations."""

import functools
from typing import Any

import numpy as np

from minigrad._errors import positive, real
from minigrad.backends.devices import Array, array_module, widen
from minigrad.backends.formulas import logistic
from minigrad.backends.pointwise import leaked, pointwise, rectified, summed, where_positive
from minigrad.backends.settings import is_recorded
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.engine.graph import retained_arrays
from minigrad.engine.variable import result
from minigrad.functions import broadcasting
from minigrad.functions._arguments import floats, on_device, one_axis, variable
from minigrad.functions.broadcasting import Gate, gated
from minigrad.functions.elementwise import Unary, clip, exp


class ReLU(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))
        return (pointwise(rectified, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (y,) = retained_arrays(self)
        if is_recorded():
            return WherePositive().apply((grads[0], y))
        return (result(pointwise(where_positive, grads[0]._array, y), True),)


class WherePositive(Op):
    """The first input where the second, a constant, is positive. Elsewhere 0."""

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((1,))
        return (pointwise(where_positive, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return WherePositive().apply((grads[0], *retained_arrays(self)))


class Leak(Op):
    """Multiplies the first input by `slope` where the last is not positive. Of one, it is the leaky ReLU."""

    def __init__(self, slope: float) -> None:
        self.slope = slope

    def forward(self, inputs: Arrays) -> Arrays:
        if len(inputs) == 1 and self.slope > 0:
            self.retain_outputs((0,))  # It has the same signs, and the next layer keeps it anyway.
        else:
            self.retain_inputs((len(inputs) - 1,))
        return (pointwise(functools.partial(leaked, self.slope), inputs[0], inputs[-1]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Leak(self.slope).apply((grads[0], *retained_arrays(self)))


class ELU(Unary):
    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def value(self, xp: Any, x: Array) -> Array:
        below = self.alpha * xp.expm1(xp.minimum(widen(x), 0))
        return (xp.maximum(x, 0) + below).astype(x.dtype, copy=False)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        linear = x.array > 0
        return gy * (Gate(~linear).apply((exp(clip(x, None, 0)) * self.alpha,))[0] + linear)


class Softplus(Unary):
    def __init__(self, beta: float) -> None:
        self.beta = beta

    def value(self, xp: Any, x: Array) -> Array:
        excess = xp.log1p(xp.exp(xp.abs(widen(x)) * -self.beta)) / self.beta
        return (xp.maximum(x, 0) + excess).astype(x.dtype, copy=False)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return gy * sigmoid(x if self.beta == 1 else x * self.beta)


class Identity(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        return inputs

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads


class Tanh(Unary):
    keeps_output = only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy * (1 - y * y)


class Sigmoid(Unary):
    keeps_output = only_operators = True

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))
        return (pointwise(logistic, *inputs),)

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
        return (powers / _total(powers, self.axis)).astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        gy = gated(y.array != 0, gy)  # One infinity at a masked class would spoil all the others.
        shape = (*y.shape[: self.axis], 1, *y.shape[self.axis + 1 :])
        return y * (gy - broadcasting.Sum((self.axis,), shape).apply((y * gy,))[0])


class LogSoftmax(Softmax):
    def value(self, xp: Any, x: Array) -> Array:
        shifted = _below_zero(x, self.axis)
        if x.size:
            shifted -= xp.log(_total(xp.exp(shifted), self.axis))
        return shifted.astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy - exp(y) * broadcasting.sum(gy, self.axis, keepdims=True)


def _total(powers: Array, axis: int) -> Array:
    """The sum, with the axis kept. It is pairwise only along memory, so a long one across takes float64."""
    shape = powers.shape
    if shape[axis] <= 64 or (type(powers) is np.ndarray and powers.strides[axis] == powers.itemsize):
        total = powers.sum(axis, keepdims=True)
    else:
        total = summed(powers, (axis,), powers.dtype).reshape(*shape[:axis], 1, *shape[axis + 1 :])
    return array_module(powers).maximum(total, 1)  # The largest power is 1, unless all are masked.


def _below_zero(x: Array, axis: int) -> Array:
    """Less the largest value. A row of nothing but -inf stays that."""
    if not x.size:
        return x.copy()
    return widen(x) - array_module(x).maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min)


def relu(x: Tensor) -> Variable:
    """`max(x, 0)`, with derivative 0 at 0."""
    return ReLU().apply((floats("relu", "x", x),))[0]


def leaky_relu(x: Tensor, slope: float = 0.2) -> Variable:
    """`x` where it is positive, and `slope * x` elsewhere. The derivative at 0 is `slope`."""
    slope = real("leaky_relu", "slope", slope)
    return (Leak(slope) if slope else ReLU()).apply((floats("leaky_relu", "x", x),))[0]


def elu(x: Tensor, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    alpha = real("elu", "alpha", alpha)
    return (ELU(alpha) if alpha else ReLU()).apply((floats("elu", "x", x),))[0]


def softplus(x: Tensor, beta: float = 1.0) -> Variable:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    return Softplus(positive("softplus", "beta", beta)).apply((floats("softplus", "x", x),))[0]


@on_device("inputs")
def identity(*inputs: Tensor) -> Any:
    """A new Variable for each input, holding the same array: one bare, and several as a tuple."""
    outputs = Identity().apply([variable("identity", f"inputs[{i}]", x) for i, x in enumerate(inputs)])
    return outputs[0] if len(outputs) == 1 else outputs


def tanh(x: Tensor) -> Variable:
    """The hyperbolic tangent."""
    return Tanh().apply((floats("tanh", "x", x),))[0]


def sigmoid(x: Tensor) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return Sigmoid().apply((floats("sigmoid", "x", x),))[0]


def softmax(x: Tensor, axis: int = 1) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`. A row of nothing but -inf gives zeros."""
    x = floats("softmax", "x", x)
    return Softmax(one_axis("softmax", "axis", axis, x.ndim)).apply((x,))[0]


def log_softmax(x: Tensor, axis: int = 1) -> Variable:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = floats("log_softmax", "x", x)
    return LogSoftmax(one_axis("log_softmax", "axis", axis, x.ndim)).apply((x,))[0]
