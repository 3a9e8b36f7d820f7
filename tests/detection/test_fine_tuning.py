"""Starting from what exists: `--init`, `--backbone` and `convert`."""

import dataclasses
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import minigrad
from minigrad.detection import Detector
from minigrad.detection.model import converting, pretrained
from minigrad.detection.model.backbone import Bottleneck, ResNet
from minigrad.detection.model.network import MaskRCNN, load_model
from minigrad.detection.model.recipes import BACKBONES, RECIPES
from minigrad.detection.training import fine_tuning

from .folders import NAMES
from .test_commands import MODELS, SCENE, command

NARROW = {"widths": (8, 16, 24, 32), "blocks": (1, 2, 1, 1)}


def test_known_classes_keep_their_outputs_in_any_order(tiny, capsys):
    old, new = MaskRCNN(tiny, ["a", "b", "c"]), MaskRCNN(tiny, ["c", "x", "a", "y"])
    old.resnet.stem.bn.avg_mean[:] = 0.3
    fine_tuning.copy_weights(new, old)
    assert capsys.readouterr().err.endswith(
        "new to the model: x, y.\nClasses of the model that the data lacks are dropped: b.\n"
    )

    def outputs(model, labels):
        with minigrad.using_config("train", False):
            found = model.propose(SCENE[None])
            boxes = [found.proposals[0][:3]]
            logits, codes = model.box_head(found.levels, boxes)
            masks = model.mask_head(found.levels, boxes, np.array(labels))
        return [logits.array[:, labels], codes.array[:, labels], masks.array]

    for ours, theirs in zip(outputs(new, [0, 1, 3]), outputs(old, [0, 3, 1])):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("same_classes", [True, False])
def test_init(same_classes, folder, tmp_path, capsys):
    old, file, out = load_model(MODELS / "format3.npz"), tmp_path / "old.npz", tmp_path / "run"
    old.class_names = [*NAMES, "milk"] if same_classes else old.class_names
    old.record()
    minigrad.serializers.save_npz(file, old)
    args = ["train", "--data", folder, "--init", file, "--steps", 1, "--lr", 1e-9, "--out", out]
    command(*args)
    new = load_model(out / "model.npz")
    assert (new.class_names, new.pixel_rule.channels, len(new.trained_on)) == (NAMES, (3, 1), 6)
    assert (new.recipe.anchor_ratios == old.recipe.anchor_ratios) == same_classes
    np.testing.assert_allclose(new.box_head.fc1.W.array, old.box_head.fc1.W.array, atol=1e-7)
    assert np.allclose(new.mask_head.seg.W.array, old.mask_head.seg.W.array[:3], atol=1e-7) == same_classes
    if same_classes:
        file.unlink()
        command(*args, "--resume")
        assert "Resuming after step 1" in capsys.readouterr().err
        for more, pattern in [
            (["--resume", "--init", "other"], "--init .*old.npz, not .*other"),
            (["--overwrite", "--init", out], "another folder than that of --init"),
            (["--overwrite", "--recipe", "small"], "--recipe cannot go with --init"),
        ]:
            with pytest.raises(SystemExit, match=pattern):
                command(*args, *more)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_bottleneck_is_its_plain_layers(frozen, rng):
    block, x = Bottleneck(4, 8, 2, frozen), rng.normal(size=(2, 4, 6, 6)).astype(np.float32)

    def plain(layer, h):
        with minigrad.using_config("train", not frozen):
            return layer.bn(layer.conv(h)).array

    h = plain(block.second, plain(block.first, x).clip(0)).clip(0)
    expected = (plain(block.third, h) + plain(block.shortcut, x)).clip(0)
    np.testing.assert_allclose(block(x).array, expected, atol=1e-4)
    np.testing.assert_allclose(block.shortcut(x).array, plain(block.shortcut, x), atol=1e-4)


def test_resnet50_has_its_published_size():
    arrays = dict(pretrained.named_arrays(ResNet(converting.TORCHVISION)))
    # It has 25,557,032 parameters, 2,049,000 of them in its classifier.
    assert (
        sum(array.size for name, array in arrays.items() if "running" not in name) == 25_557_032 - 2_049_000
    )


def test_the_backbone_option_fetches_and_trains_its_own_weights(tiny, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "small", tiny)
    monkeypatch.setitem(BACKBONES, "resnet50", BACKBONES["resnet50"] | NARROW)
    stored = dict(pretrained.named_arrays(ResNet(dataclasses.replace(tiny, **BACKBONES["resnet50"]))))
    save_file(stored, tmp_path / "weights")
    hub = {"timm/resnet50.a1_in1k": tmp_path / "weights"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, _: hub[name])
    args = ["train", "--data", folder, "--recipe", "small", "--steps", 1, "--out", tmp_path / "run"]
    command(*args, "--backbone", "resnet50")
    trained = dict(pretrained.named_arrays(load_model(tmp_path / "run" / "model.npz").resnet))
    np.testing.assert_array_equal(trained["conv1.weight"], stored["conv1.weight"])
    assert 0 < abs(trained["layer2.1.conv3.weight"] - stored["layer2.1.conv3.weight"]).max() < 0.01
    with pytest.raises(SystemExit, match="--backbone resnet50, not resnet18"):
        command(*args, "--resume", "--backbone", "resnet18")


@pytest.fixture
def weights(monkeypatch):
    """The state dict of a narrow twin of torchvision's model. tests/parity has the real one."""
    narrow = dataclasses.replace(
        converting.TORCHVISION, **NARROW, channels=8, box_hidden=16, test_proposals=50
    )
    monkeypatch.setattr(converting, "TORCHVISION", narrow)
    monkeypatch.setitem(sys.modules, "torch", None)
    state = converting.state_dict(MaskRCNN(narrow, ["a", "b"]))
    return {name: np.ascontiguousarray(array) for name, array in state.items()}


def test_safetensors_convert_without_torch_and_then_predict_and_train(weights, folder, tmp_path):
    save_file(weights, tmp_path / "w.safetensors")
    file = tmp_path / "new" / "coco.npz"
    args = ["convert", tmp_path / "w.safetensors", "--out", file, "--min-size", 64, "--classes", "tea, café"]
    command(*args)
    np.testing.assert_equal(converting.state_dict(load_model(file)), weights)
    found = Detector.load(file).predict(SCENE, min_score=0.1)
    assert list(found.counts) == ["tea", "café"] and found.label_image.shape == (96, 96) and len(found)
    with pytest.raises(SystemExit, match=r"already holds coco\.npz"):
        command(*args)
    command(
        "train", "--data", folder, "--init", file, "--steps", 1, "--crop-size", 64, "--out", tmp_path / "run"
    )
    recipe = load_model(tmp_path / "run" / "model.npz").recipe
    assert (recipe.shorter_side, recipe.mask_groups, recipe.learning_rate) == (0, 0, 1e-4)


KEY = "rpn.head.cls_logits.bias"


@pytest.mark.parametrize(
    ("change", "args", "pattern"),
    [
        ({KEY: np.zeros(9)}, [], rf"{KEY} must have the shape \(3,\), got \(9,\)"),
        ({KEY: None}, [], rf"{KEY} must have the shape \(3,\), got no such key"),
        ({KEY: np.full(3, np.nan)}, [], f"{KEY} is not"),
        ({"rpn.head.conv.1.0.bias": np.zeros(8)}, [], "which has no rpn.head.conv.1.0.bias"),
        ({}, ["--classes", "background,a,b"], "--classes must be 2 different names"),
        ({}, ["--classes", "a,a"], "--classes must be 2 different names"),
    ],
)
def test_weights_that_do_not_fit(change, args, pattern, weights, tmp_path):
    save_file(
        {name: a for name, a in (weights | change).items() if a is not None}, tmp_path / "w.safetensors"
    )
    with pytest.raises(SystemExit, match=pattern):
        command("convert", tmp_path / "w.safetensors", "--out", tmp_path, *args)


def test_a_pth_needs_torch(weights, tmp_path):
    with pytest.raises(SystemExit, match=r"w\.pth needs torch.*\.safetensors"):
        command("convert", tmp_path / "w.pth", "--out", tmp_path)
