"""The direct method at chosen positions of a 2-D result. Their windows become a batch of tiny maps."""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.devices import Array
from minigrad.backends.vector.program import planned
from minigrad.functions._windows import Window
from minigrad.functions.convolution import direct
from minigrad.functions.convolution.operands import Problem


def is_faster(problem: Problem, count: int) -> bool:
    """Whether that many positions cost less than all. Each costs twice as much, plus a fixed cost."""
    window, batch, _, inputs, outputs = problem
    saved = batch * math.prod(window.small) - 2 * count
    return saved * window.taps * inputs * outputs > 2 * blocks.PRODUCT


def compute(
    problem: Problem,
    transposed: bool,
    present: tuple[bool, ...],
    chosen: Array,
    x: Array,
    W: Array,
    result: Array,
    scale: Array | None,
    bias: Array | None,
    residual: Array | None,
    slope: Array | None,
) -> None:
    """Recompute the positions with the flat indices `chosen`. The arrays are those of `direct.plan_map`."""
    ksize, one, rows = problem.window.ksize, (1, 1), result.reshape(-1, result.shape[-1])
    if transposed:
        tiny = Window(one, ksize, ksize, one, one, tuple(k - 1 for k in ksize))
    else:
        tiny = Window(ksize, one, ksize, one, one, (0, 0))
    most = max(blocks.SCRATCH * 2 // (tiny.taps * x.shape[-1]), blocks.PANEL)
    for span in blocks.split(len(chosen), -(-len(chosen) // most)):
        # Round the batch up to one of a few sizes, as each size needs a plan.
        step = max(1 << span.size.bit_length() >> 3, 4)
        indices = np.resize(chosen[span.slice], span.size + -span.size % step)
        windows = _windows(problem.window, transposed, x, *np.unravel_index(indices, result.shape[:-1]))
        sums = np.empty((len(indices), rows.shape[1]), W.dtype)
        added = None if residual is None else residual.reshape(rows.shape)[indices]
        part = problem._replace(window=tiny, batch=len(indices))
        program = planned(direct.plan_map, W.itemsize, part, transposed, present)
        program.run(windows, W, sums, scale, bias, added, slope)
        rows[chosen[span.slice]] = sums[: span.size]


def _windows(window: Window, transposed: bool, x: Array, images: Array, *places: Array) -> Array:
    """(positions, *ksize, channels): what each tap reads, or 0. For a transpose the taps are in reverse."""
    cells, is_read = [], []
    axes = zip(places, x.shape[1:], window.ksize, window.stride, window.before)
    for place, size, k, stride, before in axes:
        if transposed:
            cell, missed = np.divmod(place[:, None] + before - np.arange(k)[::-1], stride)
            cell[missed > 0] = -1
        else:
            cell = place[:, None] * stride - before + np.arange(k)
        cells.append(cell)
        is_read.append((cell >= 0) & (cell < size))
    index = (images[:, None, None] * x.shape[1] + cells[0][:, :, None]) * x.shape[2] + cells[1][:, None]
    windows = x.reshape(-1, x.shape[-1]).take(index, axis=0, mode="clip")
    windows[~(is_read[0][:, :, None] & is_read[1][:, None])] = 0
    return windows
