"""Sparse maps in NumPy, in blocks. A neighbour with no share is left out, to keep NaN in its place."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.cpu import channels_last
from minigrad.backends.devices import Array, sum_dtype, widen
from minigrad.backends.layout import move_channels_first
from minigrad.functions.sparse.patterns import Members, Picks


def gather(x: Array, picks: Picks) -> Array:
    source, y = channels_last(x).reshape(-1), np.zeros(picks.cells.shape, sum_dtype(x.dtype))
    for rows, used, places, weights in _terms(picks):
        y[rows][used] += source[places] * weights
    return move_channels_first(y).astype(x.dtype, copy=False)


def scatter(y: Array, picks: Picks) -> Array:
    batch, channels, *size = picks.shape
    source, x = channels_last(y), np.zeros((batch, *size, channels), sum_dtype(y.dtype))
    for rows, used, places, weights in _terms(picks):
        np.add.at(x.reshape(-1), places, source[rows][used] * weights)
    return move_channels_first(x).astype(y.dtype, copy=False)


def _terms(picks: Picks) -> Iterator[tuple[slice, Array, Array, Array | int]]:
    """For some rows and one neighbour: which values it has a share in, its flat places, and the shares."""
    _, channels, *size = picks.shape
    for span in blocks.split(len(picks.cells), picks.cells.size // blocks.SCRATCH):
        cells = picks.cells[span.slice]
        images = picks.images[span.slice].reshape(-1, *[1] * (cells.ndim - 1))
        found, places = cells >= 0, (images * math.prod(size) + cells) * channels + np.arange(channels)
        if picks.fractions is None:
            yield span.slice, found, places[found], 1
            continue
        fy, fx = picks.fractions[:, span.slice]
        for down, across in np.ndindex(2, 2):
            weights = (fy if down else 1 - fy) * (fx if across else 1 - fx)
            used = found & (weights != 0)
            yield span.slice, used, places[used] + (down * size[1] + across) * channels, weights[used]


def sum_members(x: Array, members: Members) -> Array:
    source = widen(x)
    out = np.zeros((members.shape[0], x.shape[1]), source.dtype)
    for _, some, starts in _runs(members, x.shape[1]):
        terms = source[members.sources[some]] * members.weights[some, None].astype(out.dtype)
        out[members.targets[some][starts]] = np.add.reduceat(terms, starts)
    return out.astype(x.dtype, copy=False)


def best_members(x: Array, members: Members) -> Array:
    """For each run and column, the source with the largest value: the first of equals, or the first NaN."""
    winners = np.empty((len(members.starts) - 1, x.shape[1]), np.int32)
    for runs, some, starts in _runs(members, x.shape[1]):
        values = x[members.sources[some]]
        with np.errstate(invalid="ignore"):
            best = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)), axis=0)
        ranks = np.where((values == best) | np.isnan(values), np.arange(len(values))[:, None], len(values))
        winners[runs] = members.sources[some][np.minimum.reduceat(ranks, starts)]
    return winners


def _runs(members: Members, channels: int) -> Iterator[tuple[slice, slice, Array]]:
    """Blocks of whole runs: the runs, their members, and their starts among those."""
    starts = members.starts
    cuts = np.searchsorted(starts, np.arange(0, starts[-1], max(blocks.SCRATCH // max(channels, 1), 1)))
    for first, end in itertools.pairwise(np.unique([*cuts, len(starts) - 1])):
        yield slice(first, end), slice(starts[first], starts[end]), starts[first:end] - starts[first]
