"""Matrix products and changes of layout on the thread pool."""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays import cpu
from minigrad.backends.blas import run_products
from minigrad.backends.blocks import Span
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array, widen
from minigrad.backends.threads import run

__all__ = ["channels_last", "matmul", "run_products", "swap_last_axes"]

_TILE = 64


def matmul(a: Array, b: Array) -> Array:
    dtype = a.dtype
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    a, b = widen(a), widen(b)
    out = np.empty(batch + (rows, columns), a.dtype)

    def by_tile(tile: tuple[Span, Span]) -> None:
        r, c = tile[0].slice, tile[1].slice
        np.matmul(a[..., r, :], b[..., c], out=out[..., r, c])

    def by_batch(span: Span) -> None:
        np.matmul(a[span.slice], b[span.slice], out=out[span.slice])

    if batch and batch[0] > 1:
        a, b = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:])
        run_products(
            by_batch, blocks.split(batch[0], blocks.even(min(out.size * depth // blocks.PRODUCT, 32)))
        )
    else:
        run_products(by_tile, blocks.tiles(rows, depth * math.prod(batch), columns))
    return out.astype(dtype, copy=False)


def swap_last_axes(a: Array) -> Array:
    if a.size == 0 or 1 in a.shape[1:] or not a.flags.c_contiguous:
        return cpu.swap_last_axes(a)
    a = widen(a)
    batch, rows, columns = a.shape
    out = np.empty((batch, columns, rows), a.dtype)
    strips = batch * -(-rows // _TILE)
    run(lambda span: _swap(a, out, *span), blocks.stream(strips, a.size // strips))
    return out


def channels_last(x: Array) -> Array:
    if not x.flags.c_contiguous:
        return cpu.channels_last(x)
    n, channels, *size = x.shape
    return swap_last_axes(x.reshape(n, channels, math.prod(size))).reshape(n, *size, channels)


@kernel
def _swap(a: Array, out: Array, start: int, stop: int) -> None:
    """Transpose strips of rows that are few enough for their cache lines to stay loaded."""
    _, rows, columns = a.shape
    strips = (rows + _TILE - 1) // _TILE
    for item in range(start, stop):
        b, first = item // strips, item % strips * _TILE
        source = a[b, first : first + _TILE]
        for column in range(columns):
            target = out[b, column, first : first + _TILE]
            for row in range(target.size):
                target[row] = source[row, column]
