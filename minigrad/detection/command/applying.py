"""Using a trained model: scoring it on labelled images, and predicting on any."""

import collections
from pathlib import Path

from tqdm import tqdm

from ..data import images
from ..data.scenes import Dataset
from ..errors import UserError, report
from ..model.inference import detect
from ..model.network import MaskRCNN
from ..training import scoring
from . import outputs, pictures

PICTURED_IMAGES = 12
OVERLAY = "_overlay.png"


def validate(model: MaskRCNN, dataset: Dataset, out: Path | None = None) -> dict[str, float]:
    """The scores. With `out`, the results and a picture of the first few are written there."""
    truth, results, panels = dataset.annotations(), [], []
    for index, listed in enumerate(tqdm(truth["images"], "validating", unit="image")):
        image = dataset.image(index)
        found = detect(model, image)
        results += scoring.as_results(found, listed, truth["categories"])
        if out and index < PICTURED_IMAGES:
            panels.append(pictures.panel(image, found, 512))
    if out:
        outputs.write_json(out / "detections.json", results)
        pictures.draw_predictions(out / "predictions.png", panels, model.class_names)
    return scoring.score(results, truth)


def predict(model: MaskRCNN, source: Path, out: Path, min_score: float, overwrite: bool) -> None:
    """Write an overlay for each image and COCO results for all. An unreadable one does not stop the rest."""
    overlays = _overlay_names(source)
    categories = [{"id": number, "name": name} for number, name in zip(model.category_ids, model.class_names)]
    results, problems = [], []
    with outputs.claimed(out):
        if not overwrite:
            outputs.refuse_existing(out, ["detections.json", *overlays.values()], "--overwrite")
        for number, (file, overlay) in enumerate(overlays.items(), 1):
            try:
                image = images.read_rgb(file)
            except UserError as error:
                problems.append(str(error))
                continue
            name = file.name if file == source else file.relative_to(source).as_posix()
            listed = {"id": number, "file_name": name, "height": image.shape[0], "width": image.shape[1]}
            found = detect(model, image)
            results += scoring.as_results(found, listed, categories)
            panel = pictures.panel(image, found, pictures.OVERLAY_SIDES[1], min_score)
            pictures.draw_overlay(out / overlay, panel, model.class_names)
            print(f"{name}: {pictures.tally(panel, model.class_names)}", flush=True)
        if len(problems) < len(overlays):
            outputs.write_json(out / "detections.json", results)
    if problems:
        raise UserError(report(f"{len(problems):,} of {len(overlays):,} images were left out:", problems))


def _overlay_names(source: Path) -> dict[Path, Path]:
    """For each image, its overlay's path within --out."""
    if source.is_file():
        return {source: Path(source.stem + OVERLAY)}
    files = [file for file in images.files_under(source) if not file.name.endswith(OVERLAY)]
    if not files:
        raise UserError(
            f"{source} must be an image, or a folder that holds one ({' '.join(sorted(images.SUFFIXES))})"
        )
    # a.jpg and a.png keep their extensions, so that each has an overlay of its own.
    stems = collections.Counter((file.parent, file.stem.casefold()) for file in files)
    return {
        file: file.relative_to(source).with_name(
            (file.name if stems[file.parent, file.stem.casefold()] > 1 else file.stem) + OVERLAY
        )
        for file in files
    }
