import dataclasses
import json

import pytest
from PIL import Image

from examples.mask_rcnn.recipes import RECIPES
from examples.mask_rcnn.shapes import Shapes


@pytest.fixture
def tiny():
    return dataclasses.replace(
        RECIPES["small"],
        widths=(8, 8, 16, 16),
        channels=8,
        box_hidden=16,
        crop=64,
        warmup=3,
        steps=2,
    )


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
