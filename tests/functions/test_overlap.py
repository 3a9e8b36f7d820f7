"""Rotated IoU where clipping polygons goes wrong, and rotated NMS."""

import math

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.compat import mmcv, torchvision
from minigrad.testing import assert_allclose

from ..op_table.overlap import CORNERS, A, random_rotated, rotated_iou
from ..op_table.roi import random_boxes, with_row
from ..op_table.row import labels, normal

PAIRS = {
    "identical": ([3, 4, 2, 5, 0.7], [3, 4, 2, 5, 0.7], 1),
    "the same, with its sides swapped": ([3, 4, 2, 5, 0.7], [3, 4, 5, 2, 0.7 + math.pi / 2], 1),
    "rotated very slightly": ([3, 4, 2, 5, 0.7], [3, 4, 2, 5, 0.7 + 1e-15], 1),
    "three shared edges": ([0, 0, 2, 4, 0], [0, 1, 2, 2, math.pi], 0.5),
    "side by side": ([0, 0, 2, 4, 0], [0, 4, 2, 4, 0], 0),
    "corner to corner": ([0, 0, 2, 2, 0], [2, 2, 2, 2, 0], 0),
    "one inside the other": ([0, 0, 8, 8, 0.2], [1, 1, 1, 2, 1.1], 2 / 64),
    "an octagon": ([0, 0, 2, 2, 0], [0, 0, 2, 2, math.pi / 4], math.sqrt(0.5)),
    "a side of 0": ([0, 0, 0, 2, 0.3], [0, 0, 2, 2, 0], 0),
    "two points": ([1, 1, 0, 0, 0], [1, 1, 0, 0, 0], 0),
    "two negative sides": ([0, 0, -2, -2, 0], [0, 0, 3, 3, 0], 0),
    "huge": ([0, 0, 1e300, 1e300, 1], [0, 0, 1e300, 1e300, 1], 1),
}


def test_degenerate_pairs(ops):
    first, second, expected = (np.array(column, float) for column in zip(*PAIRS.values()))
    for a, b in ((first, second), (second, first)):
        boxes = [Variable(a), Variable(b)]
        iou = ops.rotated_box_iou(*boxes, paired=True)
        assert_allclose(iou, expected, 1e-14, 0)
        assert not iou.array[expected == 0].any() and iou.array.max() <= 1
        assert all(abs(g.array).max() < 2 for g in grad([iou], boxes))


def test_centres_far_from_the_origin_in_float32(ops):
    a, b = ((random_rotated(6, 1, salt) + np.array([1e5, -1e5, 0, 0, 0])).astype("f") for salt in (0, 1))
    assert_allclose(ops.rotated_box_iou(a, b), rotated_iou(a, b), 1e-7, 0)


@pytest.mark.parametrize(("name", "boxes"), [("box_iou", CORNERS), ("rotated_box_iou", A)])
def test_a_box_on_its_target_gets_no_gradient(name, boxes, ops):
    x = Variable(boxes)
    assert_allclose(grad([getattr(ops, name)(x, boxes, paired=True)], [x])[0], 0 * boxes, 1e-14)


@pytest.mark.parametrize(("name", "boxes"), [("box_iou", CORNERS), ("rotated_box_iou", A)])
def test_boxes_that_are_apart_stop_an_infinite_gradient(name, boxes, ops):
    """The loss -log(IoU) has such a gradient."""
    xs = [Variable(boxes), Variable(boxes + 100)]
    with np.errstate(invalid="ignore"):
        gradients = grad([getattr(ops, name)(*xs, paired=True)], xs, [np.full(3, -np.inf)])
    assert not any(g.array.any() for g in gradients)


def test_four_corners_in_one_place_get_no_gradient():
    """The rows of zeros that pad a batch are such boxes."""
    x = Variable(np.zeros((1, 8)))
    assert not grad([torchvision.box_iou(x, x, "xyxyxyxy")], [x])[0].array.any()


def test_whole_numbers_give_float32_and_a_bad_row_overlaps_nothing(ops):
    iou = ops.box_iou(np.array([[0, 0, 2, 2]]), np.array([[0, 0, 2, 1], [5, 5, 5, 5]], np.uint8))
    assert (iou.dtype, iou.array.tolist()) == (np.float32, [[0.5, 0]])
    with minigrad.using_config("check_values", False):
        iou = ops.rotated_box_iou(with_row(A, (1, 0), np.nan), A).array
    assert_allclose(iou, with_row(rotated_iou(A, A), 1, 0), 1e-12)


@pytest.mark.parametrize(("threshold", "grouped"), [(0, False), (0.3, True), (1, False)])
def test_rotated_nms(threshold, grouped, ops):
    boxes, scores = np.tile(random_rotated(35, 5), (2, 1)), with_row(normal(70).round(1), 7, np.nan)
    groups, iou, kept = labels(3, 70) * grouped, F.rotated_box_iou(boxes, boxes).array, []
    for i in np.argsort(-scores, kind="stable"):
        kept += [i] * all(iou[k, i] <= threshold or groups[k] != groups[i] for k in kept)
    found = ops.rotated_nms(boxes, scores, threshold, groups=groups if grouped else None)
    assert (found.dtype, found.tolist()) == (np.int64, kept)
    assert ops.rotated_nms(boxes[:0], scores[:0], threshold).shape == (0,)


def test_the_peers_suppress_within_labels():
    boxes, scores, groups = random_boxes(30, 9, 9), normal(30), labels(2, 30)
    expected = F.nms(boxes, scores, 0.2, groups=groups)
    assert torchvision.batched_nms(boxes, scores, groups, 0.2).tolist() == expected.tolist()
    twice = np.tile([[1.0, 2, 3, 4, 5]], (3, 1))
    dets, kept = mmcv.nms_rotated(twice, np.array([1.0, 3, 2]), 0.5, np.array([0, 1, 1]))
    assert (dets.tolist(), kept.tolist()) == ([[1, 2, 3, 4, 5, 3], [1, 2, 3, 4, 5, 1]], [1, 0])


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "pattern"),
    [
        (CORNERS, normal(3), 0.5, r"boxes must be \(R, 5\) as \(cy, cx, h, w, angle\)"),
        (with_row(A, (2, 4), np.inf), normal(3), 0.5, "boxes must be finite, got .* in row 2"),
        (A, normal(2), 0.5, r"scores must have shape \(3,\)"),
        (A, normal(3), 1.5, r"threshold must be finite and in \[0, 1\]"),
    ],
)
def test_bad_input_to_rotated_nms(boxes, scores, threshold, pattern):
    with pytest.raises(ValueError, match=f"^rotated_nms: {pattern}"):
        F.rotated_nms(boxes, scores, threshold)
