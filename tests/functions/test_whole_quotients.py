"""Cells, bins and voxels where a quotient is whole, against exact fractions. Also long float32 sums."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from minigrad import Variable, grad
from minigrad.testing import assert_allclose

# Each has lengths whose `i * (length / n)` is off a whole number in floats.
BINS = [7, 11, 14, 49]
LENGTHS = np.arange(1, 64)
FIRST = np.zeros(len(LENGTHS), int)


def along_a_row(starts, ends):
    return np.column_stack([0 * ends, starts + 0 * ends, 1 + 0 * ends, ends]).astype(float)


def bin_cells(start, end, n):
    edges = [Fraction(start) + (Fraction(end) - Fraction(start)) * i / n for i in range(n + 1)]
    return [range(math.floor(a), math.ceil(b)) for a, b in itertools.pairwise(edges)]


@pytest.mark.parametrize("n", BINS)
def test_the_bins_of_pooling(n, ops):
    ramp, boxes = np.arange(70.0).reshape(1, 1, 1, 70), along_a_row(2, 2 + LENGTHS)
    cells = [bin_cells(2, 2 + length, n) for length in LENGTHS.tolist()]
    five = np.column_stack([FIRST, boxes[:, [1, 0, 3, 2]] - [0, 0, 1, 1]])
    for y, reduce in [
        (ops.roi_average_pooling_2d(ramp, boxes, FIRST, (1, n), 1), np.mean),
        (ops.roi_max_pooling_2d(ramp, boxes, FIRST, (1, n), 1), max),
        (-ops.roi_max_pooling_2d(-ramp, boxes, FIRST, (1, n), 1), min),
        (ops.roi_pooling_2d(ramp, five, 1, n, 1), max),
    ]:
        assert_allclose(y[:, 0, 0], [list(map(reduce, row)) for row in cells], 1e-12)


@pytest.mark.parametrize("n", BINS)
@pytest.mark.parametrize("start", [0, 0.25, 0.3])
def test_position_sensitive_bins(n, start, ops):
    ramp = np.arange(70.0).reshape(1, 1, 1, 70)
    y = ops.ps_roi_average_pooling_2d(ramp, along_a_row(start, LENGTHS), FIRST, (1, n), 1, 1)
    # With a start of 0.3, only the last edge is whole.
    own = slice(-1, None) if start == 0.3 else slice(None)
    ends = LENGTHS[LENGTHS % n != 0] if start == 0.3 else LENGTHS
    expected = [[np.mean(cells) for cells in bin_cells(str(start), end, n)][own] for end in ends.tolist()]
    assert_allclose(y.array[ends - 1, 0, 0, own], expected, 1e-12)


def upright(name, *more):
    return lambda ops, x, boxes, *sizes: getattr(ops, name)(x, boxes, FIRST, sizes[0], 1, *more, sizes[1])


def rotated(ops, x, boxes, outsize, ratio):
    rotated_boxes = np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], FIRST]
    return ops.roi_rotated_align_2d(x, rotated_boxes, FIRST, outsize, 1, ratio)


def deformable_align(ops, x, boxes, outsize, ratio):
    offset = np.zeros((len(boxes), 2, *outsize))
    return ops.roi_deformable_align_2d(x, boxes + 0.5, FIRST, offset, outsize, 1, ratio)


@pytest.mark.parametrize(
    "op", [upright("roi_average_align_2d"), upright("ps_roi_average_align_2d", 1), rotated, deformable_align]
)
@pytest.mark.parametrize(("n", "ratio"), [(7, 1), (7, 3), (11, 1), (11, None)])
def test_a_sample_exactly_on_the_edge_of_the_map_counts(op, n, ratio, ops):
    """Each box has its middle there, at the near edge and then at the far one."""
    for middle in (-1, 6):
        boxes = along_a_row(middle - LENGTHS / 2, middle + LENGTHS / 2)
        expected = []
        for length in LENGTHS.tolist():
            g = ratio or -(-length // n)
            places = [middle + length * Fraction(2 * k + 1 - n * g, 2 * n * g) for k in range(n * g)]
            expected.append(np.reshape([-1 <= place <= 6 for place in places], (n, g)).mean(1))
        assert_allclose(op(ops, np.ones((1, 1, 2, 6)), boxes, (1, n), (1, ratio))[:, 0, 0], expected, 1e-12)


@pytest.mark.parametrize("n", BINS)
def test_a_precise_bin_that_ends_on_a_cell_does_not_read_the_next(n, ops):
    x = np.where(np.arange(70) <= LENGTHS[:, None], 1, np.nan)[:, None, None].repeat(2, 2)
    y = ops.roi_precise_pooling_2d(x, along_a_row(0, LENGTHS), LENGTHS - 1, (1, n), 1)
    assert_allclose(y, np.ones(y.shape), 1e-12)


@pytest.mark.parametrize(
    ("side", "n"), [(9, 14), (29, 14), (18, 14), (1, 186), (49, 49), (0.7, 6), (2.2, 14)]
)
@pytest.mark.parametrize("axis", range(3))
def test_a_point_on_the_boundary_between_two_voxels_is_in_the_upper(side, n, axis, ops):
    faces = [k for k in range(1, n) if Fraction(side * k / n) * n == Fraction(side) * k]
    faces = sorted({*faces, n // 2}) if n % 2 == 0 else faces
    points = np.zeros((len(faces), 3))
    points[:, axis] = [float(Fraction(side) * (Fraction(k, n) - Fraction(axis < 2, 2))) for k in faces]
    box, grid = np.array([[0, 0, 0, side, side, side, 0.0]]), tuple(n if a == axis else 1 for a in range(3))
    y = ops.roi_aware_pooling_3d(np.ones((len(faces), 1)), points, box, grid)
    assert np.flatnonzero(y.array).tolist() == faces


def test_points_on_any_floor_and_ceiling_are_inside(ops, rng):
    floors, heights, numbers = rng.normal(size=50), rng.random(50), np.arange(50)
    boxes = np.column_stack([3 * numbers, 0 * numbers, floors, np.ones((50, 2)), heights, 0 * numbers])
    points = np.column_stack([np.tile(3.0 * numbers, 2), np.zeros(100), np.r_[floors, floors + heights]])
    assert ops.roi_aware_pooling_3d(np.ones((100, 1)), points, boxes, (1, 1, 2)).array.all()


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_the_nearest_cell_of_a_place_halfway_between_two(padding_mode, align_corners, ops):
    values = np.arange(-160, 161) / 32
    grid = np.stack([values, 0 * values], -1)[None, None]
    for size in (6, 8, 29, 49):
        expected = []
        for value in map(Fraction, values):
            while padding_mode == "reflection" and abs(value) > 1:
                value = (2 if value > 0 else -2) - value
            cell = round((value + 1) * (size - align_corners) / 2 - Fraction(not align_corners, 2))
            cell = cell if padding_mode == "zeros" else min(max(cell, 0), size - 1)
            expected.append(cell + 1 if 0 <= cell < size else 0)
        ramp = np.arange(1.0, size + 1).reshape(1, 1, 1, size)
        y = ops.grid_sample(ramp, grid, "nearest", padding_mode, align_corners)
        assert y.array.ravel().tolist() == expected


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_an_infinite_grid_on_an_axis_of_one_cell(mode, padding_mode, align_corners, ops):
    x = Variable(np.array([3.0, 5, 9]).reshape(1, 1, 1, 3))
    grid = Variable(np.array([[[[0, value] for value in (np.inf, -np.inf, 1e30, -1.7e308, np.nan)]]]))
    y = ops.grid_sample(x, grid, mode, padding_mode, align_corners)
    reads = align_corners or padding_mode != "zeros"
    np.testing.assert_array_equal(y.array.ravel(), [5 * reads] * 4 + [np.nan])
    gx, g_grid = grad([y], [x, grid])
    assert gx.array.ravel().tolist() == [0, 4 * reads, 0]
    assert np.isfinite(g_grid.array).all() and not g_grid.array[..., 1].any()


def test_a_huge_grid_has_a_reflection(ops):
    grid = np.array([[[[value, 0] for value in (0, 4e15, 1e30, -1.7e308)]]])
    y = ops.grid_sample(np.arange(7.0).reshape(1, 1, 1, 7), grid, padding_mode="reflection")
    assert y.array.ravel().tolist() == [3] * 4


def test_a_float32_mean_of_many_samples_is_accurate(ops):
    x, box, first = np.full((1, 2, 160, 160), 0.7, "f"), np.array([[1.0, 1, 158, 158]]), FIRST[:1]
    cube = np.array([[0, 0, 0, 1, 1, 1, 0]])
    for y in [
        ops.roi_rotated_align_2d(x, np.array([[80, 80, 150, 150, 0.01]]), first, 1, 1),
        ops.ps_roi_average_pooling_2d(x, box, first, 1, 1, 1),
        ops.roi_aware_pooling_3d(x.reshape(-1, 2), np.zeros((160**2, 3)), cube, 1, mode="avg"),
    ]:
        assert_allclose(y, np.full(y.shape, 0.7), 0, 4e-6)


def test_a_float32_gradient_from_many_samples_is_accurate(ops):
    x = Variable(np.ones((1, 1, 2, 2), "f"))
    y = ops.grid_sample(x, np.zeros((1, 150, 150, 2), "f"))
    (gx,) = grad([y], [x], [np.full(y.shape, 0.7, "f")])
    assert_allclose(gx, np.full(x.shape, 0.7 * 150**2 / 4), 0, 4e-6)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_nms_ranks_integer_scores_that_float64_cannot_tell_apart(dtype, ops):
    boxes, scores = np.tile([0.0, 0, 1, 1], (4, 1)), np.array([2**60, 2**60 + 1, 0, 2**60 + 1], dtype)
    assert ops.nms(boxes, scores, 1).tolist() == [1, 3, 0, 2]
