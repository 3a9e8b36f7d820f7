"""Using a trained model: scoring it on labelled images, and predicting on any."""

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
FLATTERY = "That score was chosen on these images, so they flatter precision, recall, F1 and the count error."


def validate(
    model: MaskRCNN,
    dataset: Dataset,
    out: Path | None = None,
    *,
    scale: float | None = None,
    choose_min_score: bool = False,
) -> dict[str, Any]:
    """The scores. With `out`, the results and a picture of the first few are written there."""
    truth, panels, matched = dataset.annotations(), [], []
    results: coco_metrics.Results = []
    by_image = collections.defaultdict(list)
    for row in truth["annotations"]:
        by_image[row["image_id"]].append(row)
    said = []
    for index, listed in enumerate(tqdm(truth["images"], "validating", unit="image", disable=None)):
        image = dataset.image(index)
        found = detect(model, image, scale)
        rows = dict(zip(map(id, found), coco_metrics.as_results(found, listed, truth["categories"])))
        results += rows.values()
        # A worse mask never drops a better one, so this serves every threshold.
        kept, _ = counting.distinct(found, image.shape[:2])
        matched.append(
            count_metrics.match([rows[id(detection)] for detection in kept], by_image[listed["id"]])
        )
        sure = sum(detection.score >= model.min_score for detection in kept)
        said.append((listed.get("file_name"), hints(model, image.shape[:2], scale, sure)))
        if out and index < PICTURED_IMAGES:
            panels.append(pictures.panel(image, kept, 512, 0))
    if choose_min_score:
        model.record(min_score=count_metrics.best_threshold(matched))
    else:
        note_remarks(said)
    if out:
        outputs.write_json(out / outputs.DETECTIONS, results)
        panels = [panel.above(model.min_score) for panel in panels]
        title = f"Validation images: objects that score at least {model.min_score:g}"
        pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)
    overall, by_class = coco_metrics.score_by_class(results, truth)
    return overall | count_metrics.score(matched, model.min_score) | {"classes": by_class}


def draw_training_images(model: MaskRCNN, dataset: Dataset, out: Path) -> None:
    """With nothing to validate on, these at least show what was learnt."""
    panels = []
    for image in map(dataset.image, range(min(len(dataset), PICTURED_IMAGES))):
        kept, _ = counting.distinct(detect(model, image), image.shape[:2])
        panels.append(pictures.panel(image, kept, 512, model.min_score))
    title = f"Training images, which flatter: objects that score at least {model.min_score:g}"
    pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)
