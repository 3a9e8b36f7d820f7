"""3x3 convolution at stride 1 by Winograd's F(4, 3) or F(5, 3).

A tile of 4x4 outputs is `A.T @ ((G @ W @ G.T) * (B.T @ x @ B)) @ A`, from 6x6 inputs, which takes 36
multiplications in place of 144. One of 5x5 takes 49 in place of 225. Summed over channels, the elementwise
product is that many matrix products, one for each *plane*.

A tile's outputs share their rounding, and would share a NaN or an infinity. So each function returns None
if its result is not finite, and the caller then uses the direct method.
"""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last, matmul
from minigrad.backends.blas import run_products
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape, widen
from minigrad.backends.layout import move_channels_first
from minigrad.functions._windows import Window
from minigrad.functions.convolution.tiles import from_planes, to_planes

# What a transform costs for one value of a plane, in multiply-adds of a matrix product.
TRANSFORM = 40


class Method:
    """F(tile, 3), which evaluates polynomials at `points` and at infinity, and interpolates their product."""

    def __init__(self, points: list[float]) -> None:
        side = len(points) + 1
        self.tile, self.planes = side - 2, side * side
        G, self.A = (
            np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (3, self.tile)
        )
        # Lagrange's numerators are exact in binary, and go to B. His awkward denominators go to G.
        roots = [[q for q in points if q != p] for p in [*points, math.inf]]
        self.BT = np.array([np.pad(np.poly(row)[::-1], (0, len(points) - len(row))) for row in roots])
        G[:-1] /= np.array([math.prod(p - q for q in row) for p, row in zip(points, roots)])[:, None]
        self.GG = np.kron(G, G)

    def grid(self, size: Shape) -> Shape:
        return tuple(-(-n // self.tile) for n in size)

    def cost(self, batch: int, size: Shape, inputs: int, outputs: int) -> int:
        tiles, pairs = batch * math.prod(self.grid(size)), inputs * outputs
        return self.planes * (tiles * pairs + TRANSFORM * (tiles * (inputs + outputs) + pairs))

    def chunks(self, tiles: int, channels: int) -> list[Span]:
        """Tiles that are transformed and multiplied together: a panel, or what fits the scratch memory."""
        most = max(min(blocks.PANEL, 8 * blocks.SCRATCH // (self.planes * channels)), 1)
        return blocks.split(tiles, 1 if tiles <= most // 2 else max(blocks.even(-(-tiles // most)), 2))


# Of all small binary fractions, these points amplify rounding errors least.
METHODS = Method([0, 0.625, -0.625, 1.5, -1.5]), Method([0, 0.375, -0.75, 1, -1.5, 2.5])


def choose(window: Window, groups: int, batch: int, inputs: int, outputs: int) -> Method | None:
    """The cheaper method, if it applies and saves more than the transforms of maps and weights cost."""
    if groups != 1 or window.ksize != (3, 3) or {*window.stride, *window.dilate} != {1} or not batch:
        return None
    work = batch, window.small, inputs, outputs
    # The larger tile has over twice the rounding error, so it has to be clearly cheaper.
    small, large = METHODS
    best = large if large.cost(*work) < 0.85 * small.cost(*work) else small
    direct = 9 * batch * math.prod(window.small) * (inputs * outputs + TRANSFORM * inputs // 2)
    return best if not TRANSFORM or best.cost(*work) < direct else None


def convolve(method: Method, window: Window, x: Array, W: Array, b: Array | None) -> Array | None:
    weights = _transformed(W, method.GG).transpose(0, 2, 1)
    return _correlate(method, x, weights, b, window.small, window.before)


def deconvolve(method: Method, window: Window, y: Array, W: Array, b: Array | None) -> Array | None:
    """At stride 1, it is a convolution by the flipped kernel."""
    weights = _transformed(W, method.GG[:, ::-1])
    return _correlate(method, y, weights, b, window.large, tuple(2 - n for n in window.before))


def weight_gradient(method: Method, window: Window, x: Array, y: Array) -> Array | None:
    source, gy, grid = channels_last(x), channels_last(y), method.grid(window.small)
    inputs, outputs, dtype = x.shape[1], y.shape[1], source.dtype
    BT, A, GG = (
        matrix.astype(dtype) for matrix in (method.BT, np.pad(method.A, [(0, 0), (0, 2)]), method.GG)
    )
    chunks = method.chunks(len(x) * math.prod(grid), inputs + outputs)
    # Each slab of chunks needs a copy of the result, so there are few.
    slabs = blocks.split(len(chunks), 8)
    columns = blocks.split(outputs, 2 if len(slabs) == 1 else 1)
    parts = np.empty((len(slabs), outputs, inputs, 9), dtype)

    def task(item: tuple[int, Span]) -> None:
        slab, some = item
        part = parts[slab, some.slice].reshape(-1, 9)
        for i, chunk in enumerate(chunks[slabs[slab].slice]):
            planes = to_planes(gy, A, grid, (0, 0), chunk)[:, :, some.slice].transpose(0, 2, 1)
            products = (planes @ to_planes(source, BT, grid, window.before, chunk)).reshape(len(GG), -1)
            if i == 0:
                np.matmul(products.T, GG, out=part)
            else:
                part += products.T @ GG

    with np.errstate(all="ignore"):
        run_products(task, [(slab, some) for slab in range(len(slabs)) for some in columns])
        total = parts[0] if len(slabs) == 1 else parts.sum(axis=0)
    return (
        total.reshape(outputs, inputs, 3, 3).astype(x.dtype, copy=False) if np.isfinite(total).all() else None
    )


def _correlate(
    method: Method, x: Array, weights: Array, b: Array | None, size: Shape, before: Shape
) -> Array | None:
    """`weights` is (planes, inputs, outputs)."""
    source, grid, (_, inputs, outputs) = channels_last(x), method.grid(size), weights.shape
    y = np.empty((len(x), *size, outputs), source.dtype)
    bias = np.zeros(outputs, y.dtype) if b is None else widen(b).copy()
    BT, AT, finite = method.BT.astype(y.dtype), method.A.T.astype(y.dtype, order="C"), []

    def task(item: tuple[Span, Span]) -> None:
        chunk, some = item
        products = to_planes(source, BT, grid, before, chunk) @ weights[:, :, some.slice]
        finite.append(from_planes(products, AT, bias, grid, chunk.start, some.start, y))

    chunks = method.chunks(len(x) * math.prod(grid), inputs + outputs)
    columns = blocks.split(outputs, 2 if len(chunks) == 1 else 1)
    with np.errstate(all="ignore"):
        run_products(task, [(chunk, some) for chunk in chunks for some in columns])
    return move_channels_first(y).astype(x.dtype, copy=False) if all(finite) else None


def _transformed(W: Array, GG: Array) -> Array:
    """(A, B, 3, 3) to (planes, A, B)."""
    taps = widen(W).reshape(-1, 9).T
    with np.errstate(all="ignore"):
        return matmul(GG.astype(taps.dtype), taps).reshape(len(GG), *W.shape[:2])
