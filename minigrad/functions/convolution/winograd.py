"""3x3 convolution at stride 1 by Winograd's F(4, 3), which takes 36 multiplications a tile in place of 144.

A tile of 4x4 outputs is `A.T @ ((G @ W @ G.T) * (B.T @ x @ B)) @ A`, from 6x6 inputs. Summed over channels,
the elementwise product is 36 matrix products, one for each *plane*.

A tile's outputs share their rounding, and would share a NaN or an infinity. So each function returns None
if its result is not finite, and the caller then uses the direct method.
"""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last, matmul, run_products
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape, widen
from minigrad.backends.layout import move_channels_first
from minigrad.functions._windows import Window
from minigrad.functions.convolution.tiles import SIDE, TILE, from_planes, to_planes

PLANES = SIDE * SIDE
# What a transform costs for one value of a plane, in multiply-adds of a matrix product.
TRANSFORM = 40


def _matrices() -> tuple[Array, Array, Array]:
    """B.T, G and A, which evaluate polynomials at five points and at infinity, and interpolate them."""
    # These points give two thirds of the rounding error of the usual 0, 1, -1, 2 and -2.
    points = [0, 1, -1, 0.5, -2]
    V, G, A = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (SIDE, 3, TILE))
    # Scaling leaves B with numbers that are exact in binary, and G with the awkward ones.
    scales = np.array([math.prod(p - q for q in points if q != p) for p in points] + [1])[:, None]
    return np.round(np.linalg.inv(V).T * scales, 6), G / scales, A


_BT, _G, _A = _matrices()
_GG = np.kron(_G, _G)
_A_WIDE = np.pad(_A, [(0, 0), (0, SIDE - TILE)])


def pays(window: Window, groups: int, batch: int, inputs: int, outputs: int) -> bool:
    """Whether the method applies, and saves more than the transforms of maps and weights cost."""
    if groups != 1 or window.ksize != (3, 3) or {*window.stride, *window.dilate} != {1} or not batch:
        return False
    tiles, pairs = batch * math.prod(_grid(window.small)), inputs * outputs
    cost = PLANES * (tiles * pairs + TRANSFORM * (tiles * (inputs + outputs) + pairs))
    return not TRANSFORM or cost < 9 * batch * math.prod(window.small) * (pairs + TRANSFORM * inputs // 2)


def convolve(window: Window, x: Array, W: Array, b: Array | None) -> Array | None:
    return _correlate(x, _transformed(W, _GG).transpose(0, 2, 1), b, window.small, window.before)


def deconvolve(window: Window, y: Array, W: Array, b: Array | None) -> Array | None:
    """At stride 1, it is a convolution by the flipped kernel."""
    return _correlate(y, _transformed(W, _GG[:, ::-1]), b, window.large, tuple(2 - n for n in window.before))


def weight_gradient(window: Window, x: Array, y: Array) -> Array | None:
    source, gy, grid = channels_last(x), channels_last(y), _grid(window.small)
    inputs, outputs, dtype = x.shape[1], y.shape[1], source.dtype
    BT, A, GG = (matrix.astype(dtype) for matrix in (_BT, _A_WIDE, _GG))
    chunks = _chunks(len(x) * math.prod(grid), inputs + outputs)
    # Each slab of chunks needs a copy of the result, so there are few.
    slabs = blocks.split(len(chunks), 8)
    columns = blocks.split(outputs, 2 if len(slabs) == 1 else 1)
    parts = np.empty((len(slabs), outputs, inputs, 9), dtype)

    def task(item: tuple[int, Span]) -> None:
        slab, some = item
        part = parts[slab, some.slice].reshape(-1, 9)
        for i, chunk in enumerate(chunks[slabs[slab].slice]):
            planes = to_planes(gy, A, grid, (0, 0), chunk)[:, :, some.slice].transpose(0, 2, 1)
            products = (planes @ to_planes(source, BT, grid, window.before, chunk)).reshape(PLANES, -1)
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


def _correlate(x: Array, weights: Array, b: Array | None, size: Shape, before: Shape) -> Array | None:
    """`weights` is (planes, inputs, outputs)."""
    source, grid, (_, inputs, outputs) = channels_last(x), _grid(size), weights.shape
    y = np.empty((len(x), *size, outputs), source.dtype)
    bias = np.zeros(outputs, y.dtype) if b is None else widen(b).copy()
    BT, AT, finite = _BT.astype(y.dtype), _A.T.astype(y.dtype, order="C"), []

    def task(item: tuple[Span, Span]) -> None:
        chunk, some = item
        products = to_planes(source, BT, grid, before, chunk) @ weights[:, :, some.slice]
        finite.append(from_planes(products, AT, bias, grid, chunk.start, some.start, y))

    chunks = _chunks(len(x) * math.prod(grid), inputs + outputs)
    columns = blocks.split(outputs, 2 if len(chunks) == 1 else 1)
    with np.errstate(all="ignore"):
        run_products(task, [(chunk, some) for chunk in chunks for some in columns])
    return move_channels_first(y).astype(x.dtype, copy=False) if all(finite) else None


def _transformed(W: Array, GG: Array) -> Array:
    """(A, B, 3, 3) to (planes, A, B)."""
    taps = widen(W).reshape(-1, 9).T
    with np.errstate(all="ignore"):
        return matmul(GG.astype(taps.dtype), taps).reshape(PLANES, *W.shape[:2])


def _grid(size: Shape) -> Shape:
    return tuple(-(-n // TILE) for n in size)


def _chunks(tiles: int, channels: int) -> list[Span]:
    """Tiles that are transformed and multiplied together: a panel, or as many as fit the scratch memory."""
    most = max(min(blocks.PANEL, 8 * blocks.SCRATCH // (PLANES * channels)), 1)
    return blocks.split(tiles, 1 if tiles <= most // 2 else max(blocks.even(-(-tiles // most)), 2))
