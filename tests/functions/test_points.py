"""RoI-aware pooling: mmcv's figures, the box's frame, its memory, and gradients from a caller's tables."""

import math

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.compat import mmcv, mx_driving
from minigrad.functions.points import cpu
from minigrad.testing import assert_allclose

from ..op_table.points import CLOUDS, FEATURES, POINTS, ROIS, members
from ..op_table.roi import with_row
from ..op_table.row import normal
from ..transfer import through
from .allocations import with_peak

MMCV_BOXES = np.array(
    [[1, 2, 3, 5, 4, 6, -0.3 - math.pi / 2], [-10, 23, 16, 20, 10, 20, -0.5 - math.pi / 2]], "f"
)
MMCV_POINTS = np.array(
    [
        [1, 1.2, 0.8, 1.6, 0.8, -9.2, 3.8, 4.7, 3.8, -10.6, -16, -21.3, 0, 6, -2],
        [2, 2.5, 2.1, 2.6, 1.2, 21, 7.9, 3.5, 7.6, -12.9, -18, -52, 0, 7, -3],
        [3.3, 3, 3.5, 3.6, 3.9, 18.2, 6.3, -12.2, -2, -20, 9, -5, 0, 8, -4],
    ],
    "f",
).T


@pytest.mark.parametrize(("mode", "total"), [("max", 51.1), ("avg", 49.75)])
def test_the_sums_that_mmcv_publishes(mode, total, implementation, device):
    y = through(device, mmcv.RoIAwarePool3d(4, 128, mode))(MMCV_BOXES, MMCV_POINTS, MMCV_POINTS).array
    assert (y.shape, y.sum()) == ((2, 4, 4, 4, 3), pytest.approx(total, rel=1e-6))
    assert np.argwhere(y.any(axis=4)).tolist() == [[0, 1, 1, 0], [0, 1, 2, 0], [0, 2, 2, 0], [1, 2, 2, 0]]


def voxel_of(ops, point, box, outsize):
    y = ops.roi_aware_pooling_3d(np.ones((1, 1)), np.array([point], float), np.array([box], float), outsize)
    return np.argwhere(y.array[0, ..., 0]).ravel().tolist()


@pytest.mark.parametrize(
    ("z", "layer"), [(9.9, None), (10, 0), (10.9, 0), (11, 1), (13.9, 3), (14, 3), (14.1, None)]
)
def test_z_is_the_floor_and_both_floor_and_ceiling_are_inside(z, layer, ops):
    expected = [] if layer is None else [0, 0, layer]
    assert voxel_of(ops, (0, 0, z), (0, 0, 10, 2, 2, 4, 0), (1, 1, 4)) == expected


def test_yaw_turns_anticlockwise_and_the_walls_are_outside(ops):
    assert voxel_of(ops, (3, 3, 0), (0, 0, 0, 10, 1, 1, math.pi / 4), (10, 1, 1)) == [9, 0, 0]
    assert voxel_of(ops, (3, 3, 0), (0, 0, 0, 10, 1, 1, -math.pi / 4), (10, 1, 1)) == []
    # After a quarter turn, the box's own y points toward -x.
    assert voxel_of(ops, (-0.9, 0, 0), (0, 0, 0, 2, 2, 1, math.pi / 2), (1, 4, 1)) == [0, 3, 0]
    for point in [(1, 0, 0), (-1, 0, 0), (0, 2, 0), (0, -2, 0)]:
        assert voxel_of(ops, point, (0, 0, 0, 2, 4, 1, 0), 1) == []
    for flat in [(0, 0, 0, 0, 0, 0, 0), (0, 0, 0, 1, 1, 0, 0)]:
        assert voxel_of(ops, (0, 0, 0), flat, 1) == []


def test_ties_go_to_the_lowest_index_nan_wins_and_mmcv_keeps_one_point_fewer(ops, device):
    features = Variable(np.array([[-5, 1, -np.inf], [-2, np.nan, -np.inf], [-2, np.nan, -np.inf]]))
    points, box = np.zeros((3, 3)), np.array([[0, 0, 0, 1, 1, 1, 0]])
    y = ops.roi_aware_pooling_3d(features, points, box, 1)
    np.testing.assert_array_equal(y.array.ravel(), [-2, np.nan, -np.inf])
    assert grad([y], [features])[0].array.tolist() == [[0, 0, 1], [1, 1, 0], [0, 0, 0]]
    pools = [through(device, mmcv.RoIAwarePool3d(1, slots, "avg")) for slots in (1, 2, 3)]
    assert [pool(box, points, features.array[:, :1]).item() for pool in pools] == [0, -5, -3.5]


def test_without_value_checks_bad_boxes_and_clouds_hold_nothing(ops):
    expected = ops.roi_aware_pooling_3d(FEATURES, POINTS, ROIS, 2, **CLOUDS).array
    rois = np.vstack([ROIS, ROIS[:1], with_row(ROIS[:1], (0, 3), np.inf)])
    features, points = np.vstack([FEATURES, [9, 9, 9]]), np.vstack([POINTS, [0, 0, 0]])
    of_box, of_point = np.r_[CLOUDS["roi_indices"], -1, 0], np.r_[CLOUDS["point_indices"], -1]
    with minigrad.using_config("check_values", False):
        y = ops.roi_aware_pooling_3d(features, points, rois, 2, roi_indices=of_box, point_indices=of_point)
    assert expected.any() and not y.array[5:].any()
    np.testing.assert_array_equal(y.array[:5], expected)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("kernels", ["numpy", "numba"])
def test_members_stay_sparse(mode, kernels, rng):
    features, points = Variable(rng.random((30_000, 4), "f")), rng.uniform(0, [80, 80, 3], (30_000, 3))
    rois = np.hstack([rng.uniform(0, [80, 80, 1], (64, 3)), np.tile([5, 3, 2, 0.5], (64, 1))])

    def step():
        y = minigrad.functions.roi_aware_pooling_3d(features, points, rois, 14, mode=mode)
        return y.array, grad([y], [features], [y.array])[0].array

    with minigrad.using_config("cpu_kernels", kernels):
        step()
        (y, gradient), peak = with_peak(step)
    # A dense table would be 32 times the output, and boxes x points x channels 11 times.
    assert gradient.any() and peak < 3 * y.nbytes


def random_tables(rng, grid, channels, points, slots):
    table = rng.permuted(np.tile(np.arange(points, dtype=np.int32), (*grid, 1)), axis=-1)[..., :slots]
    table[..., 0] = rng.integers(slots, size=grid)
    return table, rng.integers(-1, points, (*grid, channels), np.int32), rng.uniform(-5, 5, (*grid, channels))


def from_tables(table, argmax, gy, points, method):
    out = np.zeros((points + 1, gy.shape[-1]))  # The last row takes what -1 is given.
    for voxel in np.ndindex(gy.shape[:4]):
        if method == 0:
            out[argmax[voxel], np.arange(gy.shape[-1])] += gy[voxel]
        elif count := table[voxel][0]:
            out[table[voxel][1 : count + 1]] += gy[voxel] / count
    return out[:-1]


@pytest.mark.parametrize("method", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-4), ("float32", 5e-6)])
def test_the_gradient_from_full_size_tables(method, dtype, tolerance, rng, implementation, device):
    table, argmax, gy = random_tables(rng, (1, 14, 14, 14), 256, 128, 128)
    gy = gy.astype(dtype)
    actual = through(device, mx_driving.roiaware_pool3d_grad)(table, argmax, gy, 128, method)
    expected = from_tables(table, argmax, gy.astype(float), 128, method)
    assert (type(actual), actual.dtype, actual.shape) == (np.ndarray, dtype, (128, 256))
    assert_allclose(actual, expected, tolerance * abs(expected).max(), 0)


@pytest.mark.parametrize("method", [0, 1])
def test_real_tables_give_the_gradient_of_the_forward(method, implementation, device):
    grid, features = (2, 3, 2), Variable(FEATURES)
    # Slots past the count may hold anything.
    table, argmax = np.full((5, *grid, 4), 9999), np.full((5, *grid, 3), -1)
    table[..., 0] = 0
    for voxel, rows in members(POINTS, ROIS, grid, 3).items():
        table[voxel][: len(rows) + 1] = [len(rows), *rows]
        argmax[voxel] = np.take(rows, FEATURES[rows].argmax(0))
    y = mx_driving.roiaware_pool3d(ROIS, POINTS, features, grid, 4, method)
    gy = normal(*y.shape)
    actual = through(device, mx_driving.roiaware_pool3d_grad)(table, argmax.T.copy().T, gy, 90, method)
    assert_allclose(actual, grad([y], [features], [gy])[0], 1e-12, 0)


TABLE, ARGMAX, GY = random_tables(np.random.default_rng(0), (1, 2, 2, 2), 3, 6, 4)
TABLE[..., 0] = 3


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (
            (TABLE[:0], ARGMAX[:0], GY[:0], 6, 0),
            r"grad_out must not be empty, got an empty one of shape \(0, 2",
        ),
        (
            (TABLE, with_row(ARGMAX, (0, 1, 0, 1, 2), 6), GY, 6, 0),
            r"argmax must be in \[-1, 6\), got 6 at index \(0, 1, 0, 1, 2\)",
        ),
        ((TABLE, with_row(ARGMAX, 0, -2), GY, 6, 0), r"argmax must be in \[-1, 6\), got -2"),
        ((TABLE, ARGMAX[..., :2], GY, 6, 0), r"argmax must have shape \(1, 2, 2, 2, 3\)"),
        (
            (with_row(TABLE, (0, 0, 0, 0, 0), 4), ARGMAX, GY, 6, 1),
            r"the counts in pts_idx_of_voxels must be in \[0, 4\), got 4",
        ),
        (
            (with_row(TABLE, (0, 0, 0, 0, 3), -1), ARGMAX, GY, 6, 1),
            r"the points in pts_idx_of_voxels must be in \[0, 6\), got -1",
        ),
        ((TABLE[:, :1], ARGMAX, GY, 6, 1), r"pts_idx_of_voxels must have shape \(1, 2, 2, 2, 4\)"),
        ((TABLE, ARGMAX, GY, 6, 2), "pool_method must be 0 for max or 1 for average, got 2"),
    ],
)
def test_bad_tables_are_refused_even_without_value_checks(arguments, pattern, device):
    refused = pytest.raises(ValueError, match=f"roiaware_pool3d_grad: {pattern}")
    with minigrad.using_config("check_values", False), refused:
        through(device, mx_driving.roiaware_pool3d_grad)(*arguments)


def test_the_passes_over_the_points_do_not_grow_with_them(rng, monkeypatch):
    monkeypatch.setattr("minigrad.backends.blocks.SCRATCH", 1)
    passes, find = [], cpu.find_members
    monkeypatch.setattr(cpu, "find_members", lambda *arguments: passes.append(1) or find(*arguments))
    rois = np.column_stack([rng.uniform(0, 40, (60, 2)), np.tile([0, 2, 2, 1, 0], (60, 1))])
    with minigrad.using_config("cpu_kernels", "numpy"):
        F.roi_aware_pooling_3d(np.ones((20_000, 1)), rng.uniform(0, [40, 40, 1], (20_000, 3)), rois, 2)
    assert 1 < len(passes) <= 4  # The boxes' widths add up to three times the cloud's.
