"""Reading a COCO-format folder: `images/`, and `annotations/instances_{train,val}.json`."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from .boxes import Array
from .data import Patch, Scene
from .errors import UserError

# Decoded images that are kept for the next crop.
CACHED_IMAGES = 128


class CocoDataset:
    """Annotations and image headers are checked on opening. Pixels and masks are decoded when needed."""

    def __init__(self, file: Path, folder: Path, categories: list[dict[str, Any]] | None = None) -> None:
        self.folder = folder
        try:
            content = json.loads(file.read_text(encoding="utf-8-sig"))
            self.categories = categories or sorted(content["categories"], key=lambda category: category["id"])
            self.class_names = [str(category["name"]) for category in self.categories]
            self.labels = {category["id"]: label for label, category in enumerate(self.categories, 1)}
            self.images = content["images"]
            self.objects: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in self.images}
            problems = [problem for image in self.images if (problem := self._check_image(image))]
            by_id = {image["id"]: image for image in self.images}
            problems += [problem for entry in content["annotations"] if (problem := self._add(entry, by_id))]
        except KeyError as error:
            raise UserError(f"{file} must be a COCO instances file, but lacks the field {error}") from None
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{file} must be a COCO instances file, got: {error}") from None
        if problems:
            more = [f"and {len(problems) - 20} more"] if len(problems) > 20 else []
            raise UserError("\n  ".join([f"{file} cannot be used:", *problems[:20], *more]))
        if all(entry["iscrowd"] for entries in self.objects.values() for entry in entries):
            raise UserError(f"{file} must hold an object that is not marked iscrowd, got none")
        self._scene = functools.lru_cache(CACHED_IMAGES)(self._read)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Scene:
        return self._scene(index)

    def annotations(self) -> dict[str, Any]:
        entries = [entry for entries in self.objects.values() for entry in entries]
        return {"images": self.images, "categories": self.categories, "annotations": entries}

    def _check_image(self, image: dict[str, Any]) -> str | None:
        file, stated = self.folder / image["file_name"], (image["width"], image["height"])
        try:
            with Image.open(file) as opened:
                return (
                    None if opened.size == stated else f"{file} is {opened.size}, but is listed as {stated}"
                )
        except (OSError, Image.DecompressionBombError) as error:
            return f"{file} cannot be read: {getattr(error, 'strerror', None) or error}"

    def _add(self, entry: dict[str, Any], images: dict[Any, dict[str, Any]]) -> str | None:
        name, image = f"annotation {entry.get('id')}", images.get(entry["image_id"])
        if image is None:
            return f"{name} has image_id {entry['image_id']!r}, which is not among the images"
        if entry["category_id"] not in self.labels:
            return f"{name} has category_id {entry['category_id']!r}, which is not among {list(self.labels)}"
        try:
            mask = _as_rle(entry.get("segmentation"), [image["height"], image["width"]])
        except ValueError as error:
            return f"{name} of {image['file_name']} {error}"
        if rle.area(mask):
            fields = {"segmentation": mask, "iscrowd": int(bool(entry.get("iscrowd")))}
            self.objects[image["id"]].append(entry | fields)
        return None

    def _read(self, index: int) -> Scene:
        image = self.images[index]
        objects = [entry for entry in self.objects[image["id"]] if not entry["iscrowd"]]
        try:
            pixels = _read_rgb(self.folder / image["file_name"])
            masks = [Patch.of(rle.decode(entry["segmentation"])) for entry in objects]
        except (OSError, ValueError) as error:
            raise UserError(f"{image['file_name']} or one of its masks cannot be decoded: {error}") from None
        return Scene(pixels, masks, [self.labels[entry["category_id"]] for entry in objects])


def open_folder(root: Path) -> tuple[CocoDataset, CocoDataset]:
    """The training set and the validation set."""
    train_file, val_file = (root / "annotations" / f"instances_{part}.json" for part in ("train", "val"))
    if missing := [str(path) for path in (train_file, val_file, root / "images") if not path.exists()]:
        raise UserError(f"--data must be a COCO-format folder, but these are missing: {', '.join(missing)}")
    train = CocoDataset(train_file, root / "images")
    return train, CocoDataset(val_file, root / "images", train.categories)


def encode(mask: Patch, size: tuple[int, ...]) -> dict[str, Any]:
    """COCO's compressed run lengths of a mask in an image of `size`, ready for JSON."""
    encoded = rle.encode(np.asfortranarray(mask.window(0, 0, *size), np.uint8))
    return {"size": list(size), "counts": encoded["counts"].decode()}


def _as_rle(segmentation: Any, size: list[int]) -> dict[str, Any]:
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if list(segmentation["size"]) != size:
            raise ValueError(f"has a mask of size {segmentation['size']} in an image of {size}")
        if isinstance(counts, list) and (sum(counts) != size[0] * size[1] or min(counts) < 0):
            raise ValueError(f"has run lengths that do not add up to its size, {size}")
        return rle.frPyObjects(segmentation, *size) if isinstance(counts, list) else segmentation
    if not segmentation or not all(
        isinstance(p, list) and len(p) >= 6 and len(p) % 2 == 0 for p in segmentation
    ):
        raise ValueError("must have run lengths, or a list of polygons of three points or more")
    # pycocotools walks every pixel of an outline, however far off the image it runs.
    if not all(abs(value) <= 10 * max(size) for polygon in segmentation for value in polygon):
        raise ValueError("has a polygon that lies far outside its image")
    return rle.merge(rle.frPyObjects(segmentation, *size))


def _read_rgb(file: Path) -> Array:
    with Image.open(file) as image:
        if image.mode.startswith("I"):
            # Pillow's own conversion would clip 16-bit grey to white.
            return np.dstack([(np.asarray(image) // 257).clip(0, 255).astype(np.uint8)] * 3)
        return np.asarray(image.convert("RGBA" if image.mode == "P" else image.mode).convert("RGB"))
