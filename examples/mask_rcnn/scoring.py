"""COCO results and average precision."""

import contextlib
import copy
import io
from typing import Any

from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .coco import encode
from .inference import Detection

Results = list[dict[str, Any]]


def as_results(detections: list[list[Detection]], truth: dict[str, Any]) -> Results:
    """Each image's detections in COCO's results format, under the ids of `truth`."""
    results = []
    for image, found in zip(truth["images"], detections):
        for box, label, score, mask in found:
            y1, x1, y2, x2 = box.tolist()
            results.append(
                {
                    "image_id": image["id"],
                    "category_id": truth["categories"][label - 1]["id"],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": score,
                    "segmentation": encode(mask, (image["height"], image["width"])),
                }
            )
    return results


def score(results: Results, truth: dict[str, Any], detections_per_image: int) -> dict[str, float]:
    """Mask AP, mask AP50 and box AP, from 0 to 100."""
    if not results:
        return {"mask_ap": 0.0, "mask_ap50": 0.0, "box_ap": 0.0}
    masks, boxes = (_precision(results, truth, kind, detections_per_image) for kind in ("segm", "bbox"))
    return {"mask_ap": _percent(masks), "mask_ap50": _percent(masks[0]), "box_ap": _percent(boxes)}


def _precision(results: Results, truth: dict[str, Any], kind: str, limit: int) -> Any:
    """Precision by (IoU threshold, recall, class). COCOeval's own summary is tied to 100 detections."""
    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO()
        reference.dataset = {"info": {}, **copy.deepcopy(truth)}
        # COCOeval takes an id of 0 to mean "no match", so objects are numbered anew from 1.
        for number, entry in enumerate(reference.dataset["annotations"], 1):
            mask = entry["segmentation"]
            entry.update(id=number, area=float(rle.area(mask)), bbox=rle.toBbox(mask).tolist())
            entry.setdefault("iscrowd", 0)
        reference.createIndex()
        evaluation = COCOeval(reference, reference.loadRes(copy.deepcopy(results)), kind)
        evaluation.params.maxDets = [limit]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, 0]


def _percent(precision: Any) -> float:
    # -1 marks a class that has no object in the validation set.
    return 100 * float(precision[precision >= 0].mean())
