"""Matrix products and changes of layout on the thread pool."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays import cpu
from minigrad.backends.blas import run_products
from minigrad.backends.blocks import Span
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array, widen
from minigrad.backends.layout import is_channels_last, memory_order, move_channels_last
from minigrad.backends.pointwise import rectified, where_positive
from minigrad.backends.threads import run

add_at, at_least, floor_divide, remainder = cpu.add_at, cpu.at_least, cpu.floor_divide, cpu.remainder

_TILE = 256
_WIDE = (np.dtype(np.float32), np.dtype(np.float64))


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
    tiles, swap = (
        batch * -(-rows // _TILE) * -(-columns // _TILE),
        _swap if min(rows, columns) > 16 else _swap_thin,
    )
    run(lambda span: swap(a, out, *span), blocks.stream(tiles, a.size // tiles))
    return out


def channels_last(x: Array) -> Array:
    if not x.flags.c_contiguous:
        return cpu.channels_last(x)
    n, channels, *size = x.shape
    return swap_last_axes(x.reshape(n, channels, math.prod(size))).reshape(n, *size, channels)


def channels_first(x: Array) -> Array:
    if x.dtype not in _WIDE or not is_channels_last(x):
        return cpu.channels_first(x)
    return swap_last_axes(move_channels_last(x).reshape(len(x), -1, x.shape[1])).reshape(x.shape)


def streamed(function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """The commonest functions of arrays that lie alike in memory go to the pool."""
    first, into = arrays[0], _INTO.get(function)
    alike = all((a.shape, a.strides, a.dtype) == (first.shape, first.strides, first.dtype) for a in arrays)
    if (
        into is None
        or not alike
        or first.dtype not in _WIDE
        or not (first.flags.c_contiguous or is_channels_last(first))
    ):
        return function(*arrays)
    out = first if function is operator.iadd else np.empty_like(first)
    flat = [array.ravel("K") for array in (*arrays, out)]
    run(
        lambda span: into(*(array[span.slice] for array in flat)),
        blocks.split(out.size, min(len(blocks.stream(out.size, 1)), 8)),
    )
    return out


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """Sums over the axes that are outermost in memory, as for a bias's gradient, go to the pool."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    columns = math.prod(x.shape[axis] for axis in kept)
    matrix = x.transpose([axis for axis in memory_order(x) if axis in axes] + kept)
    if x.dtype not in _WIDE or not matrix.flags.c_contiguous or not 8 <= columns <= x.size // 64:
        return cpu.total(x, axes)
    matrix = matrix.reshape(-1, columns)
    spans = blocks.split(len(matrix), min(len(blocks.stream(*matrix.shape)), 8))
    parts = np.empty((len(spans), columns))
    run(lambda i: _column_sums(matrix[spans[i].slice], parts[i]), range(len(spans)))
    return parts.sum(axis=0)


@kernel
def _column_sums(matrix: Array, out: Array) -> None:
    # Apart from `out`, whose ends share cache lines with other threads' sums.
    sums = np.zeros(len(out))
    for row in range(len(matrix)):
        for column in range(len(sums)):
            sums[column] += matrix[row, column]
    for column in range(len(sums)):
        out[column] = sums[column]


@kernel
def _rectified(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = 0 if x[i] <= 0 else x[i]


@kernel
def _where_positive(values: Array, signs: Array, out: Array) -> None:
    for i in range(len(values)):
        value = values[i]  # Read before the choice, so that the loop vectorises.
        out[i] = value if signs[i] > 0 else np.float32(0)


# The same functions, with a last argument for the result.
_INTO: dict[Any, Callable[..., Any]] = {
    operator.add: np.add,
    operator.iadd: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    rectified: _rectified,
    where_positive: _where_positive,
}


@kernel
def _swap(a: Array, out: Array, start: int, stop: int) -> None:
    """Transpose tiles by way of a copy. Memory is then read and written in long runs, and the strided reads
    are of the copy, which is in the cache, with rows of an odd number of cache lines so that they all stay.
    """
    _, rows, columns = a.shape
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    tile = np.empty((min(rows, _TILE), min(columns, _TILE) // 32 * 32 + 48), a.dtype)
    for item in range(start, stop):
        b, top, left = item // (down * across), item // across % down * _TILE, item % across * _TILE
        height, width = min(rows - top, _TILE), min(columns - left, _TILE)
        for r in range(np.uint64(height)):
            for c in range(np.uint64(width)):
                tile[r, c] = a[b, np.uint64(top) + r, np.uint64(left) + c]
        for c in range(np.uint64(width)):
            for r in range(np.uint64(height)):
                out[b, np.uint64(left) + c, np.uint64(top) + r] = tile[r, c]


@kernel
def _swap_thin(a: Array, out: Array, start: int, stop: int) -> None:
    """For matrices with a side as short as a kernel's taps, of which a strip fits the cache as it is."""
    _, rows, columns = a.shape
    strips = -(-max(rows, columns) // _TILE)
    for item in range(start, stop):
        b, first = item // strips, item % strips * _TILE
        along = range(np.uint64(first), np.uint64(min(first + _TILE, max(rows, columns))))
        if rows >= columns:
            for c in range(columns):
                for r in along:
                    out[b, c, r] = a[b, r, c]
        else:
            for r in range(rows):
                for c in along:
                    out[b, c, r] = a[b, r, c]
