"""How every Numba kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba

Kernel = Callable[..., Any]


def kernel(function: Kernel) -> Kernel:
    """Compile with reordered sums and fused multiply-adds. Never full fastmath: NaN and inf mean things."""
    return _compile(function, {"reassoc", "contract"})


def exact_kernel(function: Kernel) -> Kernel:
    """Compile so that each operation rounds as it does in NumPy."""
    return _compile(function, False)


def _compile(function: Kernel, fastmath: set[str] | bool) -> Kernel:
    # NumPy's error model drops the test for division by zero, which would stop loops vectorising.
    options = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)
