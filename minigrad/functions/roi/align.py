"""RoIAlign, on one map or on a pyramid. It is linear, so it and its transpose give every order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_type, bad_value, integer, integers, is_sequence, positive
from minigrad.backends.devices import Array, array_module
from minigrad.backends.dispatch import kernels
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions._arguments import floats, on_device, same_dtype
from minigrad.functions.roi.arguments import FAMILY, box_array, row_indices
from minigrad.functions.roi.geometry import Regions
from minigrad.variable import Tensor, Variable


class RoIAlign(FunctionNode):
    def __init__(self, regions: Regions) -> None:
        self.regions = regions

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).pool(inputs, self.regions),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return RoIAlignTranspose(self.regions).apply(grads)


class RoIAlignTranspose(FunctionNode):
    def __init__(self, regions: Regions) -> None:
        self.regions = regions

    def forward(self, inputs: Arrays) -> Arrays:
        return tuple(kernels(FAMILY, inputs[0]).spread(inputs[0], self.regions))

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        xp, dtype = array_module(self.regions.boxes), self.inputs[0].dtype
        maps = [xp.zeros(shape, dtype) if g is None else g for g, shape in zip(grads, self.regions.shapes)]
        return RoIAlign(self.regions).apply(maps)


@on_device("x", "rois", "roi_indices")
def roi_average_align_2d(
    x: Tensor,
    rois: Tensor,
    roi_indices: Tensor,
    outsize: Any,
    spatial_scale: float,
    sampling_ratio: Any = None,
    *,
    aligned: bool = False,
) -> Variable:
    """Pool each box of `x`, (N, C, H, W), to (C, *outsize) by averaging bilinear samples.

    `rois` is (R, 4) as (y1, x1, y2, x2), which `spatial_scale` takes to cells of `x`, and `roi_indices`
    says which image each box is in. The boxes get no gradient. `sampling_ratio` is the number of samples
    along a bin, or an (h, w) pair; None takes `ceil(bin size)`. `aligned` shifts boxes by half a cell, so
    that cell k covers [k, k + 1], and lifts their minimum size of one cell.
    """
    op = "roi_average_align_2d"
    maps, scales = [_map(op, "x", x)], (positive(op, "spatial_scale", spatial_scale),)
    return _align(op, maps, rois, roi_indices, outsize, scales, sampling_ratio, aligned, None)


@on_device("xs", "rois", "roi_indices", "levels")
def roi_pyramid_align_2d(
    xs: Sequence[Tensor],
    rois: Tensor,
    roi_indices: Tensor,
    outsize: Any,
    scales: Sequence[float],
    sampling_ratio: Any = None,
    *,
    aligned: bool = False,
    levels: "Tensor | None" = None,
) -> Variable:
    """`roi_average_align_2d`, with each box pooled from the one map of `xs` that suits its size.

    Rows come out in the order of `rois`. `levels` indexes `xs`. By default, for maps that halve in size,
    it is `floor(4 + log2(sqrt(h * w) / 224) + 1e-6) + log2(scales[0])`, held within the pyramid.
    """
    op = "roi_pyramid_align_2d"
    if not isinstance(xs, tuple | list):
        raise bad_type(op, "xs", "be a tuple or list of maps", type(xs).__name__)
    if not xs:
        raise bad_value(op, "xs", "hold at least one map", "none")
    maps = [_map(op, f"xs[{i}]", x) for i, x in enumerate(xs)]
    for i, x in enumerate(maps):
        same_dtype(op, f"xs[{i}]", x, maps[0])
        if x.shape[:2] != maps[0].shape[:2]:
            raise bad_value(op, f"xs[{i}]", f"have xs[0]'s batch and channels, {maps[0].shape[:2]}", x.shape)
    if not is_sequence(scales) or len(scales) != len(maps):
        raise bad_value(op, "scales", f"have one value for each of the {len(maps)} maps", scales)
    checked = tuple(positive(op, "scales", scale) for scale in scales)
    return _align(op, maps, rois, roi_indices, outsize, checked, sampling_ratio, aligned, levels)


def _align(
    op: str,
    maps: list[Variable],
    rois: Any,
    roi_indices: Any,
    outsize: Any,
    scales: tuple[float, ...],
    sampling_ratio: Any,
    aligned: bool,
    levels: Any,
) -> Variable:
    boxes = box_array(op, "rois", rois)
    images = row_indices(op, "roi_indices", roi_indices, len(boxes), len(maps[0]))
    if levels is None:
        levels = _default_levels(boxes, scales)
    else:
        levels = row_indices(op, "levels", levels, len(boxes), len(maps))
    bins, ratios = integers(op, "outsize", outsize, 2, least=1), _ratios(op, sampling_ratio)
    regions = Regions(
        boxes, images, levels, tuple(x.shape for x in maps), scales, bins, ratios, bool(aligned)
    )
    return RoIAlign(regions).apply(maps)[0]


def _map(op: str, name: str, x: Any) -> Variable:
    x = floats(op, name, x, ndim=4)
    if 0 in x.shape[2:]:
        raise bad_value(op, name, "have no empty spatial axis", f"shape {x.shape}")
    return x


def _ratios(op: str, ratio: Any) -> tuple[int | None, ...]:
    pair = list(ratio) if is_sequence(ratio) else [ratio] * 2
    if len(pair) != 2:
        raise bad_value(op, "sampling_ratio", "be None, an integer or a pair of those", ratio)
    name = "sampling_ratio (None is automatic)"
    return tuple(None if item is None else integer(op, name, item, least=1) for item in pair)


def _default_levels(boxes: Array, scales: tuple[float, ...]) -> Array:
    if len(scales) == 1:
        return array_module(boxes).zeros(len(boxes), np.int64)
    return kernels(FAMILY, boxes).levels_by_size(boxes, round(math.log2(scales[0])), len(scales))
