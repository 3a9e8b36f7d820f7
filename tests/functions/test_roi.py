"""The RoI ops on extreme and invalid boxes and values."""

import numpy as np
import pytest
from minigrad.cuda import to_cpu

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, grad
from minigrad.testing import assert_allclose

from ..op_table.roi import BOXES, FIVE, IMAGES, SMOOTH, X, align, max_align
from ..op_table.row import normal
from ..transfer import through
from .allocations import with_peak

FIRST = np.zeros(1, int)


def test_no_boxes_pass_through_a_whole_head(implementation, device):
    layers = (
        L.Convolution2D(4, 3, pad=1),
        L.BatchNormalization(4),
        L.GroupNormalization(2),
        L.Deconvolution2D(2, 2, stride=2),
        L.Linear(5),
    )
    head, x = minigrad.ChainList(*layers).to_device(device), Variable(device.send(X.astype(np.float32)))
    rois, images = device.send([BOXES[:0], IMAGES[:0]])
    h = F.roi_pyramid_align_2d([x, x[:, :, ::2, ::2]], rois, images, 3, [1, 0.5])
    for layer in layers:
        h = F.relu(layer(h))
    loss = F.softmax_cross_entropy(h, images)
    loss.backward()
    assert (h.shape, layers[-1].W.shape, loss.item()) == ((0, 5), (5, 72), 0)
    for leaf in (x, *head.params()):
        assert leaf.grad.shape == leaf.shape and not to_cpu(leaf.grad).any()


def test_a_huge_box_costs_only_the_map(ops):
    def pooled(reach):
        return ops.roi_average_align_2d(X, np.array([[-reach, -reach, reach, reach]]), FIRST, 1, 1).array

    # The samples of both boxes fall on the same half-cells, so their sums over the map are equal.
    expected = align(X, np.array([[-20, -20, 20, 20]]), FIRST, 1, 1) * 40**2
    pooled(20.0)
    actual, peak = with_peak(pooled, 2.0**40)
    assert_allclose(actual * (2 * 2.0**40) ** 2, expected, 1e-10, 0)
    assert peak < 100_000


@pytest.mark.parametrize("ratio", [None, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_the_largest_finite_boxes(ratio, aligned, ops):
    big, x = np.finfo(float).max, Variable(X)
    rois = np.array([[-big, -big, big, big], [big, big, -big, -big], [0, 0, big, big]])
    y = ops.roi_pyramid_align_2d([x, x], rois, IMAGES[:3], 2, [4, 2], ratio, aligned=aligned)
    assert_allclose(y, 0, 1e-100)
    assert_allclose(grad([y], [x])[0], 0, 1e-100)


def test_without_value_checks_a_bad_row_is_zero_and_harms_no_other(ops):
    rois, images, x = np.tile(BOXES[0], (6, 1)), np.array([1, 7000, -1, 0, 0, np.nan]), Variable(X)
    rois[3, 2], rois[4, 0] = np.nan, -np.inf
    with minigrad.using_config("check_values", False):
        y = ops.roi_pyramid_align_2d([x, x], rois, images, 2, [1, 1])
    alone = ops.roi_average_align_2d(x, rois[:1], images[:1], 2, 1)
    assert not y.array[1:].any()
    assert_allclose(y[:1], alone)
    assert_allclose(grad([y], [x])[0], grad([alone], [x])[0])


@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_a_bad_value_reaches_only_the_bins_and_cells_that_weight_it(bad_value, ops):
    def both_ways(pixel):
        x = Variable(np.zeros_like(X))
        x.array[0, 1, 5, 3] = pixel
        y = ops.roi_average_align_2d(x, BOXES, 0 * IMAGES, 4, 1, 2)
        gy = np.zeros(y.shape)
        gy[0, 1, 2, 1] = pixel
        return y.array, grad([y], [x], [gy])[0].array

    for shares, actual in zip(both_ways(1), both_ways(bad_value)):
        assert shares.any()
        np.testing.assert_array_equal(actual, np.where(shares != 0, bad_value, 0))


def test_boxes_get_no_gradient_and_may_be_refilled_before_the_backward():
    x, rois = Variable(X), Variable(BOXES.copy())
    y = F.roi_average_align_2d(x, rois, IMAGES, 2, 1)
    expected, none = grad([y], [x, rois])
    rois.array[:] = 0
    assert none is None
    assert_allclose(grad([y], [x])[0], expected, 0, 0)


def test_a_second_derivative_through_one_level_of_a_pyramid():
    def first_level_gradient(gy):
        xs = [Variable(X), Variable(X)]
        y = F.roi_pyramid_align_2d(xs, BOXES, IMAGES, 2, [1, 1], levels=np.arange(9) % 2)
        return grad([y], xs[:1], [gy], enable_double_backprop=True)

    minigrad.gradient_check.check_gradients(first_level_gradient, np.ones((9, 3, 2, 2)), order=2)


def test_one_huge_box_does_not_raise_the_cost_of_the_others():
    x, rois = np.ones((1, 1, 512, 512), np.float32), np.tile([10.0, 10, 20, 20], (2000, 1))
    rois[7] = 0, 0, 1e6, 1e6
    with minigrad.using_config("cpu_kernels", "numpy"):
        y, peak = with_peak(F.roi_average_align_2d, x, rois, np.zeros(2000, int), 14, 1)
    assert peak < 10 * y.array.nbytes
    assert_allclose(np.delete(y.array, 7, axis=0), 1)
    assert_allclose(y.array[7].sum(), (512.5 / (1e6 / 14)) ** 2, 0, 1e-2)


@pytest.fixture(params=["align", "max_align", "precise", "average", "max", "volume"])
def pool(request, ops):
    """Each op as a function of a map, y-first boxes, their images and a size. It gives 0 off the map."""

    def volume(x, rois, images, size):
        rois = F.concat([0 * rois[:, :1], rois[:, :2], 0 * rois[:, :1] + 1, rois[:, 2:]])
        y = ops.roi_average_align_3d(x[:, :, None], rois, images, (1, size, size), 1, box_grad=True)
        return y[:, :, 0]

    return {
        "align": lambda *arguments: ops.roi_average_align_2d(*arguments, 1, box_grad=True),
        "max_align": lambda *arguments: ops.roi_max_align_2d(*arguments, 1, empty=0),
        "precise": lambda *arguments: ops.roi_precise_pooling_2d(*arguments, 1),
        "average": lambda *arguments: ops.roi_average_pooling_2d(*arguments, 1),
        "max": lambda *arguments: ops.roi_max_pooling_2d(*arguments, 1, empty=0),
        "volume": volume,
    }[request.param]


def with_gradients(pool, x, rois, images, size=2):
    leaves = [Variable(x), Variable(rois)]
    y = pool(*leaves, images, size)
    return [v.array for v in (y, *grad([y], leaves, unused="zeros"))]


def test_every_op_ignores_bad_rows_without_value_checks(pool):
    rois, images = np.tile(SMOOTH[0], (6, 1)), np.array([1, 7000, -1, 0, 0, np.nan])
    rois[3, 2], rois[4, 0] = np.nan, -np.inf
    with minigrad.using_config("check_values", False), np.errstate(invalid="ignore"):
        y, gx, g_rois = with_gradients(pool, X, rois, images)
    assert not y[1:].any() and not g_rois[1:].any()
    for actual, alone in zip((y[:1], gx, g_rois[:1]), with_gradients(pool, X, rois[:1], images[:1])):
        assert_allclose(actual, alone, 1e-12, 0)


def test_every_op_takes_huge_and_degenerate_boxes_at_the_cost_of_the_map(pool):
    big = np.finfo(float).max
    huge = [[-big, -big, big, big], [big, big, -big, -big], [-1e12, -1e12, 1e12, 1e12]]
    rois = np.array([*huge, [3, 3, 3, 3], [0, 0, 1e-300, 1e-300]])
    with_gradients(pool, X, rois, IMAGES[:5], 3)
    results, peak = with_peak(with_gradients, pool, X, rois, IMAGES[:5], 3)
    assert all(np.isfinite(result).all() for result in results) and peak < 1_000_000


@pytest.mark.parametrize("reach", [1e3, 2.0**40])
def test_the_values_of_a_box_far_larger_than_the_map(reach, ops):
    arguments = X, np.array([[-reach, -reach, reach, reach]]), FIRST, 1, 1
    assert_allclose(ops.roi_precise_pooling_2d(*arguments).array.ravel() * (2 * reach) ** 2, X[0].sum((1, 2)))
    assert_allclose(ops.roi_average_pooling_2d(*arguments).array.ravel(), X[0].mean((1, 2)))
    assert_allclose(ops.roi_max_pooling_2d(*arguments).array.ravel(), X[0].max((1, 2)))
    expected = max_align(X, np.array([[-20, -20, 20, 20]]), FIRST, 1, 1)
    assert_allclose(ops.roi_max_align_2d(*arguments), expected)


def test_a_nan_pixel_stays_out_of_every_box_that_does_not_touch_it(pool):
    x, rois = X.copy(), np.array([[3.2, 1.1, 7.7, 5.4], [9.1, 0.3, 16.2, 7.6], [0.2, 5.6, 8.3, 8.1]])
    clean = with_gradients(pool, x, rois, 0 * IMAGES[:3])
    x[0, 1, 5, 3] = np.nan
    y, gx, g_rois = with_gradients(pool, x, rois, 0 * IMAGES[:3])
    assert np.isnan(y).any(axis=(2, 3)).tolist() == [[False, True, False], [False] * 3, [False] * 3]
    assert_allclose(y[1:], clean[0][1:], 1e-12, 0)
    assert_allclose(g_rois[1:], clean[2][1:], 1e-12, 0)
    assert np.isfinite(gx).all()


def test_float16_features_with_float32_boxes_far_from_the_origin(pool):
    # In float16, these corners would be off by whole cells.
    x, rois = normal(1, 2, 3, 3010).astype(np.float16), np.array([[0.3, 3002.6, 1.9, 3006.7]], np.float32)
    narrow = with_gradients(pool, x, rois, FIRST)
    wide = with_gradients(pool, x.astype(float), rois.astype(float), FIRST)
    assert [result.dtype for result in narrow] == [np.float16, np.float16, np.float32]
    for actual, expected in zip(narrow, wide):
        assert_allclose(actual, expected, 2e-3, 2e-3)


@pytest.mark.parametrize("name", ["roi_max_align_2d", "roi_max_pooling_2d"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_ties_go_to_the_first_and_a_bin_off_the_map_is_minus_infinity(name, dtype, ops):
    x = Variable(np.full((1, 2, 8, 8), 0.1, dtype))
    x.array[0, 1] = -np.inf
    y = getattr(ops, name)(x, np.array([[0.9, 1.9, 4.5, 5.5], [20, 20, 25, 25]]), np.zeros(2, int), 1, 1)
    np.testing.assert_array_equal(y.array.ravel(), np.array([0.1, -np.inf, -np.inf, -np.inf], dtype))
    first = np.zeros((8, 8))
    # The first cell is (1, 2), and the first sample is at (1.35, 2.35).
    first[1:3, 2:4] = np.outer(*[[0.65, 0.35] if "align" in name else [1, 0]] * 2)
    assert_allclose(grad([y], [x])[0], [[first, first]], 1e-3)


def test_seven_bins_over_29_cells_reach_past_the_box_only_as_torchvisions_do(ops, device):
    ramp, rois = np.arange(40.0).reshape(1, 1, 1, 40), np.array([[0, 0, 0, 28, 0]])
    roi_pool = through(device, minigrad.compat.torchvision.roi_pool)
    for dtype, torchvisions in [("float16", 28), ("float32", 28), ("float64", 29)]:
        assert ops.roi_pooling_2d(ramp.astype(dtype), rois, 1, 7, 1).array.max() == 28
        assert roi_pool(ramp.astype(dtype), rois, (1, 7)).array.max() == torchvisions


def test_the_older_call_by_position():
    expected = F.roi_average_align_2d(X, BOXES, IMAGES, (2, 3), 0.5)
    assert_allclose(F.roi_average_align_2d(X, FIVE, 2, 3, 0.5, 0), expected, 0, 0)
    assert_allclose(F.roi_average_align_2d(X, FIVE, 2, outw=3, spatial_scale=0.5), expected, 0, 0)
