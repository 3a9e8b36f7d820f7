"""The map is linear, so its backward is its transpose."""

from minigrad.backends.arrays import kernels as array_kernels
from minigrad.backends.devices import Array, array_module, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variables
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.patterns import Entries, Winners


class SparseMap(Op):
    """`Entries` come with their weights. A weight of 0 reads nothing, which keeps NaN in its place."""

    def __init__(self, pattern: Entries | Winners, weights: Array | None = None) -> None:
        self.pattern, self.weights = pattern, weights

    def forward(self, inputs: Arrays) -> Arrays:
        (x,), pattern, (batch, channels, *size) = inputs, self.pattern, self.pattern.shapes[1]
        out = array_module(x).zeros((batch, *size, channels), sum_dtype(x.dtype))
        if x.size and out.size:
            rows = array_kernels(x).channels_last(x)
            if isinstance(pattern, Winners):
                kernels(x).add_winners(rows.reshape(1, -1, channels), pattern, out.reshape(1, -1, channels))
            elif self.weights is not None:
                flat, weights = (pattern.copies, -1, channels), self.weights.astype(out.dtype, copy=False)
                kernels(x).add_entries(rows.reshape(flat), pattern, weights, out.reshape(flat))
        return (move_channels_first(out.astype(x.dtype, copy=False)),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return SparseMap(self.pattern.transposed, self.weights).apply(grads)
