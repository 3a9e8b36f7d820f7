"""The sparse map with constant weights. Its backward is itself with the two ends swapped."""

import math
from typing import Any

from minigrad.backends.arrays import kernels as array_kernels
from minigrad.backends.devices import Array, Shape, array_module, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variables
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.patterns import Entries, Winners


class SparseMap(Op):
    """`y[targets] += weights * x[sources]`. `Entries` come with weights, and `Winners` have their own.

    A weight of 0 reads nothing, which avoids 0 * NaN.
    """

    def __init__(self, pattern: Entries | Winners, weights: Array | None = None) -> None:
        self.pattern, self.weights = pattern, weights

    def forward(self, inputs: Arrays) -> Arrays:
        (x,), pattern, shape = inputs, self.pattern, self.pattern.shapes[1]
        xp, channels, dtype = array_module(x), shape[1], sum_dtype(x.dtype)
        if not (x.size and math.prod(shape)):
            return (xp.zeros(shape, x.dtype),)
        rows = array_kernels(x).channels_last(x)
        if isinstance(pattern, Winners):
            out = channels_last_zeros(xp, shape, dtype, 0)
            kernels(x).add_winners(rows.reshape(1, -1, channels), pattern, out.reshape(1, -1, channels))
        else:
            assert self.weights is not None
            out = channels_last_zeros(xp, shape, dtype, pattern.copies * len(pattern.sources))
            weights, flat = self.weights.astype(dtype, "C", copy=False), (pattern.copies, -1, channels)
            kernels(x).add_entries(rows.reshape(flat), pattern, weights, out.reshape(flat))
        return (move_channels_first(out.astype(x.dtype, copy=False)),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return SparseMap(self.pattern.transposed, self.weights).apply(grads)


class ChannelsLast(Op):
    """The same values, transposed in memory once for all the passes that will read them."""

    def forward(self, inputs: Arrays) -> Arrays:
        arrange = array_kernels(inputs[0]).channels_last
        return tuple(move_channels_first(arrange(x)).astype(x.dtype, copy=False) for x in inputs)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads


def channels_last_zeros(xp: Any, shape: Shape, dtype: Any, entries: int) -> Array:
    """Zeros of (N, ..., C) for a `shape` of (N, C, ...), to which that many entries will be added."""
    batch, channels, *size = shape
    # Untouched zeros cost nothing, but each page of them that is added to faults twice.
    if entries >= batch * math.prod(size):
        return xp.full((batch, *size, channels), 0, dtype)
    return xp.zeros((batch, *size, channels), dtype)
