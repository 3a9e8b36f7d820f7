"""The ops of Variable's operators. Operands broadcast, and results have the Variable's dtype."""

import math
import operator
from typing import Any, TypeGuard

import numpy as np

from minigrad._errors import bad_type, bad_value
from minigrad.backends.arrays import kernels
from minigrad.backends.devices import Array, is_array, is_cuda, widen
from minigrad.backends.placement import common_scope, device_scope, one_device
from minigrad.backends.pointwise import pointwise
from minigrad.backends.settings import config, is_recorded
from minigrad.engine import Arrays, Gradients, Indexes, Op, Operand, Tensor, Variable, Variables
from minigrad.engine.variable import output_variable
from minigrad.functions._arguments import broadcast_shape, floats, same_dtype, variable
from minigrad.functions.elementwise import log
from minigrad.functions.masking import apply_mask
from minigrad.functions.no_nan import absorbing_product, divide_no_nan, multiply_no_nan
from minigrad.functions.shape import cast
from minigrad.functions.sums import sum_to

_NUMBERS = (int, float, np.integer, np.floating)
# By item size, the magnitudes that float16 and float32 hold at full precision.
_NORMAL_RANGE = {2: (6.2e-5, 65504.0), 4: (1.2e-38, 3.4e38)}


class Binary(Op):
    def partial(self, index: int, gy: Variable) -> Variable:
        """The gradient of one operand, still in the broadcast shape."""
        raise NotImplementedError

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        gradients = []
        for i in indexes:
            gradient, shape = self.partial(i, grads[0]), self.inputs[i].shape
            gradients.append(gradient if gradient._node.shape == shape else sum_to(gradient, shape))
        return gradients


class Add(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(operator.add, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        return gy


class Subtract(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(operator.sub, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        return -gy if index else gy


class Multiply(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (pointwise(operator.mul, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        if not is_recorded():
            return output_variable(pointwise(operator.mul, gy._array, self._input_arrays[1 - index]), True)
        return Multiply().apply((gy, self.get_retained_inputs()[1 - index]))[0]


class Divide(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (pointwise(operator.truediv, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        a, b = self.get_retained_inputs()
        return multiply_no_nan(-divide_no_nan(gy, b), a / b) if index else divide_no_nan(gy, b)


class FloorDivide(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(inputs[0]).floor_divide(*inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        return Variable(gy.xp.zeros_like(gy.array), requires_grad=False)


class Remainder(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (kernels(inputs[0]).remainder(*inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        a, b = self.get_retained_inputs()
        if not index:
            return gy
        count = kernels(a.array).floor_divide(a.array, b.array)
        return apply_mask(count != 0, gy) * -count


class Power(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (inputs[0] ** inputs[1],)

    def partial(self, index: int, gy: Variable) -> Variable:
        a, b = self.get_retained_inputs()
        # At a = 0 both derivatives have the form 0 * inf, and their limit is 0.
        if index:
            return absorbing_product(gy, a**b) * log(a + (a.array == 0))
        return multiply_no_nan(gy * b, a ** (b - ((a.array != 0) | (b.array != 0))))


class Scale(Op):
    """Multiplication by a number, which need not keep its input alive as Multiply must."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(self._scaled, *inputs),)

    def _scaled(self, x: Array) -> Array:
        # Rounded to float16, a factor such as 1e-8 would vanish and 1e5 would overflow.
        return (widen(x) * self.factor).astype(x.dtype) if x.itemsize == 2 else x * self.factor

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        if not is_recorded():
            return (output_variable(pointwise(self._scaled, grads[0]._array), True),)
        return Scale(self.factor).apply(grads)


class PowerScalar(Op):
    """A power with a number for its exponent, for which NumPy has fast paths."""

    def __init__(self, exponent: float) -> None:
        self.exponent = exponent

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        # Rounded to float16, an odd exponent past 2048 would be even, and 1 / 3 would have three digits.
        return ((widen(inputs[0]) ** self.exponent).astype(inputs[0].dtype, copy=False),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,), (gy,) = self.get_retained_inputs(), grads
        if self.exponent == 0:
            return (Variable(gy.xp.zeros_like(gy.array), requires_grad=False),)
        if self.exponent == 2:
            return (gy * 2 * x,)
        return (multiply_no_nan(gy * self.exponent, x ** (self.exponent - 1)),)


class Negative(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(operator.neg, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Negative().apply(grads)


def negative(x: Tensor) -> Variable:
    return Negative().apply((variable("negative", "x", x),))[0]


def add(a: Operand, b: Operand) -> Variable:
    return _apply_binary(Add(), "add", a, b)


def subtract(a: Operand, b: Operand) -> Variable:
    return _apply_binary(Subtract(), "subtract", a, b)


def multiply(a: Operand, b: Operand) -> Variable:
    if isinstance(b, _NUMBERS) and _is_float(a):
        factor = float(b)
        if 1.2e-38 < abs(factor) < 3.4e38 or not factor:
            return Scale(factor).apply((a,))[0]
    return _apply_binary(Multiply(), "multiply", a, b)


def divide(a: Operand, b: Operand) -> Variable:
    if _is_float(a) and a.dtype == np.float16 and isinstance(b, _NUMBERS) and b != 0:
        return a * (1 / float(b))  # A count to divide by may not fit float16. See Scale.
    floats("divide", "the operands", a if isinstance(a, Variable) else b)
    return _apply_binary(Divide(), "divide", a, b)


def floor_divide(a: Operand, b: Operand) -> Variable:
    return _apply_binary(FloorDivide(), "floor_divide", a, b)


def remainder(a: Operand, b: Operand) -> Variable:
    return _apply_binary(Remainder(), "remainder", a, b)


def power(a: Operand, b: Operand) -> Variable:
    if _is_float(a) and isinstance(b, _NUMBERS) and _is_representable(a, float(b)):
        return PowerScalar(float(b)).apply((a,))[0]
    return _apply_binary(Power(), "power", a, b)


def match_operands(op: str, a: Operand, b: Operand) -> tuple[Variable, Variable]:
    """Two Variables of one dtype, from operands of which at least one is a Variable."""
    if not isinstance(a, Variable):
        b = variable(op, "an operand", b)
        a = _constant(op, a, b)
    elif not isinstance(b, Variable):
        b = _constant(op, b, a)
    else:
        same_dtype(op, "the right operand", b, a)
    if not common_scope((a._array, b._array)):
        one_device(op, [("the left operand", a.array), ("the right operand", b.array)])
    return a, b


def _apply_binary(node: Binary, op: str, a: Operand, b: Operand) -> Variable:
    if isinstance(a, Variable) and isinstance(b, Variable):
        # The usual case, which needs none of the checks below.
        x, y = a._array, b._array
        if (
            x is not None
            and type(x) is type(y)
            and x.dtype == y.dtype
            and x.shape == y.shape
            and (type(x) is np.ndarray or common_scope((x, y)))
        ):
            return node.apply((a, b))[0]
    else:
        given, constant = (a, b) if isinstance(a, Variable) else (b, a)
        if _is_float(given) and (dtype := _needed_dtype(given, constant)):
            wide = cast(given, dtype)
            return cast(_apply_binary(node, op, *((wide, b) if given is a else (a, wide))), given.dtype)
    a, b = match_operands(op, a, b)
    if a.shape != b.shape and a.shape and b.shape:
        broadcast_shape(op, "the operands", a.shape, b.shape)
    return node.apply((a, b))[0]


def _needed_dtype(x: Variable, constant: Any) -> str | None:
    """A wider dtype to compute in, if `constant` might overflow or vanish in that of `x`."""
    if x.dtype.itemsize not in _NORMAL_RANGE:
        return None
    if type(constant) is np.ndarray and not constant.ndim:
        constant = constant[()]
    if isinstance(constant, _NUMBERS):
        return None if _is_representable(x, float(constant)) else "float64"
    if x.dtype == np.float16 and is_array(constant) and not np.can_cast(constant.dtype, x.dtype):
        return "float32"
    if is_cuda(constant) and not constant.ndim and constant.dtype == np.float64:
        return "float64"  # Reading it would make the host wait.
    return None


def _is_representable(x: Variable, number: float) -> bool:
    least, most = _NORMAL_RANGE.get(x.dtype.itemsize, (0, math.inf))
    return not (0 < abs(number) < least or most < abs(number) < math.inf)


def _is_float(a: Operand) -> TypeGuard[Variable]:
    return isinstance(a, Variable) and a.dtype.kind == "f"


def _constant(op: str, value: Any, like: Variable) -> Variable:
    if not (is_array(value) or isinstance(value, int | float | np.generic)):
        raise bad_type(op, "an operand", "be a Variable, an array or a number", type(value).__name__)
    dtype = np.dtype(getattr(value, "dtype", type(value)))
    if dtype.kind not in ("biuf" if like.dtype.kind == "f" else "biu"):
        raise bad_type(op, "a constant", f"convert to the Variable's dtype, {like.dtype}", dtype)
    if like.dtype.kind != "f" and not np.can_cast(dtype, like.dtype):
        _check_fits(op, value, like.dtype)
    if is_array(value):
        with device_scope(value):
            return Variable(value.astype(like.dtype, copy=False), requires_grad=False)
    number = np.array(value, like.dtype)  # CuPy itself converts no integer past 64 bits.
    if is_cuda(like.array):
        with device_scope(like.array):
            number = like.xp.full((), number[()], like.dtype)
    return Variable(number, requires_grad=False)


def _check_fits(op: str, value: Any, dtype: np.dtype[Any]) -> None:
    """Refuse a constant that would wrap around in the integer `dtype`."""
    if is_array(value) and (not value.size or (is_cuda(value) and not config.check_values)):
        return
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    with device_scope(value):
        for extreme in map(int, (value.min(), value.max()) if is_array(value) else (value,)):
            if not low <= extreme <= high:
                raise bad_value(op, "a constant", f"fit the Variable's dtype, {dtype} (see F.cast)", extreme)
