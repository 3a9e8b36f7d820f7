"""Variants of RoIAlign: of turned boxes, of bins that are moved, and mmcv's maximum."""

import math
from typing import Any

import numpy as np

from minigrad._errors import check_flags, grid_size, positive, real
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats, on_device, shaped
from minigrad.functions.indexing import where
from minigrad.functions.joining import separate
from minigrad.functions.masking import zero_outside
from minigrad.functions.roi.arguments import Boxes, roi_map, sampling, with_indices
from minigrad.functions.roi.geometry import FAR, Regions
from minigrad.functions.roi.maxima.nodes import maximum_of_bins
from minigrad.functions.roi.rules import Sampling, Side
from minigrad.functions.sampling.bins import Bins, Planes, at_least, first_cells, in_cells
from minigrad.functions.sampling.interpolation import spoil
from minigrad.functions.shape import cast
from minigrad.functions.trigonometry import cos, sin


@on_device("x", "rois", "roi_indices")
def roi_rotated_align_2d(
    x: Tensor,
    rois: Tensor,
    roi_indices: Tensor,
    outsize: Any,
    spatial_scale: float,
    sampling_ratio: Any = None,
    *,
    aligned: bool = False,
    box_grad: bool = False,
) -> Variable:
    """`roi_average_align_2d` for `rois` of (R, 5) as (cy, cx, h, w, angle).

    The angle is in radians, and turns the width from +x toward +y, which is clockwise on the screen.
    `aligned` takes half a cell off the centre, and lifts the minimum size of one cell. With `box_grad`,
    all five columns get a gradient.
    """
    op = "roi_rotated_align_2d"
    check_flags(op, aligned=aligned, box_grad=box_grad)
    boxes = with_indices(op, [roi_map(op, "x", x)], rois, roi_indices, rotated=True)
    bins = grid_size(op, "outsize", outsize, 2)
    return rotated_align(boxes, bins, spatial_scale, sampling(op, sampling_ratio, aligned), box_grad)


@on_device("x", "rois", "roi_indices", "offset")
def roi_deformable_align_2d(
    x: Tensor,
    rois: Tensor,
    roi_indices: Tensor,
    offset: "Tensor | None",
    outsize: Any,
    spatial_scale: float,
    sampling_ratio: Any = None,
    *,
    gamma: float = 0.1,
    box_grad: bool = False,
) -> Variable:
    """`roi_average_align_2d` with `aligned`, and each bin moved by `gamma * offset` times its box's sides.

    `rois` is (R, 4) as (y1, x1, y2, x2). `offset` is (R, 2, *outsize) with y first, or None for no move.
    """
    op = "roi_deformable_align_2d"
    check_flags(op, box_grad=box_grad)
    boxes, bins = (
        with_indices(op, [roi_map(op, "x", x)], rois, roi_indices),
        grid_size(op, "outsize", outsize, 2),
    )
    rule = sampling(op, sampling_ratio, True)
    return deformable_align(
        boxes, bin_offsets(boxes, offset, bins), bins, spatial_scale, rule, gamma, box_grad
    )


def rotated_align(
    boxes: Boxes, outsize: tuple[int, ...], scale: Any, rule: Sampling, box_grad: bool
) -> Variable:
    cy, cx, *sides, angle = in_cells(
        boxes, [positive(boxes.op, "spatial_scale", scale)] * 4 + [1.0], box_grad
    )
    if not rule.aligned:
        sides = [at_least(side, 1.0) for side in sides]
    frame = cy - 0.5 * rule.aligned, cx - 0.5 * rule.aligned, cos(angle), sin(angle)
    return _bins(boxes, outsize, rule).mean(boxes.maps[0], [side * -0.5 for side in sides], sides, frame)


def bin_offsets(boxes: Boxes, offset: Any, outsize: tuple[int, ...]) -> Variable | None:
    if offset is None:
        return None
    return shaped(boxes.op, "offset", floats(boxes.op, "offset", offset), (len(boxes.array), 2, *outsize))


def deformable_align(
    boxes: Boxes,
    offset: Variable | None,
    outsize: tuple[int, ...],
    scale: Any,
    rule: Sampling,
    gamma: Any,
    box_grad: bool,
) -> Variable:
    top, left, bottom, right = in_cells(boxes, [positive(boxes.op, "spatial_scale", scale)] * 4, box_grad)
    gamma, lengths = real(boxes.op, "gamma", gamma, -1e6, 1e6), [bottom - top, right - left]
    (x,), bins, starts = boxes.maps, _bins(boxes, outsize, rule), [top - 0.5, left - 0.5]
    if offset is None:
        return bins.mean(x, starts, lengths)
    xp, moves = offset.xp, separate(_within(cast(offset, np.float64), FAR), 1)
    starts = [
        _within(start + length * gamma * move, 8 * FAR) for start, length, move in zip(starts, lengths, moves)
    ]
    y = bins.mean(x, starts, lengths)
    return spoil(y, xp.isnan(offset.array).any(1, keepdims=True))


def zero_padded_maximum(boxes: Boxes, regions: Regions) -> Variable:
    """The largest sample of each bin, where one that is off the map takes part as 0."""
    (x,), rule = boxes.maps, regions.rule
    assert isinstance(rule, Sampling)
    y, corners = maximum_of_bins(boxes.op, x, regions, 0), in_cells(boxes, [regions.scales[0]] * 4, False)
    down, across = (
        rule.leaves_map(Side(a, corners[a].array, corners[2 + a].array, x.shape[2 + a], bins))
        for a, bins in enumerate(regions.outsize)
    )
    return zero_outside(~((down | across.swapaxes(1, 2))[:, None] & (y.array < 0)), y)


def _within(x: Variable, bound: float) -> Variable:
    """What is NaN or past the bound is taken far off the map, where it has no gradient."""
    return where(abs(x.array) < bound, x, x.xp.full((), bound, np.float64))


def _bins(boxes: Boxes, outsize: tuple[int, ...], rule: Sampling) -> Bins:
    (x,) = boxes.maps
    planes = Planes(x.shape, x.dtype, x.shape[2:], [first_cells(boxes, math.prod(x.shape[2:]))])
    return Bins(boxes.op, planes, outsize, rule.ratios)
