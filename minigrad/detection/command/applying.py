"""Using a trained model: scoring it on labelled images, and predicting on any."""

import collections
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from ..data import files, images, pairing
from ..data.listing import note_remarks
from ..data.scenes import Dataset
from ..errors import UserError, note, report, some
from ..model import counting
from ..model.inference import detect, hints
from ..model.network import MaskRCNN
from ..training import counts, scoring
from . import outputs, pictures, tables

PICTURED_IMAGES = 12
DETECTIONS = "detections.json"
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
    results: scoring.Results = []
    by_image = collections.defaultdict(list)
    for row in truth["annotations"]:
        by_image[row["image_id"]].append(row)
    said = []
    for index, listed in enumerate(tqdm(truth["images"], "validating", unit="image", disable=None)):
        image = dataset.image(index)
        found = detect(model, image, scale)
        rows = dict(zip(map(id, found), scoring.as_results(found, listed, truth["categories"])))
        results += rows.values()
        # A worse mask never drops a better one, so this serves every threshold.
        kept, _ = counting.distinct(found, image.shape[:2])
        matched.append(counts.match([rows[id(detection)] for detection in kept], by_image[listed["id"]]))
        sure = sum(detection.score >= model.min_score for detection in kept)
        said.append((listed.get("file_name"), hints(model, image.shape[:2], scale, sure)))
        if out and index < PICTURED_IMAGES:
            panels.append(pictures.panel(image, kept, 512, 0))
    if choose_min_score:
        model.record(min_score=counts.best_threshold(matched))
    else:
        note_remarks(said)
    if out:
        outputs.write_json(out / DETECTIONS, results)
        panels = [panel.above(model.min_score) for panel in panels]
        title = f"Validation images: objects that score at least {model.min_score:g}"
        pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)
    overall, by_class = scoring.score_by_class(results, truth)
    return overall | counts.score(matched, model.min_score) | {"classes": by_class}


def draw_training_images(model: MaskRCNN, dataset: Dataset, out: Path) -> None:
    """With nothing to validate on, these at least show what was learnt."""
    panels = []
    for image in map(dataset.image, range(min(len(dataset), PICTURED_IMAGES))):
        kept, _ = counting.distinct(detect(model, image), image.shape[:2])
        panels.append(pictures.panel(image, kept, 512, model.min_score))
    title = f"Training images, which flatter: objects that score at least {model.min_score:g}"
    pictures.draw_predictions(out / "predictions.png", panels, model.class_names, title)


def predict(
    model: MaskRCNN, source: Path, out: Path, min_score: float, overwrite: bool, scale: float | None = None
) -> None:
    """Write pictures for each image, and tables and COCO results for all. One bad image stops no other."""
    stems, names = outputs.stems(_sources(source), source), model.class_names
    categories = [{"id": number, "name": name} for number, name in zip(model.category_ids, names)]
    results, problems, said, measured = [], [], [], tables.Tables(names)
    with outputs.claimed(out):
        if not overwrite:
            drawn = [f"{stem}{ending}" for stem in stems.values() for ending in (files.OVERLAY, files.LABELS)]
            outputs.refuse_existing(out, [DETECTIONS, tables.COUNTS, tables.OBJECTS, *drawn], "--overwrite")
        _spare_labels(out, stems)
        for number, (file, stem) in enumerate(stems.items(), 1):
            try:
                decoded = images.decode(file, model.pixel_rule)
                image = model.pixel_rule.apply(decoded.upright(), decoded.colour)
                found, size = detect(model, image, scale), image.shape[:2]
                kept, label_image = counting.distinct([d for d in found if d.score >= min_score], size)
            except UserError as error:
                problems.append(str(error) if str(file) in str(error) else f"{file}: {error}")
                continue
            name = file.name if file == source else file.relative_to(source).as_posix()
            said.append(
                (name, [*images.remarks(decoded, model.pixel_rule), *hints(model, size, scale, len(kept))])
            )
            listed = {"id": number, "file_name": name, "height": size[0], "width": size[1]}
            results += scoring.as_results(found, listed, categories)
            measured.add(name, counting.measure(kept, label_image, names), kept)
            panel = pictures.panel(image, kept, pictures.OVERLAY_SIDES[1], 0)
            pictures.draw_overlay(out / f"{stem}{files.OVERLAY}", panel, names)
            with outputs.replacing(out / f"{stem}{files.LABELS}") as stream:
                Image.fromarray(label_image).save(stream, "PNG")
            print(f"{name}: {pictures.tally(panel, names)}", flush=True)
        if len(problems) < len(stems):
            outputs.write_json(out / DETECTIONS, results)
            measured.write(out)
    note_remarks(said)
    if problems:
        raise UserError(report(f"{len(problems):,} of {len(stems):,} images were left out:", problems))


def _sources(source: Path) -> list[Path]:
    """The images, without the pictures of an earlier prediction and the label images beside them."""
    if source.is_file():
        return [source]
    found = files.files_under(source)
    ours = {file for file in found if file.name.endswith(files.OVERLAY)}
    ours |= {file.with_name(file.name.removesuffix(files.OVERLAY) + files.LABELS) for file in ours}
    found = [file for file in found if file not in ours]
    if labels := pairing.labels_beside(found):
        note(
            f"Label images beside their images are passed over: {some(file.name for file in sorted(labels))}."
        )
    if not found:
        suffixes = " ".join(sorted(files.SUFFIXES))
        raise UserError(f"{source} must be an image, or a folder that holds one ({suffixes})")
    return [file for file in found if file not in labels]


def _spare_labels(out: Path, stems: dict[Path, Path]) -> None:
    """Even --overwrite must not cost the user label images of their own. Ours have an overlay beside them."""
    theirs = [
        f"{stem}{files.LABELS}"
        for stem in stems.values()
        if (out / f"{stem}{files.LABELS}").exists() and not (out / f"{stem}{files.OVERLAY}").exists()
    ]
    if theirs:
        raise UserError(f"{out} holds {some(theirs)}, which predict did not write. Choose another --out")
