"""From coordinates on a map to entries of the sparse map. Cell k is at coordinate k."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape, array_module, is_cuda
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.masking import zero_outside
from minigrad.functions.shape import cast
from minigrad.functions.sparse.forms import SlicedEntries
from minigrad.functions.sparse.patterns import Entries

# A cell that is off the map. Its sum with those of the other axes is still negative.
OFF_MAP = -(2**60)
# The most that a corner of a sample takes in bytes, from its coordinate to that coordinate's gradient.
CORNER_BYTES = 128


class Neighbour(NamedTuple):
    """On one axis, a cell for each sample, times the axis's stride, and its weight in the sample."""

    cells: Array
    weights: Variable


class PiecewiseLinear(Op):
    """A function with a given value and slope at its input. It scales, clamps and floors at once."""

    def __init__(self, value: Array, slope: Array | float) -> None:
        self.value, self.slope = value, slope

    def forward(self, inputs: Arrays) -> Arrays:
        return (vars(self).pop("value"),)  # The backward does not need the value.

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        gy, dtype = grads[0], self.inputs[0].dtype
        if isinstance(self.slope, float):
            return (cast(gy if self.slope == 1 else gy * self.slope, dtype),)
        return (cast(zero_outside(self.slope != 0, gy) * self.slope, dtype),)


def linear(
    source: Variable, coords: Array, slope: Array | float, size: int, stride: int, dtype: Any
) -> list[Neighbour]:
    """The two cells around each of `coords`, which are a function of `source` with that slope.

    The map fades to 0 over one cell, and NaN is off it. On a cell, the slope is that toward the next.
    """
    xp, coords = source.xp, _near_map(coords, size)
    below = xp.floor(coords)
    (fraction,) = PiecewiseLinear((coords - below).astype(dtype), slope).apply((source,))
    cells = below.astype(np.int64)
    # A coordinate that is clamped to a cell must not read the next one's NaN, even in a derivative.
    above = cells + 1 if isinstance(slope, float) else xp.where(slope != 0, cells + 1, -1)
    return [
        Neighbour(_on_map(cells, size, stride), 1 - fraction),
        Neighbour(_on_map(above, size, stride), fraction),
    ]


def nearest(source: Variable, coords: Array, size: int, stride: int, dtype: Any) -> list[Neighbour]:
    """The cell nearest to each of `coords`, with arguments as in `linear`. A half goes to the even one."""
    xp = source.xp
    (ones,) = PiecewiseLinear(xp.ones(coords.shape, dtype), xp.zeros(())).apply((source,))
    return [Neighbour(_on_map(xp.rint(_near_map(coords, size)).astype(np.int64), size, stride), ones)]


def corners(axes: Sequence[list[Neighbour]], origins: Array, factors: Any = None) -> tuple[Array, Variable]:
    """The source and the weight of each corner of each sample, flat, with the corners innermost.

    `origins` is the first cell of each sample's plane, and `factors` scale the samples. All broadcast.
    """
    found = [
        Neighbour(origins + n.cells, n.weights if factors is None else n.weights * factors) for n in axes[0]
    ]
    for axis in axes[1:]:
        found = [Neighbour(a.cells + b.cells, a.weights * b.weights) for a in found for b in axis]
    return _interleaved([n.cells for n in found]), _Interleave().apply([n.weights for n in found])[0]


def _interleaved(arrays: Sequence[Array]) -> Array:
    return array_module(arrays[0]).concatenate([a[..., None] for a in arrays], -1).reshape(-1)


class _Interleave(Op):
    """`flatten(stack(xs, -1))` as one node, which saves a small call a tenth of its time."""

    def forward(self, inputs: Arrays) -> Arrays:
        return (_interleaved(inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return _Deinterleave((*self.inputs[0].shape, len(self.inputs))).apply(grads)


class _Deinterleave(Op):
    """The transpose of `_Interleave`. `shape` is that of the stack."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        stacked = inputs[0].reshape(self.shape)
        return tuple(stacked[..., i] for i in range(self.shape[-1]))

    def backward(self, indexes: Indexes, grads: Sequence[Variable | None]) -> Gradients:
        like = next(g for g in grads if g is not None)
        return _Interleave().apply([like.xp.zeros_like(like.array) if g is None else g for g in grads])


def sliced(sources: Array, targets: Array | None, cells: Span, outputs: Span, channels: int) -> SlicedEntries:
    """Entries between some `cells` of a map and some `outputs`, each counted from the first of those."""
    if targets is None:  # Each output has the same number of entries.
        targets = array_module(sources).arange(len(sources)) // max(len(sources) // max(outputs.size, 1), 1)
    shapes = (cells.size, channels), (outputs.size, channels)
    return SlicedEntries(Entries(shapes, sources, targets), cells.slice, outputs.slice)


def mark_nan(y: Variable, is_nan: Array) -> Variable:
    """Put NaN into a new `y` where a coordinate was NaN. That read nothing, so no gradient gets NaN."""
    if is_cuda(is_nan) or is_nan.any():  # On a GPU, the pass costs less than a wait for `any`.
        y.array += y.xp.where(is_nan, np.nan, 0.0).astype(y.dtype)
    return y


def _near_map(coords: Array, size: int) -> Array:
    xp = array_module(coords)
    return xp.where(coords > -2, xp.minimum(coords, float(size)), -2.0)


def _on_map(cells: Array, size: int, stride: int) -> Array:
    return array_module(cells).where((cells >= 0) & (cells < size), cells * stride, OFF_MAP)
