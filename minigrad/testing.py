"""Helpers for tests."""

from typing import Any

import numpy as np

from minigrad.variable import Variable

__all__ = ["assert_allclose"]


def assert_allclose(x: Any, y: Any, atol: float = 1e-5, rtol: float = 1e-4, verbose: bool = True) -> None:
    """Assert `|x - y| <= atol + rtol * |y|` for arrays or Variables. NaN equals NaN."""
    x, y = (value.array if isinstance(value, Variable) else value for value in (x, y))
    np.testing.assert_allclose(x, y, atol=atol, rtol=rtol, verbose=verbose)
