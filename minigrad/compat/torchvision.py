"""The calls of `torchvision.ops`. Boxes are x-first."""

from typing import Any

import numpy as np

from minigrad._errors import bad_value, integer, positive, real
from minigrad.backends.devices import Array, array_module
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import on_device
from minigrad.functions.roi.arguments import Boxes, box_variable, roi_map, with_batch_column
from minigrad.functions.roi.maxima.nodes import maximum_of_bins
from minigrad.functions.roi.rules import Rounding, Sampling
from minigrad.functions.roi.suppression import suppress

__all__ = ["nms", "roi_align", "roi_pool"]

_FOUR = "(L, 4) as (x1, y1, x2, y2)"


@on_device("input", "boxes")
def roi_align(
    input: Tensor,
    boxes: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Variable:
    """`F.roi_average_align_2d`. A `sampling_ratio` of 0 or less is automatic.

    `boxes` is (K, 5) as (batch, x1, y1, x2, y2), or a list of one (L, 4) an image. They get no gradient.
    """
    op = "roi_align"
    ratio, checked = integer(op, "sampling_ratio", sampling_ratio), _boxes(op, input, boxes)
    rule = Sampling((ratio if ratio > 0 else None,) * 2, bool(aligned))
    return checked.pool(checked.regions(rule, output_size, spatial_scale, "output_size"))


@on_device("input", "boxes")
def roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float = 1.0) -> Variable:
    """`F.roi_pooling_2d`, with `boxes` as in `roi_align`. Bin edges are float32, but for float64 input."""
    op = "roi_pool"
    checked, scale = _boxes(op, input, boxes), positive(op, "spatial_scale", spatial_scale)
    (x,) = checked.maps
    rule = Rounding(inclusive=True, single=x.dtype != np.float64)
    regions = checked.regions(rule, output_size, np.float32(scale) if rule.single else scale, "output_size")
    return maximum_of_bins(op, x, regions, 0)


@on_device("boxes", "scores")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Array:
    """`F.nms` for `boxes` of (N, 4) as (x1, y1, x2, y2)."""
    corners = box_variable("nms", "boxes", boxes, 4, "(N, 4) as (x1, y1, x2, y2)")
    return suppress(corners, scores, real("nms", "iou_threshold", iou_threshold, 0, 1))


def _boxes(op: str, input: Any, boxes: Any) -> Boxes:
    x = roi_map(op, "input", input)
    if isinstance(boxes, list | tuple):
        if len(boxes) > len(x):
            raise bad_value(
                op, "boxes", f"have at most one {_FOUR} for each of the {len(x)} images", len(boxes)
            )
        xp, rows = array_module(x.array), [x.xp.zeros((0, 5))]
        for i, part in enumerate(boxes):
            corners = box_variable(op, f"boxes[{i}]", part, 4, _FOUR).array
            rows.append(
                xp.concatenate([xp.full((len(corners), 1), i, np.float64), corners.astype(np.float64)], 1)
            )
        boxes = xp.concatenate(rows)
    return with_batch_column(
        op,
        x,
        "boxes",
        box_variable(op, "boxes", boxes, 5, f"(K, 5) as (batch, x1, y1, x2, y2), or a list of {_FOUR}"),
    )
