"""Chainer's home of these two names."""

from minigrad.backprop import grad
from minigrad.function import FunctionNode

__all__ = ["FunctionNode", "grad"]
