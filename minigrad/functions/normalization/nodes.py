"""Normalization of an (N, C, S) array, with backwards made of the two primitives."""

import numpy as np

from minigrad.backends.devices import Array, Shape
from minigrad.backends.pointwise import summed
from minigrad.backends.settings import config
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.engine.graph import retained_arrays
from minigrad.engine.variable import output_variable
from minigrad.functions.normalization import kernels
from minigrad.functions.normalization.primitives import Combine, Moments, like_inputs
from minigrad.functions.normalization.statistics import Grouping, backward_tables, mean_and_var
from minigrad.functions.shape import cast, reshape
from minigrad.functions.sums import sum_to


class Normalize(Op):
    """Standardize x, which is read as `shape`, then scale and shift it by the C values of gamma and beta.

    It reshapes its own arrays, as on a GPU the nodes that would do so cost more time than its kernels.
    """

    def __init__(self, shape: Shape, width: int, across_batch: bool, eps: float) -> None:
        self.shapes, self.grouping = (shape, (1, shape[1]), (1, shape[1])), Grouping(width, across_batch, eps)
        self.count = self.grouping.size(shape)

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        x, gamma, beta = (array.reshape(shape) for array, shape in zip(inputs, self.shapes))
        y, self.statistics = kernels(x).normalize(x, gamma, beta, self.grouping)
        return (y.reshape(inputs[0].shape),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        if not config.enable_backprop:
            return self._fused_backward(indexes, grads[0].array)
        x, gamma = map(reshape, self.get_retained_inputs(), self.shapes)
        gy, centre = reshape(grads[0], x.shape), self.statistics.centre

        def average(sums: Variable) -> Variable:
            return _Average(self.grouping, x.shape).apply((sums,))[0]

        # The saved statistics have the right values, but a graph must know that they depend on x.
        offset, variance = mean_and_var(average, *Moments(centre, centre).apply((x, x)))
        gamma, inverse = cast(gamma, np.float64), (variance + self.grouping.eps) ** -0.5
        g_beta, products = Moments(None, centre).apply((gy, x))
        g_gamma, slope, shift = backward_tables(average, gamma, offset, inverse, g_beta, products)
        found = {1: g_gamma, 2: g_beta}
        if 0 in indexes:
            (found[0],) = Combine(centre).apply((slope, x, shift, gamma * inverse, gy))
        totals = [(sum_to(found[i], self.shapes[i]), self.inputs[i]) for i in indexes]
        return [reshape(cast(total, node.dtype), node.shape) for total, node in totals]

    def _fused_backward(self, indexes: Indexes, gy: Array) -> Gradients:
        x, gamma = (array.reshape(shape) for array, shape in zip(retained_arrays(self), self.shapes))
        fused, gradients = kernels(x).normalize_backward, []
        found = fused(x, gamma, gy.reshape(x.shape), self.statistics, self.grouping, indexes)
        for i in indexes:
            total = found[i] if found[i].shape == self.shapes[i] else summed(found[i], (0,))
            node = self.inputs[i]
            gradients.append(output_variable(total.astype(node.dtype, copy=False).reshape(node.shape), True))
        return gradients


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
