"""Functions of one element at a time."""

from typing import Any, cast

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import Array, array_module
from minigrad.backends.pointwise import pointwise, signs_of
from minigrad.backends.settings import is_recorded
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.engine.graph import retained_arrays
from minigrad.engine.variable import output_variable
from minigrad.functions._arguments import floats
from minigrad.functions.masking import apply_mask, zero_outside
from minigrad.functions.no_nan import divide_no_nan


class Unary(Op):
    """An op of one input. It retains the array that its derivative needs: the input or the output."""

    keeps_output = False
    # `gradient` uses nothing but operators, so with no graph to record it can run on plain arrays.
    only_operators = False

    def value(self, xp: Any, x: Array) -> Array:
        raise NotImplementedError

    def gradient(self, kept: Variable, gy: Variable) -> Variable:
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (self.retain_outputs if self.keeps_output else self.retain_inputs)((0,))
        return (pointwise(lambda x: self.value(array_module(x), x), inputs[0]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        if self.only_operators and not is_recorded():
            (array,), formula = retained_arrays(self), cast(Any, self.gradient)
            return (output_variable(pointwise(formula, array, grads[0]._array), True),)
        (kept,) = self.get_retained_outputs() if self.keeps_output else self.get_retained_inputs()
        return (self.gradient(kept, grads[0]),)


class Exp(Unary):
    keeps_output = only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.exp(x)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return gy * y


class Log(Unary):
    only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.log(x)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return divide_no_nan(gy, x)


class Log1p(Unary):
    only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.log1p(x)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return divide_no_nan(gy, x + 1)


class Sqrt(Unary):
    keeps_output = only_operators = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.sqrt(x)

    def gradient(self, y: Variable, gy: Variable) -> Variable:
        return divide_no_nan(gy, y * 2)


class Absolute(Unary):
    def value(self, xp: Any, x: Array) -> Array:
        return xp.abs(x)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,) = retained_arrays(self)
        gy, slopes = apply_mask(x != 0, grads[0]), signs_of(x)
        if is_recorded():
            return (gy * slopes,)
        slopes *= gy._array
        return (output_variable(slopes, True),)


class Clip(Unary):
    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def value(self, xp: Any, x: Array) -> Array:
        # CuPy 13 widens the result to fit a large bound.
        return xp.clip(x, self.low, self.high).astype(x.dtype, copy=False)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return zero_outside((x.array >= self.low) & (x.array <= self.high), gy)


def exp(x: Tensor) -> Variable:
    """e to the power of `x`."""
    return Exp().apply((floats("exp", "x", x),))[0]


def log(x: Tensor) -> Variable:
    """The natural logarithm."""
    return Log().apply((floats("log", "x", x),))[0]


def log1p(x: Tensor) -> Variable:
    """`log(1 + x)`, accurate for tiny `x`."""
    return Log1p().apply((floats("log1p", "x", x),))[0]


def square(x: Tensor) -> Variable:
    """`x ** 2`."""
    return floats("square", "x", x) ** 2


def sqrt(x: Tensor) -> Variable:
    """The square root. Its derivative at 0 is infinite: for a length, use `norm`."""
    return Sqrt().apply((floats("sqrt", "x", x),))[0]


def absolute(x: Tensor) -> Variable:
    """`|x|`, with derivative 0 at 0."""
    return Absolute().apply((floats("absolute", "x", x),))[0]


def clip(x: Tensor, x_min: float | None, x_max: float | None) -> Variable:
    """`x` limited to the bounds, of which one may be None. The gradient passes at the bounds themselves."""
    try:
        low, high = float("-inf" if x_min is None else x_min), float("inf" if x_max is None else x_max)
    except (TypeError, ValueError):
        raise bad_type("clip", "x_min and x_max", "be numbers or None", f"{x_min!r} and {x_max!r}") from None
    if not low <= high:
        raise bad_value("clip", "x_min", f"be at most x_max ({x_max})", x_min)
    return Clip(low, high).apply((floats("clip", "x", x),))[0]
