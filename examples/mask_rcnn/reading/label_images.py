"""`images/` beside `masks/`, where each value but 0 in an image's label image is one object."""

import collections
import re
from pathlib import Path

import numpy as np
from PIL import ImageOps

from .. import images, masks
from ..boxes import Array
from ..errors import UserError, note, some
from .listing import Entry, Labelled, Listing, check_all, check_count, composed, digest

CLASS_NAME = "object"
_ENDING = re.compile(r"[_.-](masks?|labels?|seg)$")


def folders(parent: Path) -> tuple[Path, Path] | None:
    """The folders of images and of label images, if `parent` has both."""
    children = {child.name.lower(): child for child in parent.iterdir() if child.is_dir()}
    return (children["images"], children["masks"]) if {"images", "masks"} <= children.keys() else None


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
    if max((len(entry.objects) for entry in entries), default=0) == 1:
        note(
            f"No label image in {mask_folder} has more than one value besides 0, so each shows one object. "
            "If they show several, give each object a value of its own."
        )
    return Listing(entries, {CLASS_NAME: 1}, more + problems)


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
    with images.opened(file) as image:
        if image.format in ("JPEG", "MPO"):
            raise UserError(f"{file} must be in a lossless format such as PNG: JPEG blurs labels together")
        ImageOps.exif_transpose(image, in_place=True)
        if len(image.getbands()) == 1:
            return np.nan_to_num(np.asarray(image))
        # Each colour is a label. Black and transparent pixels are the background.
        red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
        return (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * (alpha > 0)
