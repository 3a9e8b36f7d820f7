"""The base class of initializers."""

import math
from typing import Any

from minigrad._errors import bad_value
from minigrad.backends.devices import Array, Shape

__all__ = ["Initializer", "get_fans"]


class Initializer:
    """Fills an array in place when called. `dtype`, if given, replaces `config.dtype` for new arrays."""

    def __init__(self, dtype: Any = None) -> None:
        self.dtype = dtype

    def __call__(self, array: Array) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


def get_fans(shape: Shape) -> tuple[int, int]:
    """`(fan_in, fan_out)` of a weight of shape (out, in, *kernel): `in` and `out` times the kernel's size."""
    if len(shape) < 2:
        raise bad_value("get_fans", "shape", "have at least 2 axes", shape)
    area = math.prod(shape[2:])
    return shape[1] * area, shape[0] * area
