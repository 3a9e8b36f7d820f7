"""Once it is known which points are in which voxel, the pooling is a sparse linear map."""

import math
from typing import Any

import numpy as np

from minigrad._errors import bad_type, bad_value, grid_size, integer, one_of
from minigrad.backends.devices import Array, Shape, array_module
from minigrad.backends.placement import CPU
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats, on_device
from minigrad.functions.points import kernels
from minigrad.functions.roi.arguments import box_variable, finite_rows, row_indices
from minigrad.functions.sparse.nodes import SparseMap
from minigrad.functions.sparse.patterns import Entries, Winners, run_starts

_CLOUDS = 1 << 31


@on_device("features", "points", "rois", "roi_indices", "point_indices")
def roi_aware_pooling_3d(
    features: Tensor,
    points: Tensor,
    rois: Tensor,
    outsize: Any,
    *,
    mode: str = "max",
    max_points_per_voxel: int | None = None,
    roi_indices: "Tensor | None" = None,
    point_indices: "Tensor | None" = None,
) -> Variable:
    """Cut each box into voxels, and take the "max" or the "avg" of the features of the points in each.

    `features` is (P, C) and `points` is (P, 3). `rois` is (R, 7) as (cx, cy, z, sx, sy, sz, yaw): z is the
    floor of the box, and a positive yaw turns it anticlockwise. The result is (R, *outsize, C), with 0 for
    an empty voxel. A voxel keeps the `max_points_per_voxel` points with the lowest indices. For a batch,
    `roi_indices` and `point_indices` say which cloud each box and point is in. Only the features get a
    gradient.
    """
    op = "roi_aware_pooling_3d"
    if max_points_per_voxel is not None:
        max_points_per_voxel = integer(op, "max_points_per_voxel", max_points_per_voxel, least=1)
    if (roi_indices is None) != (point_indices is None):
        raise bad_type(op, "roi_indices and point_indices", "be given together", "only one")
    clouds = None if roi_indices is None else (roi_indices, point_indices)
    grid, mode = grid_size(op, "outsize", outsize, 3), one_of(op, "mode", mode, ("max", "avg"))
    return pool_points(
        op, ("features", "points"), features, points, rois, grid, mode, max_points_per_voxel, clouds
    )


def pool_points(
    op: str,
    names: tuple[str, str],
    features: Any,
    points: Any,
    rois: Any,
    grid: Shape,
    mode: str,
    cap: int | None,
    clouds: tuple[Any, Any] | None = None,
) -> Variable:
    """`names` is what `op` calls the features and the points."""
    features = floats(op, names[0], features, ndim=2)
    points = box_variable(op, names[1], points, 3, "(P, 3) as (x, y, z)")
    if len(points) != len(features):
        raise bad_value(
            op, names[0], f"have a row for each of the {len(points)} points", f"shape {features.shape}"
        )
    if mode == "max" and len(points) > 2**31:  # A winner is an int32.
        raise bad_value(op, names[1], "have at most 2**31 rows for a maximum", f"shape {points.shape}")
    boxes = finite_rows(
        op, "rois", box_variable(op, "rois", rois, 7, "(R, 7) as (cx, cy, z, sx, sy, sz, yaw)")
    )
    xp, frames = features.xp, features.device.send(_frames(CPU.send(boxes)))

    if clouds is None:
        order, ranges = xp.arange(len(points)), xp.zeros((2, len(boxes)), np.int64)
        ranges[1] = len(points)
        ordered = points.array
    else:
        order, ranges = _by_cloud(op, *clouds, len(boxes), len(points))
        ordered = points.array[order]
    columns = xp.ascontiguousarray(ordered.T, np.float64)
    voxels, found = kernels(columns).find_members(frames, ranges, columns, grid)
    voxels, members, weights = _averaging(voxels, order[found], cap)
    if mode == "max":
        # Take the winners of the voxels that have points. The map then only puts those in their places.
        starts = run_starts(voxels)
        best = kernels(columns).best_members(features.array, starts, members)
        winners = Winners((features.shape, best.shape), xp.zeros(len(best), np.int64), best)
        (features,) = SparseMap(winners).apply((features,))
        voxels, members, weights = voxels[starts[:-1]], xp.arange(len(best)), xp.ones(len(best))
    shapes = features.shape, (len(boxes) * math.prod(grid), features.shape[1])
    (pooled,) = SparseMap(Entries(shapes, members, voxels), weights).apply((features,))
    return pooled.reshape(len(boxes), *grid, features.shape[1])


def _frames(boxes: Array) -> Array:
    """(R, 8): the boxes, with the cosine and sine of the yaw, which are the host's on every device.

    A box that can hold no point is all zeros.
    """
    proper = np.isfinite(boxes).all(1, keepdims=True) & (boxes[:, 3:6] > 0).all(1, keepdims=True)
    boxes = np.where(proper, boxes, 0)
    return np.column_stack([boxes[:, :6], np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])


def _by_cloud(op: str, roi_indices: Any, point_indices: Any, boxes: int, points: int) -> tuple[Array, Array]:
    """The points in order of cloud, and for each box where its cloud starts and ends among them."""
    of_box = row_indices(op, "roi_indices", roi_indices, boxes, _CLOUDS)
    of_point = row_indices(op, "point_indices", point_indices, points, _CLOUDS)
    xp = array_module(of_box)
    order = xp.argsort(of_point, kind="stable")
    # A bad index is -1, and a bad box must not get the bad points.
    clouds, wanted = of_point[order], xp.where(of_box < 0, -2, of_box)
    return order, xp.concatenate([xp.searchsorted(clouds, wanted, side)[None] for side in ("left", "right")])


def _averaging(voxels: Array, points: Array, cap: int | None) -> tuple[Array, Array, Array]:
    """Each voxel's first `cap` points, in order of voxel, and their shares in its mean."""
    xp = array_module(voxels)
    order = xp.argsort(voxels, kind="stable")
    voxels, points = voxels[order], points[order]
    starts, numbers = run_starts(voxels), xp.arange(len(voxels))
    runs = xp.searchsorted(starts, numbers, "right") - 1
    counts = xp.minimum(
        starts[runs + 1] - starts[runs], len(voxels) if cap is None else min(cap, len(voxels))
    )
    kept = xp.flatnonzero(numbers - starts[runs] < counts)
    return voxels[kept], points[kept], 1.0 / counts[kept]
