"""Normalization of an (N, C, S) array, with backwards made of the two primitives."""

import numpy as np

from minigrad.backends.devices import Shape
from minigrad.backends.settings import config
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.normalization import kernels
from minigrad.functions.normalization.primitives import Combine, Moments, like_inputs
from minigrad.functions.normalization.statistics import Grouping, backward_tables, offset_and_variance
from minigrad.functions.shape import cast


class Normalize(Op):
    """Standardize x, then scale and shift it by gamma and beta, which are (1, C) in any dtype."""

    def __init__(self, width: int, across_batch: bool, eps: float) -> None:
        self.grouping = Grouping(width, across_batch, eps)

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        x, gamma, beta = inputs
        self.count = self.grouping.size(x.shape)
        y, self.statistics = kernels(x).normalize(x, gamma, beta, self.grouping)
        return (y,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x, gamma), (gy,), centre = self.get_retained_inputs(), grads, self.statistics.centre
        if not config.enable_backprop:
            fused = kernels(x.array).normalize_backward
            arrays = fused(x.array, gamma.array, gy.array, self.statistics, self.grouping, indexes)
            return like_inputs(self, indexes, {i: Variable(array) for i, array in arrays.items()})

        def average(sums: Variable) -> Variable:
            return _Average(self.grouping, x.shape).apply((sums,))[0]

        # The saved statistics have the right values, but a graph must know that they depend on x.
        offset, variance = offset_and_variance(average, *Moments(centre, centre).apply((x, x)))
        gamma, inverse = cast(gamma, np.float64), (variance + self.grouping.eps) ** -0.5
        g_beta, products = Moments(None, centre).apply((gy, x))
        g_gamma, slope, shift = backward_tables(average, gamma, offset, inverse, g_beta, products)
        found = {1: g_gamma, 2: g_beta}
        if 0 in indexes:
            (found[0],) = Combine(centre).apply((slope, x, shift, gamma * inverse, gy))
        return like_inputs(self, indexes, found)


class FixedNormalize(Op):
    """`gamma * (x - mean) * inverse + beta`. Inputs: x, gamma, beta, mean, inverse."""

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1, 3, 4))
        x, gamma, beta, mean, inverse = inputs
        self.centre, scale = mean.astype(x.dtype), gamma * inverse
        return (kernels(x).combine(self.centre, scale, x, beta - (mean - self.centre) * scale),)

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


class _Average(Op):
    def __init__(self, grouping: Grouping, shape: Shape) -> None:
        self.grouping, self.shape = grouping, shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (self.grouping.average(self.shape, inputs[0]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        # The map is a symmetric matrix, and so its own transpose.
        return _Average(self.grouping, self.shape).apply(grads)
