"""Conversions of the inputs and outputs of the function under test."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad._errors import bad_type
from minigrad.backends.devices import Array, is_array
from minigrad.backends.placement import CPU, device_of
from minigrad.engine import Variable, as_array, as_variable

Function = Callable[..., Any]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, Variable | np.generic) or is_array(value) else tuple(value)


def input_arrays(op: str, name: str, values: Any) -> tuple[Array, ...]:
    for value in as_tuple(values):
        if not (isinstance(value, Variable | np.generic) or is_array(value)):
            raise bad_type(op, name, "hold arrays", type(value).__name__)
    return tuple(as_variable(value).array for value in as_tuple(values))


def output_variables(result: Any) -> list[Variable]:
    for y in as_tuple(result):
        if not isinstance(y, Variable):
            raise bad_type("gradient_check", "func", "return Variables", type(y).__name__)
    return list(as_tuple(result))


def on_host(result: Any) -> list[Array]:
    """Copies of the outputs in float64 on the host, where all the arithmetic of a check is done."""
    outputs = (result,) if isinstance(result, float) else as_tuple(result)
    return [np.array(CPU.send(as_array(y)), np.float64) for y in outputs]


def like(values: Array, array: Array, dtype: Any = None) -> Array:
    """Host values on the device of `array`, and in its dtype unless another is given."""
    return device_of(array).send(np.asarray(values, dtype or array.dtype))
