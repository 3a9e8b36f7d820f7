"""Cropping, scoring and pretrained weights."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from minigrad.detection.data.scenes import Patch, Scene, random_crop
from minigrad.detection.data.shapes import SIZE, Shapes
from minigrad.detection.data.splits import for_training
from minigrad.detection.errors import UserError
from minigrad.detection.model import boxes, pretrained
from minigrad.detection.model.backbone import ResNet
from minigrad.detection.model.inference import Detection
from minigrad.detection.model.recipes import RECIPES
from minigrad.detection.training import coco_metrics


def whole(patch, size=SIZE):
    return patch.window(0, 0, size, size)


def test_a_folder_reads_back_as_it_was_written(coco_folder):
    for stream, dataset in enumerate(for_training(coco_folder)):
        assert (len(dataset), dataset.class_names) == (3, ["disc", "square", "triangle"])
        read, written = dataset[2], Shapes(3, stream)[2]
        assert read.labels == written.labels
        np.testing.assert_array_equal(read.image, written.image)
        np.testing.assert_array_equal(list(map(whole, read.masks)), list(map(whole, written.masks)))


@pytest.mark.parametrize("size", [8, 32])
def test_crops_keep_image_masks_and_boxes_together(size, rng):
    ids = np.zeros((20, 24), np.uint8)
    ids[1:5, 2:8], ids[12:19, 15:17], ids[9, 9:12] = 1, 2, 3
    scenes = [Scene(np.dstack([ids] * 3), [Patch.of(ids == i) for i in (1, 2, 3)], [1, 2, 3])]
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


def test_empty_images_give_crops_but_cannot_crowd_the_rest_out(rng):
    image = np.zeros((8, 8, 3), np.uint8)
    scenes = [Scene(image, [Patch(0, 0, np.ones((4, 4), bool))], [1]), *[Scene(image + 1, [], [])] * 19]
    crops = [random_crop(scenes, 8, rng) for _ in range(200)]
    assert all(len(crop.boxes) == len(crop.masks) == 1 - crop.image.max() for crop in crops)
    assert 70 < sum(not len(crop.labels) for crop in crops) < 120


def test_a_rare_object_is_found_in_a_few_crops_with_the_crowd_around_it(rng):
    image = np.zeros((3000, 2000, 3), np.uint8)
    image[2990:2993, 5:8], image[2993:, :9, 0] = 1, 2
    masks = [Patch.of(image[:, :, 0] == value) for value in (1, 2)]
    for _ in range(10):
        crop = random_crop([None, Scene(image, masks[:1], [1], (masks[1],))], 32, rng, shard=range(1, 2))
        np.testing.assert_array_equal(crop.masks[0], crop.image[:, :, 0] == 1)
        np.testing.assert_array_equal(crop.crowd, crop.image[:, :, 0] == 2)


def test_scores(coco_folder):
    _, dataset = for_training(coco_folder)
    truth = dataset.annotations()

    def scores(keep=lambda label: True, stretch=0):
        detections = [
            [
                Detection(boxes.from_masks(whole(mask)[None])[0] + [0, 0, 0, stretch], label, 0.9, mask)
                for mask, label in zip(dataset[i].masks, dataset[i].labels)
                if keep(label)
            ]
            for i in range(len(dataset))
        ]
        pairs = zip(detections, truth["images"])
        results = [row for pair in pairs for row in coco_metrics.as_results(*pair, truth["categories"])]
        return list(coco_metrics.score(results, truth)[0].values())

    assert scores() == pytest.approx([100, 100, 100])
    assert scores(stretch=500) == pytest.approx([100, 100, 0])
    assert scores(lambda label: label != 2) == pytest.approx([200 / 3] * 3)
    assert scores(lambda label: False) == [0, 0, 0]


def test_scores_by_class(coco_folder):
    _, dataset = for_training(coco_folder)
    truth, results = dataset.annotations(), []
    for i, image in enumerate(truth["images"]):
        pairs = zip(dataset[i].masks, dataset[i].labels)
        found = [Detection(mask.box, label, 0.9, mask) for mask, label in pairs if label != 1]
        results += coco_metrics.as_results(found, image, truth["categories"])
    truth["annotations"] = [row for row in truth["annotations"] if row["category_id"] != 21]
    overall, by_class = coco_metrics.score(results, truth)
    assert by_class.pop("triangle") is None and overall["mask_ap"] == pytest.approx(50)
    assert {name: round(own["box_ap"]) for name, own in by_class.items()} == {"disc": 0, "square": 100}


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
    with pytest.raises(
        UserError, match=r"conv1\.weight must have the shape \(8, 3, 7, 7\), got \(64, 3, 7, 7\)"
    ):
        pretrained.load(ResNet(tiny), file)
    save_file(arrays | {"layer1.2.bn1.bias": np.zeros(64)}, file)
    with pytest.raises(UserError, match=r"has no layer1\.2\.bn1\.bias"):
        pretrained.load(resnet, file)
    file.write_text("not weights")
    with pytest.raises(UserError, match="must be a safetensors file"):
        pretrained.load(resnet, file)
