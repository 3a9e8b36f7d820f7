"""Sparse maps in Numba. A neighbour with no share is left out, to keep NaN in its place."""

import math
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last
from minigrad.backends.compiler import Kernel, kernel
from minigrad.backends.devices import Array, sum_dtype, widen
from minigrad.backends.layout import move_channels_first
from minigrad.backends.threads import run
from minigrad.functions.sparse.patterns import Members, Picks

# Channels that fill a cache line, which two threads should not share.
_LINE = 16


def gather(x: Array, picks: Picks) -> Array:
    y = np.zeros(picks.cells.shape, sum_dtype(x.dtype))
    _route(_gather, channels_last(x), y, picks)
    return move_channels_first(y).astype(x.dtype, copy=False)


def scatter(y: Array, picks: Picks) -> Array:
    batch, channels, *size = picks.shape
    x = np.zeros((batch, *size, channels), sum_dtype(y.dtype))
    _route(_scatter, x, channels_last(y), picks)
    return move_channels_first(x).astype(y.dtype, copy=False)


def _route(move: Kernel, x: Array, y: Array, picks: Picks) -> None:
    if not (x.size and y.size):
        return
    channels, flat = y.shape[-1], (len(y), -1, y.shape[-1])
    fractions = None if picks.fractions is None else picks.fractions.reshape(2, *flat)
    arrays = (
        x.reshape(len(x), -1, channels),
        y.reshape(flat),
        picks.images,
        picks.cells.reshape(flat),
        fractions,
    )
    # A task owns some channels and takes the rows in order, so no two threads write one cell.
    lines = -(-channels // _LINE)
    spans = blocks.split(lines, min(len(blocks.stream(lines, math.prod(y.shape[:-1]) * _LINE)), 4))
    run(lambda s: move(*arrays, picks.shape[-1], s.start * _LINE, min(s.stop * _LINE, channels)), spans)


@kernel
def _gather(
    x: Array,
    y: Array,
    images: Array,
    cells: Array,
    fractions: Array | None,
    width: int,
    start: int,
    stop: int,
) -> None:
    for row, i in np.ndindex(y.shape[:2]):
        image, values, winners = x[images[row]], y[row, i], cells[row, i]
        for c in range(np.uint64(start), np.uint64(stop)):
            if winners[c] < 0:
                continue
            if fractions is None:
                values[c] = image[np.uint64(winners[c]), c]
            else:
                for step, weight in _neighbours(fractions[0, row, i, c], fractions[1, row, i, c], width):
                    if weight != 0:
                        values[c] += weight * image[winners[c] + step, c]


@kernel
def _scatter(
    x: Array,
    y: Array,
    images: Array,
    cells: Array,
    fractions: Array | None,
    width: int,
    start: int,
    stop: int,
) -> None:
    for row, i in np.ndindex(y.shape[:2]):
        image, values, winners = x[images[row]], y[row, i], cells[row, i]
        for c in range(np.uint64(start), np.uint64(stop)):
            if winners[c] < 0:
                continue
            if fractions is None:
                image[np.uint64(winners[c]), c] += values[c]
            else:
                for step, weight in _neighbours(fractions[0, row, i, c], fractions[1, row, i, c], width):
                    if weight != 0:
                        image[winners[c] + step, c] += weight * values[c]


@kernel
def _neighbours(fy: float, fx: float, width: int) -> Any:
    gy, gx = np.float32(1) - fy, np.float32(1) - fx
    return (0, gy * gx), (1, gy * fx), (width, fy * gx), (width + 1, fy * fx)


def sum_members(x: Array, members: Members) -> Array:
    source = np.ascontiguousarray(widen(x))
    out = np.zeros((members.shape[0], x.shape[1]), source.dtype)
    arguments = (
        source,
        members.starts,
        members.targets,
        members.sources,
        members.weights.astype(out.dtype),
        out,
    )
    run(lambda span: _sum(*arguments, *span), _spans(members, x))
    return out.astype(x.dtype, copy=False)


def best_members(x: Array, members: Members) -> Array:
    source, winners = (
        np.ascontiguousarray(widen(x)),
        np.empty((len(members.starts) - 1, x.shape[1]), np.int32),
    )
    run(lambda span: _best(source, members.starts, members.sources, winners, *span), _spans(members, x))
    return winners


def _spans(members: Members, x: Array) -> list[blocks.Span]:
    runs = len(members.starts) - 1
    return blocks.stream(runs, len(members.sources) * x.shape[1] // max(runs, 1))


@kernel
def _sum(
    x: Array, starts: Array, targets: Array, sources: Array, weights: Array, out: Array, start: int, stop: int
) -> None:
    for i in range(starts[start], starts[stop]):
        target, source, weight = out[targets[i]], x[sources[i]], weights[i]
        for c in range(len(target)):
            target[c] += weight * source[c]


@kernel
def _best(x: Array, starts: Array, sources: Array, winners: Array, start: int, stop: int) -> None:
    best = np.empty(x.shape[1], x.dtype)
    for k in range(start, stop):
        winner = winners[k]
        for i in range(starts[k], starts[k + 1]):
            values, source, first = x[sources[i]], np.int32(sources[i]), i == starts[k]
            for c in range(len(best)):
                better = first | (values[c] > best[c]) | ((values[c] != values[c]) & (best[c] == best[c]))
                winner[c] = source if better else winner[c]
                best[c] = values[c] if better else best[c]
