"""Precision, recall and count error at a score threshold, and the choice of that threshold."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ..model.boxes import Array
from ..model.network import MIN_SCORE
from .coco_metrics import Results

THRESHOLDS = [n / 100 for n in range(5, 100, 5)]


class Matched(NamedTuple):
    """One image's detections, each marked correct or not. Those on crowd regions are left out."""

    scores: Array
    correct: Array
    true_count: int


def match(results: Results, truth: list[dict[str, Any]]) -> Matched:
    """Greedy matching, best score first, to labelled objects of the same class at a mask IoU of 0.5."""
    crowd = np.array([bool(row.get("iscrowd")) for row in truth], bool)
    overlaps = np.zeros((len(results), len(truth)))
    if results and truth:
        predicted, labelled = ([row["segmentation"] for row in rows] for rows in (results, truth))
        overlaps = rle.iou(predicted, labelled, crowd.astype(int).tolist())
    classes = np.array([str(row["category_id"]) for row in truth], str)
    unmatched, scores, correct = ~crowd, [], []
    for result, row in zip(results, overlaps):
        near = (row >= 0.5) & (classes == str(result["category_id"]))
        if hit := (near & unmatched).any():
            unmatched[np.argmax(row * (near & unmatched))] = False
        if hit or not (near & crowd).any():
            scores.append(result["score"])
            correct.append(hit)
    return Matched(np.array(scores), np.array(correct, bool), int((~crowd).sum()))


def score(images: list[Matched], min_score: float) -> dict[str, float]:
    """Precision, recall, F1 and the count error, in percent, and the objects found and labelled."""
    found = np.array([(image.scores >= min_score).sum() for image in images])
    true = np.array([image.true_count for image in images])
    correct = sum(int(image.correct[image.scores >= min_score].sum()) for image in images)
    all_found, all_true = int(found.sum()), int(true.sum())
    return {
        "min_score": min_score,
        "precision": 100 * correct / max(all_found, 1),
        "recall": 100 * correct / max(all_true, 1),
        "f1": 200 * correct / max(all_found + all_true, 1),
        "count_error": 100 * int(np.abs(found - true).sum()) / max(all_true, 1),
        "found": all_found,
        "labelled": all_true,
    }


def best_threshold(images: list[Matched]) -> float:
    """The threshold with the highest F1 minus count error. Ties go to the one nearest to the default.

    F1 alone prefers missing an uncertain object to a false positive, and so counts too few.
    """

    def priority(threshold: float) -> tuple[float, float]:
        scores = score(images, threshold)
        return scores["f1"] - scores["count_error"], -abs(threshold - MIN_SCORE)

    return max(THRESHOLDS, key=priority)
