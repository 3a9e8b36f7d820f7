"""`predict`: tables, pictures and COCO results for unlabelled images."""

from pathlib import Path

from PIL import Image

from ..data import files, images, pairing
from ..data.listing import note_remarks
from ..errors import UserError, note, problem_list, short_list
from ..model import counting
from ..model.inference import detect, hints
from ..model.network import MaskRCNN
from ..training import coco_metrics
from . import outputs, pictures, tables


def predict(
    model: MaskRCNN, source: Path, out: Path, min_score: float, overwrite: bool, scale: float | None = None
) -> None:
    """Write pictures for each image, and tables and COCO results for all. Bad images are reported last."""
    stems, names = outputs.stems(_sources(source), source), model.class_names
    categories = [{"id": number, "name": name} for number, name in zip(model.category_ids, names)]
    results, problems, remarks, measured = [], [], [], tables.Tables(names)
    with outputs.locked(out):
        if not overwrite:
            drawn = [f"{stem}{ending}" for stem in stems.values() for ending in (files.OVERLAY, files.LABELS)]
            summaries = [outputs.DETECTIONS, tables.COUNTS, tables.OBJECTS]
            outputs.refuse_existing(out, summaries + drawn, "--overwrite")
        _refuse_user_labels(out, stems)
        for number, (file, stem) in enumerate(stems.items(), 1):
            try:
                decoded = images.decode(file, model.pixel_rule)
                image = model.pixel_rule.apply(decoded.upright(), decoded.colour)
                found, size = detect(model, image, scale), image.shape[:2]
                confident = [detection for detection in found if detection.score >= min_score]
                kept, label_image = counting.remove_duplicates(confident, size)
            except UserError as error:
                problems.append(str(error) if str(file) in str(error) else f"{file}: {error}")
                continue
            name = file.name if file == source else file.relative_to(source).as_posix()
            messages = [*images.remarks(decoded, model.pixel_rule), *hints(model, size, scale, len(kept))]
            remarks.append((name, messages))
            image_info = {"id": number, "file_name": name, "height": size[0], "width": size[1]}
            results += coco_metrics.as_results(found, image_info, categories)
            measured.add(name, counting.measure(kept, label_image, names), kept)
            panel = pictures.panel(image, kept, pictures.OVERLAY_SIDES[1], 0)
            pictures.draw_overlay(out / f"{stem}{files.OVERLAY}", panel, names)
            with outputs.writing(out / f"{stem}{files.LABELS}") as stream:
                Image.fromarray(label_image).save(stream, "PNG")
            print(f"{name}: {pictures.count_text(panel, names)}", flush=True)
        if len(problems) < len(stems):
            outputs.write_json(out / outputs.DETECTIONS, results)
            measured.write(out)
    note_remarks(remarks)
    if problems:
        raise UserError(problem_list(f"{len(problems):,} of {len(stems):,} images were left out:", problems))


def _sources(source: Path) -> list[Path]:
    """The images, without the pictures of an earlier prediction and the label images beside them."""
    if source.is_file():
        return [source]
    found = files.files_under(source)
    predicted = {file for file in found if file.name.endswith(files.OVERLAY)}
    predicted |= {file.with_name(file.name.removesuffix(files.OVERLAY) + files.LABELS) for file in predicted}
    found = [file for file in found if file not in predicted]
    if labels := pairing.labels_beside(found):
        note(f"Label images beside their images are skipped: {short_list(f.name for f in sorted(labels))}.")
    if not found:
        suffixes = " ".join(sorted(files.SUFFIXES))
        raise UserError(f"{source} must be an image, or a folder that holds one ({suffixes})")
    return [file for file in found if file not in labels]


def _refuse_user_labels(out: Path, stems: dict[Path, Path]) -> None:
    """Refuse to replace the user's own label images, which have no overlay beside them."""
    foreign = [
        f"{stem}{files.LABELS}"
        for stem in stems.values()
        if (out / f"{stem}{files.LABELS}").exists() and not (out / f"{stem}{files.OVERLAY}").exists()
    ]
    if foreign:
        raise UserError(
            f"{out} holds {short_list(foreign)}, which predict did not write. Choose another --out"
        )
