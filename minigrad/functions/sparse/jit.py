"""The sparse map in Numba. A task owns a part of the result, and adds to it in the entries' order."""

import itertools
import math
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array
from minigrad.backends.threads import run
from minigrad.functions.sparse.patterns import Entries, Winners

# Channels that fill a cache line, which two threads should not share.
_LINE = 16
# The most tasks that each read all of a table, to find their own part of it.
_READERS = 4


def add_entries(x: Array, entries: Entries, weights: Array, out: Array) -> None:
    sources, targets = entries.sources, entries.targets
    wanted = len(blocks.stream(len(x) * len(targets), x.shape[2] + 8))
    copies, end = blocks.split(len(x), wanted), int(targets.max(initial=0)) + 1
    low, parts = int(targets.min(initial=end, where=targets >= 0)), wanted // len(copies)

    def task(part: tuple[blocks.Span, blocks.Span]) -> None:
        some, band = part[0].slice, (low + part[1].start, low + part[1].stop)
        own = slice(*np.searchsorted(targets, band)) if entries.in_order else slice(None)
        _add_entries(x[some], sources[own], targets[own], weights[own], out[some], *band)

    bands = blocks.split(end - low, parts if entries.in_order else min(parts, _READERS))
    run(task, list(itertools.product(copies, bands)))


@kernel
def _add_entries(
    x: Array, sources: Array, targets: Array, weights: Array, out: Array, low: int, end: int
) -> None:
    for b in range(len(x)):
        for e in range(len(targets)):
            if low <= targets[e] < end and sources[e] >= 0 and weights[e] != 0:
                source, target, weight = np.uint64(sources[e]), np.uint64(targets[e]), weights[e]
                if x.shape[2] == 1:  # Spares the tests that lead into a vector loop.
                    out[b, target, 0] += weight * x[b, source, 0]
                    continue
                for c in range(x.shape[2]):
                    out[b, target, c] += weight * x[b, source, c]


def add_winners(x: Array, winners: Winners, out: Array) -> None:
    (_, channels, *size), flat = winners.map_shape, (len(winners.cells), -1, out.shape[2])
    x = np.require(x, requirements="W")  # One kernel serves both ways, so Numba must think it can write.
    small, large = (x, out) if winners.scatters else (out, x)
    fractions = None if winners.fractions is None else winners.fractions.reshape(2, *flat)
    tables = winners.images, winners.cells.reshape(flat), fractions, math.prod(size), winners.map_shape[-1]
    arguments = large[0], small.reshape(flat), winners.scatters, *tables
    wanted = len(blocks.stream(small.size, 1))
    images = blocks.split(int(winners.images.max()) + 1, wanted)
    lines = blocks.split(-(-channels // _LINE), min(wanted, _READERS) // max(len(images), 1))
    parts = [(*i, line.start * _LINE, min(line.stop * _LINE, channels)) for i in images for line in lines]
    run(lambda part: _add_winners(*arguments, part), parts)


@kernel
def _add_winners(
    large: Array,
    small: Array,
    scatters: bool,
    images: Array,
    cells: Array,
    fractions: Array | None,
    plane: int,
    width: int,
    part: tuple[int, int, int, int],
) -> None:
    def add(image: Array, cell: int, values: Array, c: int, share: Any) -> None:
        if share != 0 and scatters:
            image[np.uint64(cell), c] += share * values[c]
        elif share != 0:
            values[c] += share * image[np.uint64(cell), c]

    for row in range(len(images)):
        for i in range(small.shape[1] if part[0] <= images[row] < part[1] else 0):
            image, values, own = large[images[row] * plane :], small[row, i], cells[row, i]
            for c in range(np.uint64(part[2]), np.uint64(part[3])):
                if own[c] < 0:
                    continue
                if fractions is None:
                    add(image, own[c], values, c, np.float32(1))
                else:
                    fy, fx = fractions[0, row, i, c], fractions[1, row, i, c]
                    gy, gx = np.float32(1) - fy, np.float32(1) - fx
                    for step, share in (0, gy * gx), (1, gy * fx), (width, fy * gx), (width + 1, fy * fx):
                        add(image, own[c] + step, values, c, share)
