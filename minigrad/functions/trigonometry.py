"""Angles, in radians."""

from typing import Any

from minigrad.backends.devices import Array, array_module, sum_dtype
from minigrad.backends.pointwise import pointwise
from minigrad.engine import Arrays, Tensor, Variable
from minigrad.functions._arguments import float_pair, floats, on_device
from minigrad.functions.arithmetic import Binary
from minigrad.functions.elementwise import Unary
from minigrad.functions.shape import cast


class Sin(Unary):
    def value(self, xp: Any, x: Array) -> Array:
        return xp.sin(x)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return gy * cos(x)


class Cos(Unary):
    def value(self, xp: Any, x: Array) -> Array:
        return xp.cos(x)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return -gy * sin(x)


class Arctan2(Binary):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (pointwise(array_module(inputs[0]).arctan2, *inputs),)

    def partial(self, index: int, gy: Variable) -> Variable:
        y, x = self.get_retained_inputs()
        xp = gy.xp
        # Any constant gives the same function, and this one keeps the squares in range.
        unit = xp.maximum(xp.abs(x.array), xp.abs(y.array))
        unit = xp.where((unit > 0) & xp.isfinite(unit), unit, 1)
        y, x = y / unit, x / unit
        return gy * ((-y if index else x) / (x * x + y * y) / unit)


def sin(x: Tensor) -> Variable:
    """The sine of `x` radians."""
    return Sin().apply((floats("sin", "x", x),))[0]


def cos(x: Tensor) -> Variable:
    """The cosine of `x` radians."""
    return Cos().apply((floats("cos", "x", x),))[0]


@on_device("x1", "x2")
def arctan2(x1: Tensor, x2: Tensor) -> Variable:
    """The angle in [-pi, pi] of the point whose y is `x1` and whose x is `x2`, with broadcasting."""
    x1, x2 = float_pair("arctan2", x1, x2)
    wide = sum_dtype(x1.dtype)  # For the squares in the backward.
    return cast(Arctan2().apply((cast(x1, wide), cast(x2, wide)))[0], x1.dtype)
