"""Activations."""

import functools
import math
from typing import Any

import numpy as np

from minigrad._errors import positive, real
from minigrad.backends.devices import Array, array_module, is_cuda, sum_dtype, widen
from minigrad.backends.formulas import logistic, times_sech_squared
from minigrad.backends.pointwise import leaked, masked, pointwise, rectified, summed, where_positive
from minigrad.backends.settings import is_recorded
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.engine.graph import retained_arrays
from minigrad.engine.variable import output_variable
from minigrad.functions import sums
from minigrad.functions._arguments import floats, on_device, one_axis, variable
from minigrad.functions.elementwise import Unary, clip, exp
from minigrad.functions.masking import apply_mask, zero_outside
from minigrad.functions.shape import cast

# At most one class of a row has a probability above this.
_DOMINANT = 0.6


class ReLU(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))
        return (pointwise(rectified, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (y,) = retained_arrays(self)
        if is_recorded():
            return WherePositive().apply((grads[0], y))
        return (output_variable(pointwise(where_positive, grads[0]._array, y), True),)


class WherePositive(Op):
    """The first input where the second, a constant, is positive. Elsewhere 0."""

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((1,))
        return (pointwise(where_positive, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return WherePositive().apply((grads[0], *retained_arrays(self)))


class LeakyReLU(Op):
    """The first input, times `slope` where the last is not positive. With two, it is the gradient."""

    def __init__(self, slope: float) -> None:
        self.slope = slope

    def forward(self, inputs: Arrays) -> Arrays:
        if len(inputs) == 1 and self.slope > 0:
            self.retain_outputs((0,))  # It has the same signs, and the next layer keeps it anyway.
        else:
            self.retain_inputs((len(inputs) - 1,))
        return (pointwise(functools.partial(leaked, self.slope), inputs[0], inputs[-1]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return LeakyReLU(self.slope).apply((grads[0], *retained_arrays(self)))


class ELU(Unary):
    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def value(self, xp: Any, x: Array) -> Array:
        below = self.alpha * xp.expm1(xp.minimum(widen(x), 0))
        return (xp.maximum(x, 0) + below).astype(x.dtype, copy=False)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        linear = x.array > 0
        return gy * (zero_outside(~linear, exp(clip(x, None, 0)) * self.alpha) + linear)


class Softplus(Unary):
    def __init__(self, beta: float) -> None:
        self.beta = beta

    def value(self, xp: Any, x: Array) -> Array:
        excess = xp.log1p(xp.exp(xp.abs(widen(x)) * -self.beta)) / self.beta
        return (xp.maximum(x, 0) + excess).astype(x.dtype, copy=False)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        if self.beta == 1:
            return gy * sigmoid(x)
        return gy * cast(sigmoid(cast(x, sum_dtype(x.dtype)) * self.beta), x.dtype)


class Identity(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        return inputs

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads


class Tanh(Unary):
    def value(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return TimesSechSquared(1, 1).apply((gy, x))[0]


class Sigmoid(Unary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        return (pointwise(logistic, *inputs),)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return times_sigmoid_slope(gy, x)


class TimesSechSquared(Op):
    """`a * height / cosh(rate * x)**2`. Computed from an output that rounds to 1, it would be 0."""

    def __init__(self, rate: float, height: float) -> None:
        self.rate, self.height = rate, height

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (pointwise(functools.partial(times_sech_squared, self.rate, self.height), *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        a, x = self.get_retained_inputs()
        (ga,) = TimesSechSquared(self.rate, self.height).apply((grads[0], x))
        if 1 not in indexes:
            return (ga,)
        return ga, ga * a * (tanh(x if self.rate == 1 else x * self.rate) * (-2 * self.rate))


def times_sigmoid_slope(gy: Variable, x: Variable) -> Variable:
    return TimesSechSquared(1 / 2, 1 / 4).apply((gy, x))[0]


class Softmax(Unary):
    keeps_output = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_outputs((0,))  # As Unary does, but the axes must stay in their order.
        return (self.value(array_module(inputs[0]), inputs[0]),)

    def value(self, xp: Any, x: Array) -> Array:
        exps = xp.exp(_subtract_max(x, self.axis))
        # The largest exponential is 1, unless all are masked.
        return (exps / xp.maximum(_sum_keepdims(exps, self.axis), 1)).astype(x.dtype, copy=False)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        gy = apply_mask(y.array != 0, gy)  # One infinity at a masked class would make the whole row NaN.
        gx = y * (gy - _row_sums(y * gy, self.axis))
        return _zero_sum_rows(gx, y.array > _DOMINANT, self.axis)


class LogSoftmax(Softmax):
    def value(self, xp: Any, x: Array) -> Array:
        shifted = _subtract_max(x, self.axis)
        if x.size:
            shifted -= log_sum_exp_shifted(shifted, self.axis)
        return shifted

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        gx = gy - exp(y) * _row_sums(gy, self.axis)
        return _zero_sum_rows(gx, y.array > math.log(_DOMINANT), self.axis)


class ZeroSumRows(Op):
    """The input, with a row's `dominant` value replaced by minus the sum of the others.

    A softmax's gradient sums to 0, so this changes only its rounding: at a probability near 1 the usual
    formula subtracts two numbers that are almost equal.
    """

    def __init__(self, dominant: Array, axis: int) -> None:
        self.dominant, self.axis = dominant, axis

    def forward(self, inputs: Arrays) -> Arrays:
        others = masked(inputs[0], ~self.dominant)
        others -= masked(_sum_keepdims(others, self.axis), self.dominant)
        return (others,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        at_dominant = _row_sums(zero_outside(self.dominant, grads[0]), self.axis)
        return (zero_outside(~self.dominant, grads[0] - at_dominant),)


def _zero_sum_rows(gx: Variable, dominant: Array, axis: int) -> Variable:
    return ZeroSumRows(dominant, axis).apply((gx,))[0] if is_cuda(dominant) or dominant.any() else gx


def _row_sums(x: Variable, axis: int) -> Variable:
    return sums.Sum((axis,), (*x.shape[:axis], 1, *x.shape[axis + 1 :])).apply((x,))[0]


def log_sum_exp_shifted(shifted: Array, axis: int) -> Array:
    """`log(sum(exp(shifted)))` of rows whose largest value is 0, or 0 if all is -inf. The axis is kept.

    Where the other terms are small, the largest stays out of the sum, which would round them away.
    """
    xp = array_module(shifted)
    exps = xp.exp(shifted)
    others = _sum_keepdims(exps, axis) - 1
    small = others < 0.5
    if is_cuda(small) or small.any():
        exps -= shifted == 0
        others = xp.where(small, _sum_keepdims(exps, axis), others)
    return xp.log1p(others)


def _sum_keepdims(x: Array, axis: int) -> Array:
    """The sum, with the axis kept. NumPy's is pairwise only if contiguous, so other long ones use float64."""
    shape = x.shape
    if x.itemsize > 2 and (shape[axis] <= 64 or (type(x) is np.ndarray and x.strides[axis] == x.itemsize)):
        return x.sum(axis, keepdims=True)
    return summed(x, (axis,), x.dtype).reshape(*shape[:axis], 1, *shape[axis + 1 :])


def _subtract_max(x: Array, axis: int) -> Array:
    """`x` minus its maximum along `axis`. A row that is all -inf stays so."""
    if not x.size:
        return x.copy()
    return widen(x) - array_module(x).maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min)


def relu(x: Tensor) -> Variable:
    """`max(x, 0)`, with derivative 0 at 0."""
    return ReLU().apply((floats("relu", "x", x),))[0]


def leaky_relu(x: Tensor, slope: float = 0.2) -> Variable:
    """`x` where it is positive, and `slope * x` elsewhere. The derivative at 0 is `slope`."""
    slope = real("leaky_relu", "slope", slope)
    return (LeakyReLU(slope) if slope else ReLU()).apply((floats("leaky_relu", "x", x),))[0]


def elu(x: Tensor, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    alpha = real("elu", "alpha", alpha)
    return (ELU(alpha) if alpha else ReLU()).apply((floats("elu", "x", x),))[0]


def softplus(x: Tensor, beta: float = 1.0) -> Variable:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    return Softplus(positive("softplus", "beta", beta)).apply((floats("softplus", "x", x),))[0]


@on_device("inputs")
def identity(*inputs: Tensor) -> Any:
    """A new Variable for each input, holding the same array. Several are returned as a tuple."""
    outputs = Identity().apply([variable("identity", f"inputs[{i}]", x) for i, x in enumerate(inputs)])
    return outputs[0] if len(outputs) == 1 else outputs


def tanh(x: Tensor) -> Variable:
    """The hyperbolic tangent."""
    return Tanh().apply((floats("tanh", "x", x),))[0]


def sigmoid(x: Tensor) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return Sigmoid().apply((floats("sigmoid", "x", x),))[0]


def softmax(x: Tensor, axis: int = 1) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`. A row that is all -inf gives zeros."""
    x = floats("softmax", "x", x)
    return Softmax(one_axis("softmax", "axis", axis, x.ndim)).apply((x,))[0]


def log_softmax(x: Tensor, axis: int = 1) -> Variable:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = floats("log_softmax", "x", x)
    node = LogSoftmax(one_axis("log_softmax", "axis", axis, x.ndim))
    if x.dtype != np.float16:
        return node.apply((x,))[0]
    # The backward takes the exponential of the result, which would enlarge float16's rounding.
    return cast(node.apply((cast(x, np.float32),))[0], x.dtype)
