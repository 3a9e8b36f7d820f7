"""Non-maximum suppression."""

import numpy as np
import pytest

import minigrad.functions as F
from minigrad import Variable

from ..op_table.roi import random_boxes, with_row

BOXES = np.ones((2, 4))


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
        ({"boxes": with_row(BOXES, (1, 1), np.nan)}, ValueError, "boxes must be finite, got .* in row 1"),
        ({"boxes": np.ones((2, 5))}, ValueError, r"boxes must be \(R, 4\)"),
        ({"scores": np.ones(3)}, ValueError, r"scores must have shape \(2,\), got \(3,\)"),
        ({"threshold": 50}, ValueError, r"threshold must be finite and in \[0, 1\], got 50"),
        ({"groups": np.ones(2)}, TypeError, "groups must hold integers, got float64"),
    ],
)
def test_nms_refuses_bad_input(changes, error, pattern):
    with pytest.raises(error, match=f"nms: {pattern}"):
        F.nms(**{"boxes": BOXES, "scores": np.ones(2), "threshold": 0.5} | changes)
