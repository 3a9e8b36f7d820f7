"""The passes of normalization in Numba, for both orders of an (N, C, S) array in memory.

*Planar* arrays have S innermost and are split by (n, c). *Interleaved* ones have C innermost and are
split into chunks of S. An absent second operand is None, for which Numba compiles its branch away.
"""

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last, swap_last_axes
from minigrad.backends.compiler import exact_kernel, kernel
from minigrad.backends.devices import Array
from minigrad.backends.threads import run
from minigrad.functions.normalization.cpu import decay_toward

__all__ = ["combine", "decay_toward", "moments", "sums"]


def sums(a: Array) -> Array:
    return moments(a, None, None, None)[0]


def moments(a: Array, centre_a: Array | None, b: Array | None, centre_b: Array | None) -> tuple[Array, Array]:
    batch, channels, length = a.shape
    centres = _tables(a, centre_a, centre_b)
    # The second operand is the forward's input, whose order the gradients should keep.
    if _is_interleaved(a if b is None else b):
        u, v = channels_last(a), None if b is None else channels_last(b)
        chunks = _chunks(a)
        parts = np.zeros((2, batch, chunks, channels))
        spans = blocks.stream(batch * chunks, length * channels // chunks)
        run(lambda span: _moments_interleaved(u, v, centres, parts, *span), spans)
        totals = parts.sum(axis=2)
    else:
        u, v = _planar(a), None if b is None else _planar(b)
        totals = np.empty((2, batch, channels))
        run(
            lambda span: _moments_planar(u, v, centres, totals, *span),
            blocks.stream(batch * channels, length),
        )
    return totals[0], totals[1]


def combine(
    centre: Array | None,
    alpha: Array,
    a: Array,
    shift: Array,
    beta: Array | None = None,
    b: Array | None = None,
) -> Array:
    batch, channels, length = a.shape
    tables = _tables(a, centre, alpha, shift, beta)
    if _is_interleaved(a):
        u, v = channels_last(a), None if b is None else channels_last(b)
        out = np.empty(u.shape, u.dtype)
        run(
            lambda span: _combine_interleaved(u, v, tables, out, *span),
            blocks.stream(batch * length, channels),
        )
        return out.transpose(0, 2, 1)
    u, v = _planar(a), None if b is None else _planar(b)
    out = np.empty(u.shape, u.dtype)
    run(lambda span: _combine_planar(u, v, tables, out, *span), blocks.stream(batch * channels, length))
    return out


def _is_interleaved(a: Array) -> bool:
    return not a.flags.c_contiguous and a.transpose(0, 2, 1).flags.c_contiguous


def _planar(a: Array) -> Array:
    return swap_last_axes(a.transpose(0, 2, 1)) if _is_interleaved(a) else np.ascontiguousarray(a)


def _chunks(a: Array) -> int:
    """How many parts each sample is summed in, so that one large image still fills the pool."""
    return max(len(blocks.stream(a.shape[2], a.shape[1])), 1)


def _tables(a: Array, *tables: Array | None) -> Array:
    stacked = np.empty((len(tables), *a.shape[:2]), a.dtype)
    for row, table in zip(stacked, tables):
        row[...] = 0 if table is None else table
    return stacked


@exact_kernel
def _centred(value: float, centre: float) -> float:
    """Compiled apart, so that the caller's reordering of sums cannot undo the subtraction."""
    return value - centre


@kernel
def _moments_planar(a: Array, b: Array | None, centres: Array, totals: Array, start: int, stop: int) -> None:
    _, channels, length = a.shape
    for item in range(start, stop):
        n, c = item // channels, item % channels
        centre_a, centre_b = centres[0, n, c], centres[1, n, c]
        total, products = np.float64(0), np.float64(0)
        for s in range(length):
            u = np.float64(_centred(a[n, c, s], centre_a))
            total += u
            if b is not None:
                products += u * np.float64(_centred(b[n, c, s], centre_b))
        totals[0, n, c], totals[1, n, c] = total, products


@kernel
def _moments_interleaved(
    a: Array, b: Array | None, centres: Array, parts: Array, start: int, stop: int
) -> None:
    (_, length, channels), chunks = a.shape, parts.shape[2]
    for item in range(start, stop):
        n, chunk = item // chunks, item % chunks
        centre_a, centre_b = centres[0, n], centres[1, n]
        total, products = parts[0, n, chunk], parts[1, n, chunk]
        for s in range(length * chunk // chunks, length * (chunk + 1) // chunks):
            for c in range(channels):
                u = np.float64(_centred(a[n, s, c], centre_a[c]))
                total[c] += u
                if b is not None:
                    products[c] += u * np.float64(_centred(b[n, s, c], centre_b[c]))


@exact_kernel
def _combine_planar(a: Array, b: Array | None, tables: Array, out: Array, start: int, stop: int) -> None:
    _, channels, length = a.shape
    for item in range(start, stop):
        n, c = item // channels, item % channels
        centre, alpha, shift, beta = tables[0, n, c], tables[1, n, c], tables[2, n, c], tables[3, n, c]
        for s in range(length):
            value = (a[n, c, s] - centre) * alpha + shift
            if b is not None:
                value += b[n, c, s] * beta
            out[n, c, s] = value


@exact_kernel
def _combine_interleaved(a: Array, b: Array | None, tables: Array, out: Array, start: int, stop: int) -> None:
    _, length, channels = a.shape
    for n in range(start // length, (stop - 1) // length + 1):
        centre, alpha, shift, beta = tables[0, n], tables[1, n], tables[2, n], tables[3, n]
        for s in range(max(start - n * length, 0), min(stop - n * length, length)):
            for c in range(channels):
                value = (a[n, s, c] - centre[c]) * alpha[c] + shift[c]
                if b is not None:
                    value += b[n, s, c] * beta[c]
                out[n, s, c] = value
