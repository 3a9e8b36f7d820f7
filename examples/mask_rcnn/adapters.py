"""Functions that `minigrad.detection` has under another name, or with other arguments."""

from pathlib import Path

import numpy as np
from PIL import Image

from minigrad.detection.data import decoding, images, layout
from minigrad.detection.data.listing import Listing, Reading
from minigrad.detection.data.masks import Runs
from minigrad.detection.data.regions import Regions
from minigrad.detection.model.boxes import Array
from minigrad.detection.model.pixels import BY_LEVELS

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
    return layout.read(mask_folder, Reading(image_folder, mask_folder))[0]
