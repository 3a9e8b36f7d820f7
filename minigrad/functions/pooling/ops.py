"""Max pooling, average pooling and unpooling."""

import operator
from typing import Any

from minigrad._errors import integers
from minigrad.backends.devices import Array, Shape, array_module, sum_dtype
from minigrad.backends.dispatch import kernels
from minigrad.backends.pointwise import pointwise
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions._arguments import floats
from minigrad.functions._windows import Window, sliding, spreading
from minigrad.functions.pooling.taps import tap_slices
from minigrad.variable import Tensor, Variable

FAMILY = "minigrad.functions.pooling"


class MaxPooling(FunctionNode):
    """Once the winners are known this is a Gather, so Scatter and Gather give every derivative."""

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, inputs: Arrays) -> Arrays:
        y, self.winners = kernels(FAMILY, inputs[0]).max_pool(inputs[0], self.window)
        return (y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Scatter(self.winners, self.window).apply(grads)


class _Routed(FunctionNode):
    """`winners` has the small map's shape, and holds flat cells of the large map or -1 for none."""

    def __init__(self, winners: Array, window: Window) -> None:
        self.winners, self.window = winners, window


class Scatter(_Routed):
    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).scatter(inputs[0], self.winners, self.window),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Gather(self.winners, self.window).apply(grads)


class Gather(_Routed):
    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).gather(inputs[0], self.winners, self.window),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Scatter(self.winners, self.window).apply(grads)


class WindowSum(FunctionNode):
    """Sums each window, or when `transposed` adds each cell to its window. Then divides by `count`."""

    def __init__(self, window: Window, transposed: bool, count: int = 1) -> None:
        self.window, self.transposed, self.count = window, transposed, count

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        size = self.window.large if self.transposed else self.window.small
        # zeros_like keeps the input's order of axes in memory.
        y = array_module(x).zeros_like(x, sum_dtype(x.dtype), shape=x.shape[:2] + size)
        for small, large in tap_slices(self.window):
            target, source = (large, small) if self.transposed else (small, large)
            pointwise(operator.iadd, y[target], x[source])
        if self.count != 1:
            y = pointwise(lambda y: y / self.count, y)
        return (y.astype(x.dtype, copy=False),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return WindowSum(self.window, not self.transposed, self.count).apply(grads)


def max_pooling_2d(
    x: Tensor, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True
) -> Variable:
    """The maximum of each window. `stride` defaults to `ksize`, and `pad` is as in `convolution_2d`.

    The first of equal values wins, NaN beats any number, and a window wholly in the padding gives -inf.
    """
    x, ksize, stride = _arguments("max_pooling_2d", x, ksize, stride)
    return MaxPooling(sliding("max_pooling_2d", x.shape[2:], ksize, stride, pad, 1, cover_all)).apply((x,))[0]


def average_pooling_2d(x: Tensor, ksize: Any, stride: Any = None, pad: Any = 0) -> Variable:
    """The mean of each window, in which padding counts as zeros."""
    x, ksize, stride = _arguments("average_pooling_2d", x, ksize, stride)
    window = sliding("average_pooling_2d", x.shape[2:], ksize, stride, pad, 1, cover_all=False)
    return WindowSum(window, transposed=False, count=window.taps).apply((x,))[0]


def unpooling_2d(
    x: Tensor, ksize: Any, stride: Any = None, pad: Any = 0, outsize: Any = None, cover_all: bool = True
) -> Variable:
    """Copy each cell over its window, adding where windows overlap.

    `unpooling_2d(x, 2, cover_all=False)` is nearest-neighbour upsampling. `cover_all` makes the default
    size `stride - 1` smaller.
    """
    x, ksize, stride = _arguments("unpooling_2d", x, ksize, stride)
    window = spreading("unpooling_2d", x.shape[2:], ksize, stride, pad, 1, outsize, cover_all)
    return WindowSum(window, transposed=True).apply((x,))[0]


def _arguments(op: str, x: Any, ksize: Any, stride: Any) -> tuple[Variable, Shape, Any]:
    sizes = integers(op, "ksize", ksize, 2, least=1)
    return floats(op, "x", x, ndim=4), sizes, sizes if stride is None else stride
