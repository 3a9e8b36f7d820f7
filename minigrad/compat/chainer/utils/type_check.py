"""Checks for `check_type_forward`. They work on plain values: there is no expression language."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.engine.type_check import InTypes, InvalidType

__all__ = ["InvalidType", "eval", "expect", "expect_broadcast_shapes", "make_variable", "prod"]


def expect(*bool_exprs: object) -> None:
    """Raise `InvalidType` at the first condition that is false."""
    for i, condition in enumerate(bool_exprs, 1):
        if not condition:
            raise InvalidType("True", "False", f"condition {i} of {len(bool_exprs)} in expect() is false")


def expect_broadcast_shapes(*shape_types: Sequence[int]) -> None:
    """Raise `InvalidType` unless these shapes broadcast together."""
    try:
        np.broadcast_shapes(*shape_types)
    except ValueError:
        raise InvalidType("shapes that broadcast", str(shape_types)) from None


def prod(xs: Iterable[int]) -> int:
    """The product, as of a shape."""
    return math.prod(xs)


def eval(exp: Any) -> Any:
    """`exp`, which is a plain value already."""
    return exp


def make_variable(value: Any, name: str) -> Any:
    """`value`, which needs no wrapping."""
    return value


def _argname(in_types: InTypes, names: Sequence[str]) -> None:
    # Private in Chainer too, but ops that were derived from its own start with it.
    if len(in_types) != len(names):
        raise InvalidType(f"{len(names)} input(s) ({', '.join(names)})", str(len(in_types)))
