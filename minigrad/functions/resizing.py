"""Changing the height and width of feature maps."""

from typing import Any

import numpy as np

from minigrad._errors import bad_value, integer, integers, one_of
from minigrad.functions._arguments import floats, on_device, variable
from minigrad.functions.indexing import along
from minigrad.functions.pooling.ops import unpooling_2d
from minigrad.functions.roi.align import roi_average_align_2d
from minigrad.functions.shape import reshape, transpose
from minigrad.variable import Tensor, Variable


@on_device("x")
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
    x, size = floats(op, "x", x, ndim=4), integers(op, "output_shape", output_shape, 2, least=1)
    if 0 in x.shape[2:]:
        raise bad_value(op, "x", "have no empty spatial axis", f"shape {x.shape}")
    if one_of(op, "mode", mode, ("bilinear", "nearest")) == "nearest":
        return _nearest(x, size)
    # This is RoIAlign of one box an image, with one sample in the middle of each bin.
    old, new = np.array(x.shape[2:], float), np.array(size, float)
    step = (old - 1) / np.maximum(new - 1, 1) if align_corners else old / new
    start = 0.5 - step / 2 if align_corners else np.zeros(2)
    boxes = x.device.send(np.tile([*start, *(start + step * new)], (len(x), 1)))
    return roi_average_align_2d(x, boxes, x.xp.arange(len(x)), size, 1.0, 1, aligned=True)


def _nearest(x: Variable, size: tuple[int, ...]) -> Variable:
    sources = [(np.arange(m) * (n / m)).astype(int) for n, m in zip(x.shape[2:], size)]
    factors = [m // n for n, m in zip(x.shape[2:], size)]
    if all(np.array_equal(s, np.arange(n).repeat(f)) for s, n, f in zip(sources, x.shape[2:], factors)):
        return unpooling_2d(x, factors, cover_all=False)  # Its backward is much faster than a gather's.
    return x[along(2, sources[0])][along(3, sources[1])]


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
