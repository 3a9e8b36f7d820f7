"""Reading COCO folders, cropping, scoring and pretrained weights."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from examples.mask_rcnn import boxes, pretrained, scoring
from examples.mask_rcnn.backbone import ResNet
from examples.mask_rcnn.coco import open_folder
from examples.mask_rcnn.data import Patch, Scene, random_crop
from examples.mask_rcnn.errors import UserError
from examples.mask_rcnn.inference import Detection
from examples.mask_rcnn.recipes import RECIPES
from examples.mask_rcnn.shapes import SIZE, Shapes


def whole(patch, size=SIZE):
    return patch.window(0, 0, size, size)


def edit(folder, change):
    file = folder / "annotations" / "instances_train.json"
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_a_folder_reads_back_as_it_was_written(coco_folder):
    for stream, dataset in enumerate(open_folder(coco_folder)):
        assert (len(dataset), dataset.class_names) == (3, ["disc", "square", "triangle"])
        read, written = dataset[2], Shapes(3, stream)[2]
        assert read.labels == written.labels
        np.testing.assert_array_equal(read.image, written.image)
        np.testing.assert_array_equal(list(map(whole, read.masks)), list(map(whole, written.masks)))


def test_polygons_plain_run_lengths_and_crowds(coco_folder):
    runs = {"size": [SIZE, SIZE], "counts": [SIZE + 2, 3, SIZE * SIZE - SIZE - 5]}
    entries = [
        {"segmentation": [[4, 2, 9, 2, 9, 5, 4, 5]]},
        {"segmentation": runs},
        {"segmentation": runs, "iscrowd": 1},
    ]
    edit(
        coco_folder, lambda c: c.update(annotations=[e | {"image_id": 0, "category_id": 14} for e in entries])
    )
    dataset, _ = open_folder(coco_folder)
    assert boxes.around(np.stack(list(map(whole, dataset[0].masks)))).tolist() == [[2, 4, 5, 9], [2, 1, 5, 2]]
    assert (dataset[0].labels, dataset[1].labels) == ([2, 2], [])


@pytest.mark.parametrize("pixels", [np.uint8(100), np.uint16(100 * 257), np.uint8([100, 100, 100, 7])])
def test_grey_16_bit_and_rgba_images(pixels, coco_folder):
    Image.fromarray(np.full((SIZE, SIZE, *pixels.shape), pixels)).save(coco_folder / "images" / "train0.png")
    np.testing.assert_array_equal(open_folder(coco_folder)[0][0].image, np.full((SIZE, SIZE, 3), 100))


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda c: c.pop("categories"), "lacks the field 'categories'"),
        (lambda c: c["images"][1].update(file_name="gone.png"), "gone.png cannot be read"),
        (lambda c: c["images"][1].update(width=5), r"train1.png is \(96, 96\), but is listed as \(5, 96\)"),
        (lambda c: c["annotations"][1].update(image_id=99), "annotation 1 has image_id 99"),
        (lambda c: c["annotations"][1].update(category_id=8), "annotation 1 has category_id 8"),
        (
            lambda c: c["annotations"][1].update(segmentation=[[1, 1, 2, 2]]),
            "polygons of three points or more",
        ),
        (lambda c: c["annotations"][1].update(segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside its image"),
        (lambda c: c["annotations"][1]["segmentation"].update(counts=[5]), "do not add up"),
        (lambda c: c.update(annotations=[]), "must hold an object"),
    ],
)
def test_a_bad_folder_is_explained_before_training(change, pattern, coco_folder):
    edit(coco_folder, change)
    with pytest.raises(UserError, match=pattern):
        open_folder(coco_folder)


@pytest.mark.parametrize("size", [8, 32])
def test_crops_keep_image_masks_and_boxes_together(size, rng):
    ids = np.zeros((20, 24), np.uint8)
    ids[1:5, 2:8], ids[12:19, 15:17], ids[9, 9:12] = 1, 2, 3
    scenes = [
        Scene(np.dstack([ids] * 3), [Patch.of(ids == i) for i in (1, 2, 3)], [1, 2, 3]),
        Scene(ids, [], []),
    ]
    corners = set()
    for _ in range(40):
        crop = random_crop(scenes, size, rng)
        seen = crop.image[:, :, 0]
        assert seen.shape == (size, size)
        assert crop.labels.tolist() == [i for i in (1, 2) if (seen == i).sum() >= 4] != []
        for mask, box, label in zip(crop.masks, crop.boxes, crop.labels):
            cells = np.argwhere(seen == label)
            np.testing.assert_array_equal(mask, seen == label)
            assert box.tolist() == [*cells.min(0), *(cells.max(0) + 1)]
        corners.add(tuple(crop.boxes[0]))
    assert len(corners) >= 4  # Even where the whole image fits, there are four flips.


def test_scores(coco_folder):
    _, dataset = open_folder(coco_folder)
    truth = dataset.annotations()

    def scores(keep=lambda label: True, stretch=0):
        detections = [
            [
                Detection(boxes.around(whole(mask)[None])[0] + [0, 0, 0, stretch], label, 0.9, mask)
                for mask, label in zip(dataset[i].masks, dataset[i].labels)
                if keep(label)
            ]
            for i in range(len(dataset))
        ]
        return list(scoring.score(scoring.as_results(detections, truth), truth, 400).values())

    assert scores() == pytest.approx([100, 100, 100])
    assert scores(stretch=500) == pytest.approx([100, 100, 0])
    assert scores(lambda label: label != 2) == pytest.approx([200 / 3] * 3)
    assert scores(lambda label: False) == [0, 0, 0]


def test_backbone_weights(tiny, tmp_path):
    resnet, file = ResNet(RECIPES["reference"]), tmp_path / "model.safetensors"
    arrays = {name: np.full_like(a, i) for i, (name, a) in enumerate(pretrained.named_arrays(resnet))}
    # ResNet-18 has 11,689,512 parameters, 513,000 of them in its classifier.
    assert sum(array.size for name, array in arrays.items() if "running" not in name) == 11_689_512 - 513_000
    save_file(arrays, file)
    pretrained.load(resnet, file)
    np.testing.assert_array_equal(
        resnet.stages[2][0].shortcut.bn.avg_var, arrays["layer3.0.downsample.1.running_var"]
    )
    np.testing.assert_array_equal(resnet.stages[3][1].second.conv.W.array, arrays["layer4.1.conv2.weight"])
    with pytest.raises(UserError, match=r"does not fit .* conv1\.weight"):
        pretrained.load(ResNet(tiny), file)
    file.write_text("not weights")
    with pytest.raises(UserError, match="must be a safetensors file"):
        pretrained.load(resnet, file)
