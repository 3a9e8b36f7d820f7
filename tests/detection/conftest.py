import dataclasses
import json

import pytest
from PIL import Image

from minigrad.detection.data.shapes import Shapes
from minigrad.detection.model.recipes import RECIPES

from .folders import write_standard
from .processes import TINY


@pytest.fixture
def tiny():
    return dataclasses.replace(RECIPES["small"], **TINY)


@pytest.fixture
def folder(tmp_path):
    """The clean folder of `folders.py`."""
    return write_standard(tmp_path / "clean")


@pytest.fixture
def coco_folder(tmp_path):
    """Generated shapes as a COCO-format folder, with category ids 7, 14 and 21."""
    root = tmp_path / "data"
    (root / "images").mkdir(parents=True)
    (root / "annotations").mkdir()
    for stream, part in enumerate(["train", "val"]):
        shapes = Shapes(3, stream)
        content = shapes.annotations()
        for image in content["images"]:
            image["file_name"] = f"{part}{image['id']}.png"
            Image.fromarray(shapes[image["id"]].image).save(root / "images" / image["file_name"])
        for category in content["categories"]:
            category["id"] *= 7
        for number, entry in enumerate(content["annotations"]):
            entry.update(id=number, category_id=7 * entry["category_id"])
        (root / "annotations" / f"instances_{part}.json").write_text(json.dumps(content))
    return root
