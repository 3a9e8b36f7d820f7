"""From places on a map to entries of the sparse map. Cell k is at coordinate k."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.devices import Array, Shape, array_module, is_cuda
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.indexing import zero_outside
from minigrad.functions.joining import stack
from minigrad.functions.shape import cast, flatten
from minigrad.functions.sparse.nodes import sparse_map
from minigrad.functions.sparse.patterns import Entries

# A cell that is off the map. Its sum with those of the other axes is still negative.
NOWHERE = -(2**60)


class Neighbour(NamedTuple):
    """On one axis, a cell for each sample, times the axis's stride, and its share in the sample."""

    cells: Array
    shares: Variable


class PiecewiseLinear(Op):
    """A function whose value and slope at its input are known. Scaling, clamping and flooring are one."""

    def __init__(self, value: Array, slope: Array | float) -> None:
        self.value, self.slope = value, slope

    def forward(self, inputs: Arrays) -> Arrays:
        return (vars(self).pop("value"),)  # The node outlives its need for the value.

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        gy, dtype = grads[0], self.inputs[0].dtype
        if isinstance(self.slope, float):
            return (cast(gy if self.slope == 1 else gy * self.slope, dtype),)
        return (cast(zero_outside(self.slope != 0, gy) * self.slope, dtype),)


def linear(
    source: Variable, places: Array, slope: Array | float, size: int, stride: int, dtype: Any
) -> list[Neighbour]:
    """The two cells around each of `places`, which are a function of `source` with that slope.

    The map fades to 0 over one cell, and NaN is off it. On a cell, the slope is that toward the next.
    """
    xp, places = source.xp, _near_map(places, size)
    below = xp.floor(places)
    (fraction,) = PiecewiseLinear((places - below).astype(dtype), slope).apply((source,))
    cells = below.astype(np.int64)
    # A place that is held on a cell must not meet the next one's NaN, even in a derivative.
    above = cells + 1 if isinstance(slope, float) else xp.where(slope != 0, cells + 1, -1)
    return [
        Neighbour(_on_map(cells, size, stride), 1 - fraction),
        Neighbour(_on_map(above, size, stride), fraction),
    ]


def nearest(source: Variable, places: Array, size: int, stride: int, dtype: Any) -> list[Neighbour]:
    """As `linear`, with one cell. A half goes to the even one."""
    xp = source.xp
    (ones,) = PiecewiseLinear(xp.ones(places.shape, dtype), xp.zeros(())).apply((source,))
    return [Neighbour(_on_map(xp.rint(_near_map(places, size)).astype(np.int64), size, stride), ones)]


def corners(axes: Sequence[list[Neighbour]], origins: Array, factors: Any = None) -> tuple[Array, Variable]:
    """The source and the weight of each corner of each sample, flat, with the corners innermost.

    `origins` is the first cell of each sample's plane, and `factors` scale the samples. All broadcast.
    """
    found = [
        Neighbour(origins + n.cells, n.shares if factors is None else n.shares * factors) for n in axes[0]
    ]
    for axis in axes[1:]:
        found = [Neighbour(a.cells + b.cells, a.shares * b.shares) for a in found for b in axis]
    sources = array_module(origins).concatenate([n.cells[..., None] for n in found], -1)
    return sources.reshape(-1), flatten(stack([n.shares for n in found], -1))


def evenly(entries: int, targets: int, like: Array) -> Array:
    """The target of each entry, where all have as many."""
    return array_module(like).arange(entries) // max(entries // max(targets, 1), 1)


def read(x: Variable, shape: Shape, sources: Array, targets: Array, weights: Variable) -> Variable:
    return sparse_map(x, Entries((x.shape, shape), sources, targets), weights)


def spoil(y: Variable, lost: Array) -> Variable:
    """Put NaN into a new `y` where a place was NaN. It has read nothing, so no gradient is spoilt."""
    if is_cuda(lost) or lost.any():  # On a GPU, the pass costs less than the wait for an answer.
        y.array += y.xp.where(lost, np.nan, 0.0).astype(y.dtype)
    return y


def _near_map(places: Array, size: int) -> Array:
    xp = array_module(places)
    return xp.where(places > -2, xp.minimum(places, float(size)), -2.0)


def _on_map(cells: Array, size: int, stride: int) -> Array:
    return array_module(cells).where((cells >= 0) & (cells < size), cells * stride, NOWHERE)
