"""Small folders of labelled images, and what must be read from them."""

import json

import numpy as np
from PIL import Image

from minigrad.detection.data.splits import for_training

HEIGHT, WIDTH = 24, 32
NAMES = ["café", "tea"]
# Each image's objects: class index, top, left, bottom, right. Rectangles, so that every encoding is exact.
OBJECTS = [[(0, 2, 1 + i, 9, 8 + i), (1, 12, 10, 24, 20 + 2 * i)] for i in range(7)]


def pixels(i):
    return np.random.default_rng(i).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)


def rectangle(top, left, bottom, right):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    return mask


def coco(indices):
    objects = [(i, *each) for i in indices for each in OBJECTS[i]]
    return {
        "info": {},
        "licenses": [],
        "images": [{"id": i + 1, "file_name": f"{i}.png", "width": WIDTH, "height": HEIGHT} for i in indices],
        "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES, 1)],
        "annotations": [
            {
                "id": number,
                "image_id": i + 1,
                "category_id": kind + 1,
                "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for number, (i, kind, y1, x1, y2, x2) in enumerate(objects, 1)
        ],
    }


def save(file, content):
    """Write an array as an image, and anything else as JSON."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(file)
    else:
        file.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def write(root, indices, labels, images):
    save(root / labels, coco(indices))
    for i in indices:
        save(root / images / f"{i}.png", pixels(i))
    return root


def write_standard(root):
    write(root, range(5), "annotations/instances_train.json", "images")
    return write(root, range(5, 7), "annotations/instances_val.json", "images")


def edit(root, change, parts=("train", "val")):
    for part in parts:
        file = root / "annotations" / f"instances_{part}.json"
        content = json.loads(file.read_bytes())
        change(content)
        save(file, content)


def assert_holds(dataset, indices, names=NAMES):
    """The data set is exactly these images of the clean folder."""
    assert (len(dataset), dataset.class_names) == (len(indices), list(dict.fromkeys(names)))
    for index, i in enumerate(indices):
        image, masks, labels, crowds = dataset[index]
        np.testing.assert_array_equal(image, pixels(i))
        assert ([dataset.class_names[label - 1] for label in labels], crowds) == (names, ())
        np.testing.assert_array_equal(
            [mask.window(0, 0, HEIGHT, WIDTH) for mask in masks], [rectangle(*o[1:]) for o in OBJECTS[i]]
        )


def assert_clean(root, names=NAMES):
    training, validation = for_training(root)
    assert_holds(training, range(5), names)
    assert_holds(validation, range(5, 7), names)
