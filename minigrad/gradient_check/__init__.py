"""Compare derivatives with central differences.

The checks follow random directions, which come from a generator of their own with a fixed seed: a check
gives the same result every time, and does not change `numpy.random`. A failure is an AssertionError.
"""

from minigrad.gradient_check.any_order import check_gradients
from minigrad.gradient_check.differences import NondifferentiableError, numerical_grad
from minigrad.gradient_check.one_order import check_backward, check_double_backward

__all__ = [
    "NondifferentiableError",
    "check_backward",
    "check_double_backward",
    "check_gradients",
    "numerical_grad",
]
