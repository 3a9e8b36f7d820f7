"""A channels-last map with a border of zeros, so that the tile needs no test at an edge."""

import math
from collections.abc import Sequence

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape
from minigrad.backends.vector import packing
from minigrad.backends.vector.program import LINE, Program
from minigrad.functions.convolution.operands import SOURCE
from minigrad.functions.convolution.stencils import Stencil


def border(stencils: Sequence[Stencil]) -> tuple[Shape, Shape]:
    """The cells before the map, and the padded size, that hold all that these stencils read."""
    before, end = np.zeros(len(stencils[0].size), np.int64), np.array(stencils[0].size)
    for stencil in stencils:
        if len(stencil.offsets):
            last = (np.array(stencil.grid) - 1) * stencil.step + stencil.offsets.max(axis=0)
            before, end = np.maximum(before, -stencil.offsets.min(axis=0)), np.maximum(end, last + 1)
    return tuple(before.tolist()), tuple((before + end).tolist())


def offsets(shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
    """The offset of every cell of an array, in C order."""
    found = np.array([start])
    for count, step in zip(shape, steps, strict=True):
        found = (found[:, None] + np.arange(count) * step).ravel()
    return found


def steps_of(size: Shape, cell: int) -> list[int]:
    """The strides of an NHWC map in bytes: of the batch, and then of each spatial axis."""
    return [cell * math.prod(size[axis:]) for axis in range(len(size) + 1)]


class Padded:
    """The padded source, with cells of `cell` bytes. Each task pads the band that it reads, in its cache."""

    def __init__(self, program: Program, batch: int, stencils: Sequence[Stencil], cell: int) -> None:
        self.program, self.batch, self.cell = program, batch, cell
        size, (before, padded) = stencils[0].size, border(stencils)
        self.steps, self.is_needed = steps_of(padded, cell), padded != size
        self.origin = int(np.dot(before, self.steps[1:]))
        self._line = size[-1] * cell
        self._lines = offsets((batch, *size[:-1]), self.steps[:-1], self.origin)
        self._whole: int | None = None if self.is_needed else SOURCE

    def positions(self, stencil: Stencil) -> Array:
        steps = [self.steps[0], *np.multiply(stencil.step, self.steps[1:])]
        return offsets((self.batch, *stencil.grid), steps, self.origin)

    def taps(self, stencil: Stencil) -> Array:
        return stencil.offsets @ np.array(self.steps[1:])

    def band(self, reads: Sequence[tuple[Array, Array, Span]]) -> tuple[int, int]:
        """The range of bytes that covers these reads. Each is (positions, taps, a span of the positions)."""
        reads = [(at, taps, span) for at, taps, span in reads if span.size and len(taps)]
        reach = [(at[span.start] + taps.min(), at[span.stop - 1] + taps.max()) for at, taps, span in reads]
        return (int(min(reach)[0]), int(max(end for _, end in reach)) + self.cell) if reach else (0, 0)

    def prepare(self, bands: Sequence[tuple[int, int]], readers: int) -> None:
        """Reserve memory, before any task. If bands have many `readers` or overlap much, all share a copy."""
        total, sizes = self.batch * self.steps[0], [high - low for low, high in bands]
        if self.is_needed and readers * sum(sizes) > 3 * total:
            self._whole = self.program.scratch(total, shared=True)
            for span in blocks.in_steps(total, LINE, total // 4 // blocks.LIGHT):
                self.program.task()
                self._copy(span.start, span.stop, self._whole + span.start)
            self.program.barrier()
        elif self.is_needed:
            self._band = self.program.scratch(max(sizes))

    def address(self, low: int, high: int) -> int:
        """Where the padded map starts, for a task that reads only this band."""
        if self._whole is not None:
            return self._whole
        self._copy(low, high, self._band)
        return self._band - low

    def _copy(self, low: int, high: int, target: int) -> None:
        first, end = np.searchsorted(self._lines, [low - self._line + 1, high])
        lines = self._lines[first:end]
        starts, stops = (np.append(np.clip(edge, low, high), high) for edge in (lines, lines + self._line))
        places = np.append(low, stops[:-1])
        origins = np.arange(first, end + 1) * self._line + starts - np.append(lines, high)
        pieces = np.column_stack([places - low, starts - places, origins, stops - starts])
        table = self.program.table(pieces)
        self.program.call(packing.pad, source=SOURCE, pieces=table, count=len(pieces), target=target)
