"""COCO results and average precision."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.masks import encode
from ..model.inference import Detection

Results = list[dict[str, Any]]


def as_results(found: list[Detection], image: dict[str, Any], categories: list[dict[str, Any]]) -> Results:
    """One image's detections in COCO's results format, with names beside the ids."""
    results = []
    for box, label, score, mask in found:
        y1, x1, y2, x2 = box.tolist()
        results.append(
            {
                "image_id": image["id"],
                "file_name": image.get("file_name"),
                "category_id": categories[label - 1]["id"],
                "category_name": categories[label - 1]["name"],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
                "segmentation": encode(mask, (image["height"], image["width"])),
            }
        )
    return results


def score(results: Results, truth: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Mask AP, mask AP50 and box AP in percent: overall, and by class. A class with no object has None."""
    present = {str(row["category_id"]) for row in truth["annotations"] if not row.get("iscrowd")}
    masks, boxes = (
        _precision(results, truth, kind) if results else np.zeros((1, 1, len(truth["categories"])))
        for kind in ("segm", "bbox")
    )

    def average(classes: int | slice) -> dict[str, float]:
        tables = {"mask_ap": masks, "mask_ap50": masks[0], "box_ap": boxes}
        return {name: _percent(table[..., classes]) for name, table in tables.items()}

    rows = enumerate(truth["categories"])
    by_class = {row["name"]: average(i) if str(row["id"]) in present else None for i, row in rows}
    return average(slice(None)), by_class


def _precision(results: Results, truth: dict[str, Any], kind: str) -> Any:
    """Precision by (IoU threshold, recall, class). COCOeval's own summary is tied to 100 detections."""
    # COCOeval needs ids of one type, and takes an object's id of 0 to mean "no match". So all are made anew.
    images, categories = (
        {str(row["id"]): number for number, row in enumerate(truth[table], 1)}
        for table in ("images", "categories")
    )

    def renumbered(row: dict[str, Any]) -> dict[str, Any]:
        return row | {
            "image_id": images[str(row["image_id"])],
            "category_id": categories[str(row["category_id"])],
        }

    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO()
        reference.dataset = {
            "info": {},
            "images": [row | {"id": images[str(row["id"])]} for row in truth["images"]],
            "categories": [{"id": number} for number in categories.values()],
            "annotations": list(map(renumbered, truth["annotations"])),
        }
        for number, entry in enumerate(reference.dataset["annotations"], 1):
            mask = entry["segmentation"]
            entry.update(id=number, area=float(rle.area(mask)), bbox=rle.toBbox(mask).tolist())
            entry.setdefault("iscrowd", 0)
        reference.createIndex()
        evaluation = COCOeval(reference, reference.loadRes(list(map(renumbered, results))), kind)
        evaluation.params.maxDets = [len(results)]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, 0]


def _percent(precision: Any) -> float:
    # -1 marks a class that has no object in the validation set.
    return 100 * float(precision[precision >= 0].mean())
