"""Boxes, anchors, targets and pasting, against literal values and Pillow."""

import numpy as np
import pytest
from PIL import Image

from minigrad.detection.data.scenes import Example, Patch
from minigrad.detection.model import boxes, targets
from minigrad.detection.model.inference import paste
from minigrad.detection.model.proposals import make_anchors, propose
from minigrad.testing import assert_allclose


def truth(*rows):
    return Example(None, None, np.array(rows, np.float32), np.ones(len(rows), int))


def test_iou_and_box_codes():
    a, b = np.array([[0.0, 0, 2, 4]]), np.array([[1.0, 2, 5, 4], [9, 9, 10, 10]])
    assert_allclose(boxes.iou(a, b), [[2 / 14, 0]])
    codes = boxes.encode(a, b[:1])
    assert_allclose(codes, [[1, 0.25, np.log(2), np.log(0.5)]])
    assert_allclose(boxes.decode(a, codes), b[:1])
    assert_allclose(boxes.sizes(boxes.decode(a, np.full((1, 4), 1e3))), [[125, 250]])


def test_anchors_run_by_row_column_and_ratio():
    fine, coarse = make_anchors((32, 64), [(2, 4), (1, 2)], (32, 64))
    assert fine[:3].tolist() == [[-11, -23, 11, 23], [-16, -16, 16, 16], [-23, -11, 23, 11]]
    assert fine[(1 * 4 + 2) * 3 + 1].tolist() == [0, 16, 32, 48]
    assert coarse[4].tolist() == [-32, 0, 32, 64]


def test_proposals_are_clipped_and_suppressed_within_each_level():
    level = np.array(
        [[0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 50, 50], [60, 60, 70, 70], [0, 20, 5, 25]], "f"
    )
    logits = np.array([3, 4, 1, 9, 0, 2], "f")
    found = propose([level, level[:1]], logits, np.zeros((6, 4), "f"), (30, 40), per_level=4, total=9)
    assert found.tolist() == [[0, 0, 10, 11], [0, 0, 10, 10], [20, 20, 30, 40]]


def test_anchor_labels(rng):
    # IoUs with the first object: 1, 0.8, 0.5, 0.2. The second object has only a poor anchor.
    anchors = np.array([[0, 0, 10, n] for n in (10, 8, 5, 2)] + [[50, 50, 60, 60]], np.float32)
    sampled = targets.sample_anchors(anchors, truth([0, 0, 10, 10], [50, 50, 52, 52]), rng)
    assert dict(zip(sampled.positives, sampled.objects)) == {0: 0, 1: 0, 4: 1}
    assert sampled.negatives.tolist() == [3]


def test_boxes_in_a_crowd_are_not_background(rng):
    crowd = np.zeros((40, 40), bool)
    crowd[:20] = True
    example = Example(None, None, np.float32([[0, 0, 10, 10]]), np.ones(1, int), crowd)
    # The object, then boxes of which all, 0.6, 0.4 and none is in the crowd.
    rois = np.float32([[0, 0, 10, 10], [-9, 30, 9, 49], [14, 0, 24, 10], [16, 0, 26, 10], [30, 0, 40, 10]])
    for sampled in (
        targets.sample_anchors(rois, example, rng),
        targets.sample_proposals(rois, example, 9, rng),
    ):
        assert (sampled.positives.tolist(), sorted(sampled.negatives)) == ([0], [3, 4])


def test_at_most_a_quarter_of_the_boxes_are_positive(rng):
    proposals = np.repeat(np.array([[0, 0, 10, 5], [0, 0, 10, 4]], np.float32), 50, axis=0)
    sampled = targets.sample_proposals(proposals, truth([0, 0, 10, 10]), 16, rng)
    assert (len(set(sampled.positives)), len(set(sampled.negatives))) == (4, 12)
    assert sampled.positives.max() < 50 <= sampled.negatives.min()


def test_an_aligned_target_pastes_back_to_its_mask():
    y, x = np.indices((40, 50))
    mask = (y >= 5) & (x >= 9) & (2 * y + x < 45)
    (box,) = boxes.from_masks(mask[None])
    assert box.tolist() == [5, 9, 18, 35]
    (target,) = targets.mask_targets(np.stack([~mask, mask]), np.array([1]), box[None], 28, aligned=True)
    np.testing.assert_array_equal(paste(target, box, (40, 50), aligned=True).window(0, 0, 40, 50), mask)


def test_unaligned_pasting_resizes_to_whole_pixels(rng):
    mask = rng.uniform(size=(4, 4)).astype(np.float32)
    # With its border the box is (-3, 0.5, 21, 30.5), which covers pixels -3 to 21 and 0 to 30.
    resized = Image.fromarray(np.pad(mask, 1)).resize((31, 25), Image.Resampling.BILINEAR)
    patch = paste(mask, np.array([1, 5.5, 17, 25.5]), (40, 28), aligned=False)
    assert (patch.top, patch.left) == (0, 0)
    np.testing.assert_array_equal(patch.pixels, np.asarray(resized)[3:, :28] > 0.5)


@pytest.mark.parametrize("top", range(0, 12, 2))
@pytest.mark.parametrize("left", range(0, 12, 3))
def test_a_window_of_a_patch(top, left, rng):
    mask = np.pad(rng.uniform(size=(4, 5)) > 0.3, [(4, 9), (5, 9)])
    np.testing.assert_array_equal(
        Patch.of(mask).window(top, left, 3, 4), mask[top : top + 3, left : left + 4]
    )
