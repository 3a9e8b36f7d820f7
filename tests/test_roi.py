"""RoIAlign on hostile boxes and values, and non-maximum suppression."""

import tracemalloc

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, grad
from minigrad.cuda import to_cpu
from minigrad.testing import assert_allclose

from .op_table.roi import BOXES, IMAGES, X, align, random_boxes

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
        return (
            ops.roi_average_align_2d(X, np.array([[-reach, -reach, reach, reach]]), FIRST, 1, 1).array
            * (2 * reach) ** 2
        )

    # The samples of both boxes fall on the same half-cells, so their sums over the map are equal.
    expected = align(X, np.array([[-20, -20, 20, 20]]), FIRST, 1, 1) * 40**2
    pooled(20.0)
    tracemalloc.start()
    actual = pooled(2.0**40)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(actual, expected, 1e-10, 0)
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


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_reaches_only_what_has_a_share_in_it(poison, ops):
    def both_ways(pixel):
        x = Variable(np.zeros_like(X))
        x.array[0, 1, 5, 3] = pixel
        y = ops.roi_average_align_2d(x, BOXES, 0 * IMAGES, 4, 1, 2)
        gy = np.zeros(y.shape)
        gy[0, 1, 2, 1] = pixel
        return y.array, grad([y], [x], [gy])[0].array

    for shares, poisoned in zip(both_ways(1), both_ways(poison)):
        assert shares.any()
        np.testing.assert_array_equal(poisoned, np.where(shares != 0, poison, 0))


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


def naive_nms(boxes, scores, threshold, groups):
    def iou(a, b):
        def area(y1, x1, y2, x2):
            return max(y2 - y1, 0) * max(x2 - x1, 0)

        shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return shared and shared / (area(*a) + area(*b) - shared)

    kept, boxes = [], boxes.tolist()
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if all(groups[i] != groups[j] or iou(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 1])
@pytest.mark.parametrize("classes", [1, 4])
def test_nms_matches_a_naive_loop(dtype, threshold, classes, rng, ops):
    # Areas overflow float16, and scores tie.
    boxes, scores = random_boxes(150, 900, 700).astype(dtype), rng.integers(40, size=150).astype(dtype)
    groups = rng.integers(classes, size=150) * 1000 - 5
    kept = ops.nms(Variable(boxes), scores, threshold, groups=groups if classes > 1 else None)
    assert (kept.dtype, kept.tolist()) == (np.int64, naive_nms(boxes, scores, threshold, groups))


def test_nms_edges(ops):
    half = np.array([[0, 0, 2, 2], [0, 0, 1, 2]])
    assert ops.nms(half, np.ones(2), 0.5).tolist() == [0, 1]
    assert ops.nms(half, np.ones(2), 0.4999).tolist() == [0]
    assert ops.nms(half, np.array([np.nan, -np.inf]), 0.4).tolist() == [1]
    assert ops.nms(np.ones((3, 4)), np.arange(3, dtype=np.uint8), 0).tolist() == [2, 1, 0]
    assert ops.nms(half[:0], np.ones(0), 0.5).tolist() == []


@pytest.mark.parametrize(
    ("changes", "error", "pattern"),
    [
        (
            {"boxes": np.array([[0, 0, 1, 1], [0, np.nan, 1, 1]])},
            ValueError,
            "boxes must be finite, got .* in row 1",
        ),
        ({"boxes": np.ones((2, 5))}, ValueError, r"boxes must be \(R, 4\)"),
        ({"scores": np.ones(3)}, ValueError, r"scores must have shape \(2,\), got \(3,\)"),
        ({"threshold": 50}, ValueError, r"threshold must be finite and in \[0, 1\], got 50"),
        ({"groups": np.ones(2)}, TypeError, "groups must hold integers, got float64"),
    ],
)
def test_nms_refuses_bad_input(changes, error, pattern):
    with pytest.raises(error, match=f"nms: {pattern}"):
        F.nms(**{"boxes": np.ones((2, 4)), "scores": np.ones(2), "threshold": 0.5} | changes)


def test_one_huge_box_does_not_raise_the_cost_of_the_others():
    x, rois = np.ones((1, 1, 512, 512), np.float32), np.tile([10.0, 10, 20, 20], (2000, 1))
    rois[7] = 0, 0, 1e6, 1e6
    with minigrad.using_config("cpu_kernels", "numpy"):
        tracemalloc.start()
        y = F.roi_average_align_2d(x, rois, np.zeros(2000, int), 14, 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 10 * y.array.nbytes
    assert_allclose(np.delete(y.array, 7, axis=0), 1)
    assert_allclose(y.array[7].sum(), (512.5 / (1e6 / 14)) ** 2, 0, 1e-2)
