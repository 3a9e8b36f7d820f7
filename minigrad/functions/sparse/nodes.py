"""The faces of `sum(y[targets] * weights * x[sources])`. The backward of each is made of the others."""

import math

from minigrad.backends.arrays import kernels as array_kernels
from minigrad.backends.devices import Array, array_module, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.patterns import Entries, Winners


class SparseMap(Op):
    """`Entries` come with weights: constant ones here, or else as a second input.

    A weight of 0 reads nothing, which keeps NaN in its place.
    """

    def __init__(self, pattern: Entries | Winners, weights: Array | None = None) -> None:
        self.pattern, self.weights = pattern, weights

    def forward(self, inputs: Arrays) -> Arrays:
        x, pattern, (batch, channels, *size) = inputs[0], self.pattern, self.pattern.shapes[1]
        if len(inputs) > 1:
            self.retain_inputs((0, 1))
        xp, shape, dtype = array_module(x), (batch, *size, channels), sum_dtype(x.dtype)
        if not (x.size and math.prod(shape)):
            return (xp.zeros(pattern.shapes[1], x.dtype),)
        rows = array_kernels(x).channels_last(x)
        if isinstance(pattern, Winners):
            out = xp.zeros(shape, dtype)
            kernels(x).add_winners(rows.reshape(1, -1, channels), pattern, out.reshape(1, -1, channels))
        else:
            # Untouched zeros cost nothing, but each page of them that is added to faults twice.
            dense = pattern.copies * len(pattern.sources) >= math.prod(shape[:-1])
            out, flat = (
                xp.full(shape, 0, dtype) if dense else xp.zeros(shape, dtype),
                (pattern.copies, -1, channels),
            )
            weights = (inputs[1] if self.weights is None else self.weights).astype(dtype, "C", copy=False)
            kernels(x).add_entries(rows.reshape(flat), pattern, weights, out.reshape(flat))
        return (move_channels_first(out.astype(x.dtype, copy=False)),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        pattern, kept = self.pattern, self.get_retained_inputs()
        (gy,) = ChannelsLast().apply(grads) if len(indexes) > 1 and kept[1].size else grads
        return [
            Products(pattern).apply((kept[0], gy))[0]
            if i and isinstance(pattern, Entries)
            else SparseMap(pattern.transposed, self.weights).apply((gy, *kept[1:]))[0]
            for i in indexes
        ]


class Products(Op):
    """The gradient in the weights: for each entry, its cell of `x` times its cell of `y`, summed."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        x, y = inputs
        out = array_module(x).zeros(len(self.entries.sources), sum_dtype(x.dtype))
        if x.size and y.size:
            x, y = (array_kernels(a).channels_last(a).reshape(-1, a.shape[1]) for a in inputs)
            kernels(x).products(x, y, self.entries, out)
        return (out,)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        kept, patterns = self.get_retained_inputs(), (self.entries.transposed, self.entries)
        return [SparseMap(patterns[i]).apply((kept[1 - i], grads[0]))[0] for i in indexes]


class ChannelsLast(Op):
    """The same values, transposed in memory once for all the faces that will read them."""

    def forward(self, inputs: Arrays) -> Arrays:
        arrange = array_kernels(inputs[0]).channels_last
        return tuple(move_channels_first(arrange(x)).astype(x.dtype, copy=False) for x in inputs)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return grads


def sparse_map(x: Variable, entries: Entries, weights: Variable) -> Variable:
    """For weights that may need a gradient, in the dtype that `x` is summed in. Only then is `x` kept."""
    if not weights.requires_grad:
        return SparseMap(entries, weights.array).apply((x,))[0]
    (x,) = ChannelsLast().apply((x,)) if weights.size else (x,)
    return SparseMap(entries).apply((x, weights))[0]
