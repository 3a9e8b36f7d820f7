"""Registers the ops that the engine calls, such as Variable's operators. The engine imports no op."""

from typing import Any

from minigrad.engine import Operand, Variable
from minigrad.engine.variable import ops
from minigrad.functions import arithmetic, averages, elementwise, gradients, indexing, shape, transfer
from minigrad.functions.linear_algebra import matmul
from minigrad.functions.tracing import audit, tape


def _matmul(a: Operand, b: Operand) -> Variable:
    if isinstance(a, Variable) and isinstance(b, Variable):
        return matmul(a, b)
    given: Any = a if isinstance(a, Variable) else b
    constant = b if given is a else a
    if given.dtype == "float16" and getattr(constant, "dtype", None) != "float16":
        wide = shape.cast(given, "float32")  # The constant may not fit float16.
        return shape.cast(_matmul(wide, b) if given is a else _matmul(a, wide), given.dtype)
    return matmul(*arithmetic.match_operands("matmul", a, b))


ops.add, ops.subtract, ops.negative = arithmetic.add, arithmetic.subtract, arithmetic.negative
ops.multiply, ops.divide, ops.power = arithmetic.multiply, arithmetic.divide, arithmetic.power
ops.floor_divide, ops.remainder, ops.matmul = arithmetic.floor_divide, arithmetic.remainder, _matmul
ops.absolute, ops.mean, ops.get_item = elementwise.absolute, averages.mean, indexing.get_item
ops.reshape, ops.transpose = shape.reshape, shape.transpose
ops.accumulate, ops.copy = gradients.accumulate, gradients.copy
ops.trace, ops.guarded_backward = tape.trace, audit.guarded_backward
ops.cast, ops.move, ops.move_in_place = shape.cast, transfer.move, transfer.move_in_place
