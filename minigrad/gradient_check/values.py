"""What the checks take from, and give to, the function under test."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad._errors import bad_type
from minigrad.backends.devices import Array, array_module, is_array
from minigrad.variable import Variable, as_variable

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


def copies(result: Any) -> list[Array]:
    outputs = (result,) if isinstance(result, float) else as_tuple(result)
    arrays = [y.array if isinstance(y, Variable) else y for y in outputs]
    return [array_module(y).array(y, np.float64) for y in arrays]


def random_like(rng: np.random.Generator, like: Array) -> Array:
    return array_module(like).asarray(rng.standard_normal(like.shape))
