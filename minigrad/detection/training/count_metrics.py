"""How well objects are counted at a threshold of the score, and which threshold does it best."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ..model.boxes import Array
from ..model.network import MIN_SCORE
from .coco_metrics import Results

THRESHOLDS = [n / 100 for n in range(5, 100, 5)]


class Matched(NamedTuple):
    """One image's distinct detections, but for those on crowds."""

    scores: Array
    right: Array
    true_count: int


def match(results: Results, truth: list[dict[str, Any]]) -> Matched:
    """Best first, each takes the free object of its class that it overlaps most, with a mask IoU of 0.5."""
    crowd = np.array([bool(row.get("iscrowd")) for row in truth], bool)
    overlaps = np.zeros((len(results), len(truth)))
    if results and truth:
        ours, theirs = ([row["segmentation"] for row in rows] for rows in (results, truth))
        overlaps = rle.iou(ours, theirs, crowd.astype(int).tolist())
    classes = np.array([str(row["category_id"]) for row in truth], str)
    free, scores, right = ~crowd, [], []
    for result, row in zip(results, overlaps):
        near = (row >= 0.5) & (classes == str(result["category_id"]))
        if hit := (near & free).any():
            free[np.argmax(row * (near & free))] = False
        if hit or not (near & crowd).any():
            scores.append(result["score"])
            right.append(hit)
    return Matched(np.array(scores), np.array(right, bool), int((~crowd).sum()))


def score(images: list[Matched], min_score: float) -> dict[str, float]:
    """Precision, recall, F1 and the count error, in percent, and the objects found and labelled."""
    found = np.array([(image.scores >= min_score).sum() for image in images])
    true = np.array([image.true_count for image in images])
    right = sum(int(image.right[image.scores >= min_score].sum()) for image in images)
    all_found, all_true = int(found.sum()), int(true.sum())
    return {
        "min_score": min_score,
        "precision": 100 * right / max(all_found, 1),
        "recall": 100 * right / max(all_true, 1),
        "f1": 200 * right / max(all_found + all_true, 1),
        "count_error": 100 * int(np.abs(found - true).sum()) / max(all_true, 1),
        "found": all_found,
        "labelled": all_true,
    }


def best_threshold(images: list[Matched]) -> float:
    """That of the best F1 less the count error, and of equals the one nearest to the default.

    F1 alone would rather miss a doubtful object than risk a wrong one, and so counts too few.
    """

    def merit(threshold: float) -> tuple[float, float]:
        scores = score(images, threshold)
        return scores["f1"] - scores["count_error"], -abs(threshold - MIN_SCORE)

    return max(THRESHOLDS, key=merit)
