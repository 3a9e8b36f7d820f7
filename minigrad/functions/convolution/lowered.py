"""Convolution on the CPU as matrix products, a block of rows at a time, so scratch memory is bounded.

A row of the lowered matrix holds what one position reads, ordered (group, tap, channel). Maps are
channels-last here, which makes each tap one contiguous copy. Results go back as NCHW views.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, widen
from minigrad.backends.layout import move_channels_first
from minigrad.functions._windows import Window
from minigrad.functions.convolution.stencils import Stencil, phases_of, stencil_of


@dataclasses.dataclass(frozen=True)
class Lowered:
    """The three faces, given an implementation of `backends.arrays` and of the lowering itself."""

    arrays: ModuleType
    # (cells, groups, channels), a stencil and a span of rows, to (rows, groups, taps, channels).
    lower: Callable[[Array, Stencil, Span], Array]

    def convolve(self, window: Window, groups: int, x: Array, W: Array, b: Array | None = None) -> Array:
        outputs, channels = W.shape[:2]
        matrix = self.arrays.swap_last_axes(W.reshape(outputs, channels, window.taps))
        matrix = matrix.reshape(groups, outputs // groups, -1).transpose(0, 2, 1)
        y = self._multiply(self._cells(x, groups), len(x), stencil_of(window), matrix, b)
        return move_channels_first(y).astype(x.dtype, copy=False)

    def deconvolve(self, window: Window, groups: int, y: Array, W: Array, b: Array | None = None) -> Array:
        cells, channels = self._cells(y, groups), W.shape[1]
        by_tap = self.arrays.swap_last_axes(W.reshape(groups, -1, window.taps))

        if math.prod(window.stride) == 1:
            (whole,) = phases_of(window)
            x = self._multiply(cells, len(y), whole.stencil, by_tap.reshape(groups, -1, channels), b)
        else:
            x = np.empty((len(y), *window.large, groups * channels), cells.dtype)
            for phase in phases_of(window):
                if phase.taps:
                    matrix = by_tap[:, phase.taps].reshape(groups, -1, channels)
                    x[:, *phase.cells] = self._multiply(cells, len(y), phase.stencil, matrix, b)
                else:
                    x[:, *phase.cells] = 0 if b is None else b
        return move_channels_first(x).astype(y.dtype, copy=False)

    def weight_gradient(self, window: Window, groups: int, x: Array, y: Array) -> Array:
        cells, stencil = self._cells(x, groups), stencil_of(window)
        gy = self._cells(y, groups).transpose(1, 2, 0)
        (_, outputs, rows), channels, taps = gy.shape, cells.shape[2], window.taps

        # A task owns some taps and a slab of rows. Taps cost nothing to split, but every further slab
        # needs a copy of the result, so slabs are made only while the taps give too few tasks.
        per_tap = groups * outputs * channels
        tap_spans = blocks.split(taps, -(-taps * per_tap // blocks.SCRATCH))
        wanted = min(rows * taps * per_tap // blocks.PRODUCT, rows // blocks.PANEL * len(tap_spans), 16)
        slabs = blocks.split(rows, blocks.even(wanted // len(tap_spans))) or [Span(0, 0)]
        parts = np.empty((len(slabs), groups, outputs, taps * channels), cells.dtype)

        def task(item: tuple[int, Span]) -> None:
            slab, some = slabs[item[0]], item[1]
            part = parts[item[0], :, :, some.start * channels : some.stop * channels]
            reach = stencil._replace(offsets=stencil.offsets[some.slice])
            limit = _row_limit(groups * some.size * channels)
            for i, span in enumerate(blocks.split(slab.size, -(-slab.size // limit)) or [slab]):
                block = Span(slab.start + span.start, slab.start + span.stop)
                operands = gy[:, :, block.slice], self._rows(cells, reach, block)
                if i == 0:
                    np.matmul(*operands, out=part)
                else:
                    part += np.matmul(*operands)

        self.arrays.run_products(task, [(i, some) for i in range(len(slabs)) for some in tap_spans])
        total = parts[0] if len(slabs) == 1 else parts.sum(axis=0)
        gW = self.arrays.swap_last_axes(total.reshape(groups * outputs, taps, channels))
        return gW.reshape(groups * outputs, channels, *window.ksize).astype(x.dtype, copy=False)

    def _multiply(self, cells: Array, batch: int, stencil: Stencil, matrix: Array, b: Array | None) -> Array:
        """The lowered map times `matrix`, (groups, depth, outputs), as (batch, *grid, all outputs)."""
        groups, depth, outputs = matrix.shape
        rows = batch * math.prod(stencil.grid)
        out = np.empty((rows, groups, outputs), cells.dtype)
        bias = None if b is None else widen(b).reshape(groups, outputs)

        def task(tile: tuple[Span, Span]) -> None:
            block, columns = tile[0], tile[1].slice
            target = out[block.slice, :, columns]
            np.matmul(self._rows(cells, stencil, block), matrix[:, :, columns], out=target.transpose(1, 0, 2))
            if bias is not None:
                target += bias[:, columns]

        self.arrays.run_products(
            task, blocks.tiles(rows, groups * depth, outputs, _row_limit(groups * depth))
        )
        return out.reshape(batch, *stencil.grid, groups * outputs)

    def _rows(self, cells: Array, stencil: Stencil, block: Span) -> Array:
        """A block of the lowered matrix, as (groups, rows, taps * channels)."""
        _, groups, channels = cells.shape
        rows = cells[block.slice] if stencil.is_identity else self.lower(cells, stencil, block)
        return rows.reshape(block.size, groups, len(stencil.offsets) * channels).transpose(1, 0, 2)

    def _cells(self, x: Array, groups: int) -> Array:
        return self.arrays.channels_last(x).reshape(-1, groups, x.shape[1] // groups)


def _row_limit(width: int) -> int:
    """Rows that fit the scratch size. Wide rows may take up to four times that, to fill two panels."""
    return max(blocks.SCRATCH // width, min(2 * blocks.PANEL, 4 * blocks.SCRATCH // width), 1)
