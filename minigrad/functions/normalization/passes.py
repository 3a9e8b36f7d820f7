"""The two passes of normalization in Numba, for both orders of an (N, C, S) array in memory.

Their work is cut into *items*, the same number for each sample. In NCHW order, with S innermost, an item is
a channel. In NHWC order, with C innermost, it is a chunk of S.
"""

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_first, channels_last
from minigrad.backends.compiler import exact_kernel, kernel
from minigrad.backends.devices import Array
from minigrad.backends.layout import is_channels_last


class Passes:
    """The passes over arrays like this one, and the tables that they read and write."""

    def __init__(self, like: Array) -> None:
        self.batch, channels, self.length = like.shape
        self.sample_size = channels * self.length
        self.nhwc = is_channels_last(like)
        # Several chunks a sample, so that one large image still fills the pool.
        chunks = max(len(blocks.stream(self.length, channels)), 1) if self.nhwc else 1
        self.items_each: int = chunks if self.nhwc else channels
        self.centres = np.zeros((2, self.batch, channels), like.dtype)  # of a and of b
        self.parts = np.empty((2, self.batch, chunks, channels))  # the sums of u and of u * v
        self.tables = np.zeros((4, self.batch, channels), like.dtype)  # centre, alpha, shift and beta

    def arranged(self, a: Array) -> Array:
        return channels_last(a) if self.nhwc else channels_first(a)

    def restored(self, out: Array) -> Array:
        return out.transpose(0, 2, 1) if self.nhwc else out

    def spans(self) -> list[blocks.Span]:
        return blocks.stream(self.batch * self.items_each, self.sample_size // max(self.items_each, 1))

    def moments(self, a: Array, b: Array, start: int, stop: int) -> None:
        moments = _moments_nhwc if self.nhwc else _moments_nchw
        moments(a, b, self.centres, self.parts, start, stop)

    def combine(self, a: Array, b: Array | None, out: Array, start: int, stop: int) -> None:
        """Write some items of `out`. If `b` is None, Numba compiles its branch away."""
        if self.nhwc:
            _combine_nhwc(a, b, self.tables, out, self.items_each, start, stop)
        else:
            _combine_nchw(a, b, self.tables, out, start, stop)


@exact_kernel
def _centred(value: float, centre: float) -> float:
    """`value - centre`, compiled separately so that the caller's reordering of sums cannot undo it."""
    return np.float64(value) - np.float64(centre)


@kernel
def _moments_nchw(a: Array, b: Array, centres: Array, parts: Array, start: int, stop: int) -> None:
    _, channels, length = a.shape
    for item in range(start, stop):
        n, c = item // channels, item % channels
        centre_a, centre_b = centres[0, n, c], centres[1, n, c]
        total = products = 0.0
        for s in range(length):
            u = _centred(a[n, c, s], centre_a)
            total += u
            products += u * _centred(b[n, c, s], centre_b)
        parts[0, n, 0, c], parts[1, n, 0, c] = total, products


@kernel
def _moments_nhwc(a: Array, b: Array, centres: Array, parts: Array, start: int, stop: int) -> None:
    (_, length, channels), chunks = a.shape, parts.shape[2]
    for item in range(start, stop):
        n, chunk = item // chunks, item % chunks
        centre_a, centre_b = centres[0, n].astype(np.float64), centres[1, n].astype(np.float64)
        total, products = np.zeros(channels), np.zeros(channels)
        first, end = length * chunk // chunks, length * (chunk + 1) // chunks
        # Four positions at a time, as the sums' own loads and stores would otherwise be most of the work.
        # They are far apart: within one page, the prefetcher follows only one.
        quarter = (end - first) // 4
        for s in range(first, first + quarter):
            for c in range(channels):
                some = some_products = 0.0
                for k in range(4):
                    u = _centred(a[n, np.uint64(s + k * quarter), c], centre_a[c])
                    some += u
                    some_products += u * _centred(b[n, np.uint64(s + k * quarter), c], centre_b[c])
                total[c] += some
                products[c] += some_products
        for s in range(end - (end - first) % 4, end):
            for c in range(channels):
                u = _centred(a[n, s, c], centre_a[c])
                total[c] += u
                products[c] += u * _centred(b[n, s, c], centre_b[c])
        for c in range(channels):
            parts[0, n, chunk, c], parts[1, n, chunk, c] = total[c], products[c]


@exact_kernel
def _combine_nchw(a: Array, b: Array | None, tables: Array, out: Array, start: int, stop: int) -> None:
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
def _combine_nhwc(
    a: Array, b: Array | None, tables: Array, out: Array, chunks: int, start: int, stop: int
) -> None:
    _, length, channels = a.shape
    for item in range(start, stop):
        n, chunk = item // chunks, item % chunks
        centre, alpha, shift, beta = tables[0, n], tables[1, n], tables[2, n], tables[3, n]
        for s in range(length * chunk // chunks, length * (chunk + 1) // chunks):
            for c in range(channels):
                value = (a[n, s, c] - centre[c]) * alpha[c] + shift[c]
                if b is not None:
                    value += b[n, s, c] * beta[c]
                out[n, s, c] = value
