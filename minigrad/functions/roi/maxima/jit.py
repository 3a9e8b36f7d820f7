"""The maxima of bins in Numba. Samples round as NumPy's do, so the same ones win."""

import functools
import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last
from minigrad.backends.compiler import exact_kernel
from minigrad.backends.devices import Array
from minigrad.backends.layout import move_channels_first
from minigrad.backends.threads import run
from minigrad.engine import Arrays
from minigrad.functions.roi.geometry import Regions
from minigrad.functions.roi.maxima.cpu import candidates_of, empty_results


def bin_maxima(x: Array, regions: Regions, empty: float) -> tuple[Array, Array, Array | None]:
    source, tasks, pending = channels_last(x), [], 0
    y, cells, fractions = empty_results(source, regions, empty)
    for rows, down, across in candidates_of(regions, source.dtype):
        arguments = source, rows, regions.images, (*down[:2], *across[:2]), y, cells
        bilinear = None if fractions is None else (down.fractions, across.fractions, fractions)
        spans = blocks.stream(len(rows), 4 * math.prod(y.shape[1:]))
        tasks += [functools.partial(_maxima, *arguments, bilinear, *span) for span in spans]
        if (pending := pending + down.cells.size + across.cells.size) > 2 * blocks.SCRATCH:
            run(lambda task: task(), tasks)  # This frees the candidates that the tasks hold.
            tasks, pending = [], 0
    run(lambda task: task(), tasks)
    return move_channels_first(y).astype(x.dtype, copy=False), cells, fractions


@exact_kernel
def _maxima(
    x: Array,
    rows: Array,
    images: Array,
    candidates: Arrays,
    y: Array,
    cells: Array,
    bilinear: Arrays | None,
    start: int,
    stop: int,
) -> None:
    counts_y, tops, counts_x, lefts = candidates
    _, _, width, channels = x.shape
    samples = np.empty(channels, x.dtype)
    for box in range(start, stop):
        row, image = rows[box], x[images[rows[box]]]
        for i in range(y.shape[1]):
            for j in range(y.shape[2]):
                best, winner = y[row, i, j], cells[row, i, j]
                for p in range(counts_y[box, i]):
                    for q in range(counts_x[box, j]):
                        top, left = tops[box, i, p], lefts[box, j, q]
                        cell, first = np.int32(top * width + left), p == 0 and q == 0
                        values = image[top, left]
                        if bilinear is not None:
                            fy, fx = bilinear[0][box, i, p], bilinear[1][box, j, q]
                            values = _interpolate(image, top, left, fy, fx, samples)
                            _keep(bilinear[2][0, row, i, j], fy, values, best, first)
                            _keep(bilinear[2][1, row, i, j], fx, values, best, first)
                        _take_better(best, winner, values, cell, first)


@exact_kernel
def _take_better(best: Array, winner: Array, values: Array, cell: int, first: bool) -> None:
    for c in range(len(best)):
        # `max` changes nothing that is kept. Without it the compiler emits a masked store, which is slow.
        value, so_far, best_cell = values[c], best[c], max(winner[c], np.int32(0))
        better = first | _beats(value, so_far)
        winner[c] = cell if better else best_cell
        best[c] = value if better else so_far


@exact_kernel
def _beats(value: float, best: float) -> bool:
    # No branches, so that the loops over channels vectorise.
    return (value > best) | ((value != value) & (best == best))


@exact_kernel
def _keep(kept: Array, new: float, values: Array, best: Array, first: bool) -> None:
    for c in range(len(kept)):
        old = abs(kept[c])  # `abs` avoids a masked store, as `max` does above.
        kept[c] = new if first | _beats(values[c], best[c]) else old


@exact_kernel
def _interpolate(image: Array, top: int, left: int, fy: float, fx: float, out: Array) -> Array:
    bottom, right, one = top + (fy > 0), left + (fx > 0), np.float32(1)
    a, b, c, d = image[top, left], image[top, right], image[bottom, left], image[bottom, right]
    for k in range(len(out)):
        upper = a[k] if a[k] == b[k] else a[k] * (one - fx) + b[k] * fx
        lower = c[k] if c[k] == d[k] else c[k] * (one - fx) + d[k] * fx
        out[k] = upper if upper == lower else upper * (one - fy) + lower * fy
    return out
