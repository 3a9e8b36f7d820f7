"""Convolution's three kernels: the forward, the input gradient (its transpose) and the weight gradient."""

from typing import TYPE_CHECKING, Protocol

from minigrad.backends.devices import Array
from minigrad.backends.dispatch import Family
from minigrad.functions._windows import Window
from minigrad.functions.convolution.epilogue import Epilogue


class Kernels(Protocol):
    def convolve(self, window: Window, groups: int, x: Array, W: Array, epilogue: Epilogue) -> Array: ...
    def deconvolve(self, window: Window, groups: int, y: Array, W: Array, epilogue: Epilogue) -> Array: ...
    def weight_gradient(self, window: Window, groups: int, x: Array, y: Array) -> Array: ...


kernels: Family[Kernels] = Family(__name__)

if TYPE_CHECKING:
    from minigrad.functions.convolution import cpu, cuda, jit

    _: tuple[Kernels, ...] = cpu, jit, cuda
