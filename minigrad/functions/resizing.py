"""Changing the height and width of feature maps."""

from typing import Any

import numpy as np

from minigrad._errors import bad_value, grid_size, integer, one_of
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.layout import inverse_permutation, memory_order
from minigrad.backends.placement import device_of
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions._arguments import floats, variable
from minigrad.functions.indexing import along
from minigrad.functions.shape import cast, reshape, transpose


class Resample(Op):
    """Along one axis, adds `weights[k] * x[sources[k]]` to `y[targets[k]]`. The tables are on the host."""

    def __init__(self, axis: int, size: int, targets: Array, sources: Array, weights: Array) -> None:
        self.axis, self.size = axis, size
        by_target = np.argsort(targets, kind="stable")
        self.targets, self.sources, self.weights = targets[by_target], sources[by_target], weights[by_target]

    def forward(self, inputs: Arrays) -> Arrays:
        order, send = memory_order(inputs[0]), device_of(inputs[0]).send
        x, axis = inputs[0].transpose(order), order.index(self.axis)
        # Round r reads the r-th term of every target, so no scatter is needed. One that has run out
        # shares its last term among the rounds left: a weight of 0 would turn an infinity into NaN.
        counts = np.bincount(self.targets, minlength=self.size)
        ends, rounds = np.cumsum(counts), np.arange(counts.max())[:, None]
        terms = np.minimum(ends - counts + rounds, ends - 1)
        weights = (self.weights[terms] / np.where(rounds < counts - 1, 1, len(rounds) - counts + 1)).astype(
            x.dtype
        )
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
        y: Any = None
        for sources, factors in zip(send(self.sources[terms]), send(weights)):
            term = x.take(sources, axis)
            term *= factors
            if y is not None:
                term += y
            y = term
        if not counts.all():
            y[along(axis, send(np.flatnonzero(counts == 0)))] = 0
        return (y.transpose(inverse_permutation(order)),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        size = self.inputs[0].shape[self.axis]
        return Resample(self.axis, size, self.sources, self.targets, self.weights).apply(grads)


def resize_images(
    x: Tensor, output_shape: Any, *, mode: str = "bilinear", align_corners: bool = True
) -> Variable:
    """Resample `x`, (N, C, H, W), to the (height, width) of `output_shape`.

    On an axis that goes from n cells to m, output i is read at:

    | `mode` | `align_corners` | Place |
    |---|---|---|
    | "bilinear" | True | `i * (n - 1) / (m - 1)` |
    | "bilinear" | False | `(i + 0.5) * n / m - 0.5`, held within the map |
    | "nearest" | either | `floor(i * (n / m))` |
    """
    op = "resize_images"
    x, size = floats(op, "x", x, ndim=4), grid_size(op, "output_shape", output_shape, 2, side=2**24)
    if 0 in x.shape[2:]:
        raise bad_value(op, "x", "have no empty spatial axis", f"shape {x.shape}")
    one_of(op, "mode", mode, ("bilinear", "nearest"))
    y = cast(x, sum_dtype(x.dtype))
    # Picking along the width is the slower pass, so it gets the fewer rows.
    for axis in (3, 2) if size[0] > x.shape[2] else (2, 3):
        old, new = x.shape[axis], size[axis - 2]
        places = _places(old, new, mode, align_corners)
        below = places.astype(np.int64)
        share = places - below
        outputs, inputs, weights = (
            np.tile(np.arange(new), 2),
            np.r_[below, below + 1],
            np.r_[1 - share, share],
        )
        used = weights > 0
        (y,) = Resample(axis, new, outputs[used], inputs[used], weights[used]).apply((y,))
    return cast(y, x.dtype)


def _places(old: int, new: int, mode: str, align_corners: bool) -> Array:
    if mode == "nearest":
        return np.floor(np.arange(new) * (old / new))
    if align_corners:
        return np.linspace(0, old - 1, new)
    return np.clip((np.arange(new) + 0.5) * (old / new) - 0.5, 0, old - 1)


def depth2space(X: Tensor, r: int) -> Variable:
    """(N, r * r * C, H, W) to (N, C, H * r, W * r).

    Channel `(i * r + j) * C + c` goes to cell (i, j) of each block of channel c.
    """
    X, r = variable("depth2space", "X", X, ndim=4), integer("depth2space", "r", r, least=1)
    batch, depth, height, width = X.shape
    if depth % r**2:
        raise bad_value("depth2space", "X", f"have a multiple of {r**2} channels", f"shape {X.shape}")
    blocks = transpose(reshape(X, (batch, r, r, depth // r**2, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(blocks, (batch, depth // r**2, height * r, width * r))


def space2depth(X: Tensor, r: int) -> Variable:
    """The inverse of `depth2space`: (N, C, H * r, W * r) to (N, r * r * C, H, W)."""
    X, r = variable("space2depth", "X", X, ndim=4), integer("space2depth", "r", r, least=1)
    batch, depth, height, width = X.shape
    if height % r or width % r:
        raise bad_value("space2depth", "X", f"have a height and width that {r} divides", f"shape {X.shape}")
    blocks = transpose(reshape(X, (batch, depth, height // r, r, width // r, r)), (0, 3, 5, 1, 2, 4))
    return reshape(blocks, (batch, depth * r**2, height // r, width // r))
