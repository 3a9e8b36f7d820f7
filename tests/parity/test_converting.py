"""`minigrad convert` against torchvision's own Mask R-CNN, with seeded random weights."""

import argparse
import dataclasses
import re

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection import _utils
from torchvision.ops import FrozenBatchNorm2d

import minigrad
from minigrad.detection.command.main import main
from minigrad.detection.model import converting
from minigrad.detection.model.inference import detect
from minigrad.detection.model.network import load_model


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    options = {"min_size": 64, "max_size": 100, "num_classes": 4}
    model = detection.maskrcnn_resnet50_fpn(weights_backbone=None, **options).eval().requires_grad_(False)
    # With no weights given it has trainable norms, and the published model frozen ones.
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, torch.nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(norm.num_features))
    for name, value in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            value.normal_(0, 0.1)
        elif value.ndim == 1:
            value.uniform_(0.2, 0.4) if "bn3.weight" in name else value.uniform_(0.6, 1.2)
    # A variance for which eps matters.
    model.backbone.body.bn1.running_var[0], model.backbone.body.bn1.weight[0] = 1e-5, 0.01
    return model


def published(state):
    """The keys of the published weights, under the prefix of parallel training."""
    for name, value in state.items():
        name = re.sub(r"mask_head\.(\d)\.0", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}", name)
        yield "module." + re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", name), value


@pytest.mark.parametrize(("size", "eps"), [((45, 57), 1e-5), ((150, 70), 0)], ids=["enlarged", "shrunk"])
def test_the_detections_are_torchvisions(size, eps, peer, tmp_path, monkeypatch):
    _utils.overwrite_eps(peer, eps)
    state = peer.state_dict() if eps else {"model": dict(published(peer.state_dict())), "epoch": 3}
    torch.save(state, tmp_path / "weights.pth")
    options = f"--min-size 64 --max-size 100 --classes a,b,c --eps {eps}".split()
    main(["convert", str(tmp_path / "weights.pth"), "--out", str(tmp_path), *options])
    model = load_model(tmp_path / "model.npz")
    # Fewer of both than the defaults, for speed.
    monkeypatch.setitem(peer.rpn._post_nms_top_n, "testing", 60)
    monkeypatch.setattr(peer.roi_heads, "detections_per_img", 12)
    assert (model.recipe.test_proposals, model.recipe.detections_per_image) == (1000, 100)
    model.recipe = dataclasses.replace(model.recipe, test_proposals=60, detections_per_image=12)

    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    (theirs,) = peer([torch.tensor(image).permute(2, 0, 1) / 255])
    with minigrad.using_config("cpu_kernels", "numpy"):
        ours = detect(model, image)
    assert [d.label for d in ours] == theirs["labels"].tolist() and len(ours) == 12
    np.testing.assert_allclose([d.score for d in ours], theirs["scores"], atol=1e-4)
    np.testing.assert_allclose([d.box[[1, 0, 3, 2]] for d in ours], theirs["boxes"], atol=0.01)
    chances = theirs["masks"][:, 0].numpy()
    masks, clear = np.array([d.mask.window(0, 0, *size) for d in ours]), abs(chances - 0.5) > 1e-3
    np.testing.assert_array_equal(masks[clear], chances[clear] > 0.5)
    assert 0.05 < masks.sum() / (chances > 0).sum() < 0.95


def test_cocos_classes():
    theirs = detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    assert [name or "N/A" for name in converting.COCO_CLASSES.split(",")] == theirs


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ({"args": argparse.Namespace()}, "must be a whole file of tensors alone"),
        (torch.nn.Linear(1, 1), "must be a whole file of tensors alone"),
        ({"fc.weight": torch.zeros(2)}, "must be a state dict of maskrcnn_resnet50_fpn"),
        (torch.zeros(2), "must be a state dict of maskrcnn_resnet50_fpn"),
    ],
)
def test_only_a_state_dict_is_read(content, pattern, tmp_path):
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(SystemExit, match=pattern):
        main(["convert", str(tmp_path / "weights.pth"), "--out", str(tmp_path)])
    assert not (tmp_path / "model.npz").exists()
