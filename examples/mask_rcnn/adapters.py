"""Functions that `minigrad.detection` has under another name, or with other arguments."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from minigrad.detection.data import decoding, files, images, pairing
from minigrad.detection.data.listing import CLASS_NAME, Listing, Reading
from minigrad.detection.data.masks import Runs
from minigrad.detection.data.regions import Regions
from minigrad.detection.model.boxes import Array
from minigrad.detection.model.pixels import BY_LEVELS

Reader = Callable[[], Listing]

# For the EXIF orientations from 2 on.
_TURNS = [
    "FLIP_LEFT_RIGHT",
    "ROTATE_180",
    "FLIP_TOP_BOTTOM",
    "TRANSPOSE",
    "ROTATE_270",
    "TRANSVERSE",
    "ROTATE_90",
]


def read_rgb(file: Path, upright: bool = True) -> Array:
    """An image as models of formats 1 and 2 see it. `Detector.read_image` suits any model."""
    return images.read(file, BY_LEVELS, upright)


def inspect(file: Path) -> tuple[tuple[int, int], int]:
    return images.check(Path(file), BY_LEVELS)[:2]


def turned_upright(image: Image.Image) -> Image.Image:
    image.load()
    orientation = decoding.orientation_of(image)
    return image if orientation == 1 else image.transpose(Image.Transpose[_TURNS[orientation - 2]])


def from_labels(labels: Array) -> list[Runs]:
    regions = Regions.of(np.atleast_3d(labels))
    objects = regions.where(regions.values[:, 0] != 0)
    return [mask for _, mask in objects.masks(objects.kinds)]


def read_label_images(image_folder: Path, mask_folder: Path) -> Listing:
    """One listing, whatever splits the two folders hold."""
    listings = [part.read() for part in pairing.find(mask_folder, Reading(image_folder, mask_folder))]
    entries = sorted((entry for each in listings for entry in each.entries), key=lambda entry: entry.file)
    problems = [problem for each in listings for problem in each.problems]
    return Listing(
        [dataclasses.replace(entry, id=number) for number, entry in enumerate(entries, 1)],
        {CLASS_NAME: 1},
        problems if listings else [f"no image in {image_folder} has a label image in {mask_folder}"],
    )


def folders(parent: Path) -> dict[Path, Path]:
    """Each folder of images in `parent`, with its folder of label images. A split has a pair of its own."""
    children = _subfolders(parent)
    if not {"images", "masks"} <= children.keys():
        return {}
    ours, theirs = _subfolders(children["images"]), _subfolders(children["masks"])
    splits = {name: files.split_of(Path(name)) for name in ours}
    if (
        len(set(splits.values()) - {None}) == len(ours) > 1
        and all(name in theirs or splits[name] == "test" for name in ours)
        and not any(file.suffix.lower() in files.SUFFIXES for file in children["images"].iterdir())
    ):
        return {folder: theirs[name] for name, folder in ours.items() if name in theirs}
    return {children["images"]: children["masks"]}


def _subfolders(parent: Path) -> dict[str, Path]:
    return {c.name.lower(): c for c in sorted(parent.iterdir()) if c.is_dir() and not c.name.startswith(".")}
