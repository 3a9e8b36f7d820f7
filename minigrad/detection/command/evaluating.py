"""`evaluate`: the scores of a model on labelled images, and pictures of its predictions."""

import collections
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..data.listing import note_remarks
from ..data.scenes import Dataset
from ..model import counting
from ..model.inference import detect, hints
from ..model.network import MaskRCNN
from ..training import coco_metrics, count_metrics
from . import outputs, pictures

PICTURED_IMAGES = 12
OPTIMISM_NOTE = "That score was chosen on these images: precision, recall, F1 and count error are optimistic."


def validate(
    model: MaskRCNN,
    dataset: Dataset,
    out: Path | None = None,
    *,
    scale: float | None = None,
    choose_min_score: bool = False,
) -> dict[str, Any]:
    """The model's scores on `dataset`. With `out`, the detections and a picture are written there."""
    truth, panels, matched = dataset.annotations(), [], []
    results: coco_metrics.Results = []
    by_image = collections.defaultdict(list)
    for row in truth["annotations"]:
        by_image[row["image_id"]].append(row)
    remarks = []
    for index, image_info in enumerate(tqdm(truth["images"], "validating", unit="image", disable=None)):
        image = dataset.image(index)
        found = detect(model, image, scale)
        rows = dict(zip(map(id, found), coco_metrics.as_results(found, image_info, truth["categories"])))
        results += rows.values()
        # A worse mask never drops a better one, so one pass is enough for every threshold.
        kept, _ = counting.remove_duplicates(found, image.shape[:2])
        kept_rows = [rows[id(detection)] for detection in kept]
        matched.append(count_metrics.match(kept_rows, by_image[image_info["id"]]))
        counted = sum(detection.score >= model.min_score for detection in kept)
        remarks.append((image_info.get("file_name"), hints(model, image.shape[:2], scale, counted)))
        if out and index < PICTURED_IMAGES:
            panels.append(pictures.panel(image, kept, 512, 0))
    if choose_min_score:
        model.record(min_score=count_metrics.best_threshold(matched))
    else:
        note_remarks(remarks)
    if out:
        outputs.write_json(out / outputs.DETECTIONS, results)
        panels = [panel.above(model.min_score) for panel in panels]
        title = f"Validation images: objects that score at least {model.min_score:g}"
        pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)
    overall, by_class = coco_metrics.score(results, truth)
    return overall | count_metrics.score(matched, model.min_score) | {"classes": by_class}


def draw_training_images(model: MaskRCNN, dataset: Dataset, out: Path) -> None:
    """Draw the predictions on some training images, for a run with no validation set."""
    panels = []
    for image in map(dataset.image, range(min(len(dataset), PICTURED_IMAGES))):
        kept, _ = counting.remove_duplicates(detect(model, image), image.shape[:2])
        panels.append(pictures.panel(image, kept, 512, model.min_score))
    title = f"Training images, not new ones: objects that score at least {model.min_score:g}"
    pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)
