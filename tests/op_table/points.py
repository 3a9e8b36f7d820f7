"""RoI-aware pooling, against a loop over boxes and points that rotates them as complex numbers."""

import cmath
import collections

import numpy as np

import minigrad.functions as F

from .roi import with_row
from .row import Bad, Call, Row, distinct, labels, normal, positive


def members(points, rois, outsize, cap=None, roi_indices=None, point_indices=None):
    """The points of each voxel, by (box, ix, iy, iz)."""
    found = collections.defaultdict(list)
    for r, (cx, cy, floor, *sides, yaw) in enumerate(rois.tolist()):
        for p, (x, y, z) in enumerate(points.tolist()):
            local = complex(x - cx, y - cy) * cmath.exp(-1j * yaw)
            within_walls = abs(local.real) < sides[0] / 2 and abs(local.imag) < sides[1] / 2
            inside = within_walls and floor <= z <= floor + sides[2]
            if inside and sides[2] > 0 and (roi_indices is None or roi_indices[r] == point_indices[p]):
                shares = local.real / sides[0] + 0.5, local.imag / sides[1] + 0.5, (z - floor) / sides[2]
                found[r, *(min(int(share * n), n - 1) for share, n in zip(shares, outsize))].append(p)
    return {voxel: rows[:cap] for voxel, rows in found.items()}


def aware(features, points, rois, outsize, mode="max", max_points_per_voxel=None, **clouds):
    grid = outsize if isinstance(outsize, tuple) else (outsize,) * 3
    out = np.zeros((len(rois), *grid, features.shape[1]))
    for voxel, rows in members(points, rois, grid, max_points_per_voxel, **clouds).items():
        out[voxel] = (np.max if mode == "max" else np.mean)(features[rows], axis=0)
    return out


FEATURES = distinct(90, 3)
POINTS = (1.5 * normal(90, 3)).astype(np.float32)
POINTS[[3, 7, 11], [0, 2, 1]] = np.nan, np.nan, np.inf
ROIS = np.array(
    [
        [0.2, -0.1, -2, 5, 3, 4, 0.4],
        [1, 1, -1, 2, 6, 3.5, -2.2],  # overlaps the first
        [40, 0, 0, 2, 2, 2, 0],  # holds no point
        [0, 0, 0, 3, 3, 0, 0],  # of no height
        [0, 0, -1, -3, 3, 2, 1],  # inverted
    ],
    np.float32,
)


def cloud(features=FEATURES, points=POINTS, rois=ROIS, **options):
    return Call(features, points=points, rois=rois, **{"outsize": 2, **options})


def refused(pattern, error=ValueError, **changes):
    return Bad(cloud(**changes), error, pattern)


def large_cloud(mode):
    rois = np.hstack([2 * normal(40, 3) - [0, 0, 2], 3 * positive(40, 3), normal(40, 1)])
    return cloud(np.round(8 * normal(9000, 20)), 2 * normal(9000, 3), rois, outsize=4, mode=mode)


CLOUDS = {"roi_indices": np.array([5, 0, 0, 5, 2]), "point_indices": 5 * labels(2, 90)}

ROWS = [
    Row(
        "roi_aware_pooling_3d",
        F.roi_aware_pooling_3d,
        aware,
        [
            cloud(mode=mode, **options)
            for mode in ("max", "avg")
            for options in ({"outsize": (3, 2, 4)}, {"max_points_per_voxel": 2}, CLOUDS)
        ],
        [
            cloud(**options, mode=mode)
            for mode in ("max", "avg")
            for options in (
                {"rois": ROIS[:0]},
                {"features": FEATURES[:0], "points": POINTS[:0]},
                {"features": FEATURES[:0], "points": POINTS[:0], **CLOUDS, "point_indices": labels(2, 0)},
            )
        ],
        [
            refused(r"rois must be \(R, 7\) as \(cx, cy, z, sx, sy, sz, yaw\)", rois=ROIS[:, :6]),
            refused("rois must be finite, got .* in row 3", rois=with_row(ROIS, (3, 6), np.nan)),
            refused(r"points must be \(P, 3\) as \(x, y, z\)", points=POINTS[:, :2]),
            refused("features must have a row for each of the 90 points", features=FEATURES[:5]),
            refused("outsize must be an integer or 3 of them", outsize=(2, 2)),
            refused(r"mode must be one of \('max', 'avg'\), got 'mean'", mode="mean"),
            refused("max_points_per_voxel must be at least 1, got 0", max_points_per_voxel=0),
            refused(
                "roi_indices and point_indices must be given together", TypeError, roi_indices=np.zeros(5)
            ),
            refused("roi_indices must .* -1 in row 0", **CLOUDS | {"roi_indices": np.arange(5) - 1}),
        ],
        large=[large_cloud("max"), large_cloud("avg")],
    ),
]
