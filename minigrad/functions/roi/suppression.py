"""Non-maximum suppression."""

from typing import Any

import numpy as np

from minigrad._errors import bad_type, real
from minigrad.backends.devices import Array
from minigrad.backends.pointwise import ascending
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import index_array, on_device, shaped, variable
from minigrad.functions.roi import kernels
from minigrad.functions.roi.arguments import box_variable, finite_rows
from minigrad.functions.roi.geometry import FAR


@on_device("boxes", "scores", "groups")
def nms(boxes: Tensor, scores: Tensor, threshold: float, *, groups: "Tensor | None" = None) -> Array:
    """The int64 indices, by falling score, of the boxes that no better kept box overlaps by IoU > threshold.

    `boxes` is (R, 4) as (y1, x1, y2, x2). Of equal scores the lowest index comes first, and NaN comes
    last. Boxes with different `groups` (classes, say) never suppress each other, and a box with no area
    overlaps nothing.
    """
    corners, threshold = box_variable("nms", "boxes", boxes), real("nms", "threshold", threshold, 0, 1)
    return suppress(corners, scores, threshold, groups)


def suppress(boxes: Variable, scores: Any, threshold: float, groups: Any = None) -> Array:
    corners = finite_rows("nms", "boxes", boxes)
    scores = shaped("nms", "scores", variable("nms", "scores", scores), (len(corners),))
    if scores.dtype.kind not in "iuf":
        raise bad_type("nms", "scores", "hold real numbers", scores.dtype)
    xp = scores.xp
    order = ascending(-scores.array.astype(np.float64))
    labels = xp.zeros_like(order) if groups is None else index_array("nms", "groups", groups, order.shape)

    # Each group is made one run, still by falling score, so that a box is compared within its run only.
    ranks = xp.argsort(labels[order], kind="stable")
    rows = order[ranks]
    run_ends = xp.searchsorted(labels[rows], labels[rows], side="right")
    columns = xp.ascontiguousarray(xp.clip(corners[rows], -FAR, FAR).T)
    kept = kernels(corners).suppress(columns, run_ends, threshold)
    return order[xp.sort(ranks[kept])].astype(np.int64, copy=False)
