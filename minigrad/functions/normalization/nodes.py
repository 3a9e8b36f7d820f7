"""Normalization of an (N, C, S) array, with backwards made of the two primitives."""

from typing import Any

import numpy as np

from minigrad.backends.devices import Array, array_module
from minigrad.backends.dispatch import kernels
from minigrad.configuration import config
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions.normalization.primitives import FAMILY, Combine, Moments, like_inputs
from minigrad.functions.shape import cast
from minigrad.variable import Variable


class Normalize(FunctionNode):
    """Standardize x, then scale and shift it by gamma and beta, which are (1, C) in any dtype.

    Statistics are shared by runs of `width` channels, and by the whole batch if `across_batch`. An
    implementation may have the forward and the unrecorded backward whole, as `normalize` and
    `normalize_backward`.
    """

    def __init__(self, width: int, across_batch: bool, eps: float) -> None:
        self.width, self.across_batch, self.eps = width, across_batch, eps
        self.settings = width, across_batch, eps

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        x, gamma, beta = inputs
        passes = kernels(FAMILY, x)
        self.count = max(x.shape[2] * self.width * (len(x) if self.across_batch else 1), 1)
        if hasattr(passes, "normalize"):
            y, self.centre, self.offset, self.variance = passes.normalize(*inputs, *self.settings)
            return (y,)
        self.centre = self.average(passes.sums(x)).astype(x.dtype)
        self.offset, variance = self.statistics(*passes.moments(x, self.centre, x, self.centre))
        self.variance = np.maximum(variance, 0)
        scale = gamma * (self.variance + self.eps) ** -0.5
        return (passes.combine(self.centre, scale, x, beta - self.offset * scale),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x, gamma), (gy,) = self.get_retained_inputs(), grads
        offset, variance, passes = self.offset, self.variance, kernels(FAMILY, x.array)
        if not config.enable_backprop and hasattr(passes, "normalize_backward"):
            saved = self.centre, offset, variance
            arrays = passes.normalize_backward(x.array, gamma.array, gy.array, saved, *self.settings, indexes)
            return like_inputs(self, indexes, {i: Variable(array) for i, array in arrays.items()})
        if config.enable_backprop:
            # The saved statistics have the right values, but a graph must know that they depend on x.
            offset, variance = self.statistics(*Moments(self.centre, self.centre).apply((x, x)))
        inverse = (variance + self.eps) ** -0.5

        g_beta, products = Moments(None, self.centre).apply((gy, x))
        g_gamma = (products - g_beta * offset) * inverse
        found = {1: g_gamma, 2: g_beta}
        if 0 in indexes:
            gamma = cast(gamma, np.float64)
            slope = self.average(gamma * g_gamma) * -(inverse * inverse)
            shift = -(self.average(gamma * g_beta) * inverse + slope * offset)
            (found[0],) = Combine(self.centre).apply((slope, x, shift, gamma * inverse, gy))
        return like_inputs(self, indexes, found)

    def statistics(self, sums: Any, squares: Any) -> tuple[Any, Any]:
        """How far the mean is from the centre, and the variance. For arrays and Variables alike."""
        offset = self.average(sums)
        return offset, self.average(squares) - offset * offset

    def average(self, sums: Any) -> Any:
        """From a table of sums, the mean over all the values that share statistics."""
        if isinstance(sums, Variable):
            return _Average(self.width, self.across_batch, self.count).apply((sums,))[0]
        return _average(sums, self.width, self.across_batch, self.count)


class FixedNormalize(FunctionNode):
    """`gamma * (x - mean) * inverse + beta`. Inputs: x, gamma, beta, mean, inverse."""

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1, 3, 4))
        x, gamma, beta, mean, inverse = inputs
        self.centre, scale = mean.astype(x.dtype), gamma * inverse
        return (kernels(FAMILY, x).combine(self.centre, scale, x, beta - (mean - self.centre) * scale),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x, gamma, mean, inverse), (gy,) = self.get_retained_inputs(), grads
        gamma = cast(gamma, np.float64)
        scale, found = gamma * inverse, {}
        if 0 in indexes:
            (found[0],) = Combine(None).apply((scale, gy, gy.xp.zeros((1, 1))))
        if indexes != (0,):
            g_beta, products = Moments(None, self.centre).apply((gy, x))
            g_scale = products - g_beta * (mean - self.centre)
            found |= {1: g_scale * inverse, 2: g_beta, 3: -(g_beta * scale), 4: g_scale * gamma}
        return like_inputs(self, indexes, found)


class _Average(FunctionNode):
    def __init__(self, width: int, across_batch: bool, count: int) -> None:
        self.arguments = width, across_batch, count

    def forward(self, inputs: Arrays) -> Arrays:
        return (_average(inputs[0], *self.arguments),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        # The map is a symmetric matrix, and so its own transpose.
        return _Average(*self.arguments).apply(grads)


def _average(sums: Array, width: int, across_batch: bool, count: int) -> Array:
    batch, channels = sums.shape
    grouped = sums.reshape(batch, channels // width, width)
    means = grouped.sum((0, 2) if across_batch else 2, keepdims=True) / count
    return array_module(sums).broadcast_to(means, grouped.shape).reshape(sums.shape)
