"""`images/` beside `masks/`, where each value but 0 in an image's label image is one object."""

import collections
import math
import re
from pathlib import Path

import numpy as np

from ..errors import UserError, note, some
from ..model.boxes import Array
from . import images, masks
from .finder import split_of
from .listing import Entry, Labelled, Listing, check_all, check_count, composed, digest

CLASS_NAME = "object"
_ENDING = re.compile(r"[_.-](masks?|labels?|seg)$")


def folders(parent: Path) -> dict[Path, Path]:
    """Each folder of images in `parent`, with its folder of label images. A split has a pair of its own."""
    children = _subfolders(parent)
    if not {"images", "masks"} <= children.keys():
        return {}
    image_folder, mask_folder = children["images"], children["masks"]
    image_parts, mask_parts = _subfolders(image_folder), _subfolders(mask_folder)
    splits = {split_of(Path(name)) for name in image_parts} - {None}
    if (
        len(splits) == len(image_parts) > 1
        and all(name in mask_parts for name in image_parts if split_of(Path(name)) != "test")
        and not any(file.suffix.lower() in images.SUFFIXES for file in image_folder.iterdir())
    ):
        return {folder: mask_parts[name] for name, folder in image_parts.items() if name in mask_parts}
    return {image_folder: mask_folder}


def _subfolders(parent: Path) -> dict[str, Path]:
    children = sorted(child for child in parent.iterdir() if not child.name.startswith("."))
    return {child.name.lower(): child for child in children if child.is_dir()}


def read(image_folder: Path, mask_folder: Path) -> Listing:
    def stem(file: Path, folder: Path) -> str:
        return composed(str(file.relative_to(folder).with_suffix(""))).casefold()

    files = images.files_under(image_folder)
    stems = collections.Counter(stem(file, image_folder) for file in files)
    label_files, problems = collections.defaultdict(list), []
    for file in images.files_under(mask_folder):
        name = stem(file, mask_folder)
        name = name if name in stems else _ENDING.sub("", name)
        label_files[name].append(file)
        if name not in stems:
            problems.append(f"{file} has no image of its name in {image_folder}")

    def entry(numbered: tuple[int, Path]) -> Entry:
        number, file = numbered
        name = stem(file, image_folder)
        if stems[name] > 1:
            raise UserError(f"{file} must differ from the other images by more than its extension")
        if len(found := label_files[name]) != 1:
            raise UserError(f"{file} must have one label image in {mask_folder}, got {some(found) or 'none'}")
        return _entry(number, file, found[0])

    entries, more = check_all(entry, list(enumerate(files, 1)))
    _note_doubts(entries, mask_folder)
    return Listing(entries, {CLASS_NAME: 1}, more + problems)


def _note_doubts(entries: list[Entry], mask_folder: Path) -> None:
    """Any picture is a valid label image, so the usual mistakes can only be pointed out."""
    if max((len(entry.objects) for entry in entries), default=0) == 1:
        note(
            f"No label image in {mask_folder} has more than one value besides 0, so each shows one object. "
            "If they show several, give each object a value of its own."
        )
    if full := [
        e.file.name for e in entries if sum(masks.area(o.mask) for o in e.objects) == math.prod(e.size)
    ]:
        note(
            f"The background must be 0, black or transparent, but no pixel is in the labels of {some(full)}."
        )
    fills = [masks.area(o.mask) / masks.sides(o.mask).prod() for entry in entries for o in entry.objects]
    if fills and np.median(fills) < 0.1:
        note(
            f"Most of the {len(fills):,} objects in {mask_folder} fill under a tenth of their boxes. "
            "If the label images were resized or have soft edges, each shade has become an object."
        )


def _entry(number: int, file: Path, label_file: Path) -> Entry:
    (size, orientation), labels = images.inspect(file), _read_labels(label_file)
    upright = labels.shape == size
    if not upright and not (orientation in (5, 6, 7, 8) and labels.shape == size[::-1]):
        height, width = labels.shape
        raise UserError(f"{file} is {size[1]}x{size[0]}, but {label_file} is {width}x{height}")
    check_count(label_file, int(np.count_nonzero(np.unique(labels))))
    objects = [Labelled(CLASS_NAME, mask) for mask in masks.from_labels(labels)]
    return Entry(number, file, size if upright else size[::-1], upright, digest(file), objects)


def _read_labels(file: Path) -> Array:
    with images.opened(file) as stored:
        if stored.format in ("JPEG", "MPO"):
            raise UserError(f"{file} must be in a lossless format such as PNG: JPEG blurs labels together")
        if (pages := getattr(stored, "n_frames", 1)) > 1:
            raise UserError(f"{file} must hold all its objects on one page, got {pages} pages")
        image = images.turned_upright(stored)
        if len(image.getbands()) == 1:
            return np.nan_to_num(np.asarray(image))
        # Each colour is a label. Black and transparent pixels are the background.
        red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
        return (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * (alpha > 0)
