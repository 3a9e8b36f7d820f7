"""The example on a GPU. Nothing here needs pycocotools."""

import dataclasses

import numpy as np
import pytest

import minigrad
from minigrad.detection.data.scenes import random_crop
from minigrad.detection.data.shapes import Shapes
from minigrad.detection.model.inference import detect
from minigrad.detection.model.losses import training_losses
from minigrad.detection.model.network import MaskRCNN
from minigrad.detection.model.recipes import RECIPES
from minigrad.detection.training.trainer import train
from minigrad.testing import assert_allclose

SHAPES = Shapes(100, stream=0)
TINY = dataclasses.replace(
    RECIPES["small"], widths=(8, 8, 16, 16), channels=8, box_hidden=16, crop=64, warmup=1, steps=2
)


def new_model(device, dtype="float64", **changes):
    np.random.seed(0)
    with minigrad.using_config("dtype", dtype):
        return MaskRCNN(dataclasses.replace(TINY, **changes), SHAPES.class_names).to_device(device)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float64", 1e-9)])
@pytest.mark.parametrize("pretrained", [False, True])
def test_one_step_gives_the_cpus_losses_and_gradients(dtype, tolerance, pretrained, gpu):
    def step(device):
        model, rng = new_model(device, dtype, pretrained=pretrained), np.random.default_rng(0)
        losses = training_losses(model, [random_crop(SHAPES, TINY.crop, rng) for _ in range(2)], rng)
        sum(losses.values()).backward()
        return losses | {path: param.grad_var for path, param in model.namedparams() if param.requires_grad}

    actual, expected = step(gpu), step("cpu")
    assert len(expected) > 40
    for name, wanted in expected.items():
        assert actual[name].device == gpu
        assert_allclose(actual[name], wanted, tolerance * max(abs(wanted.array).max(), 1e-3), 0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"weigh_boxes": True},
        {"muon": 3, "fine_masks": True, "mask_margin": 0.125, "jittered_boxes": 2, "detections_per_image": 4},
    ],
)
def test_training_and_detection_follow_the_cpu(changes, gpu):
    def outcome(device):
        model = new_model(device, **changes)
        return list(train(model, SHAPES, seed=0))[-1], detect(model, SHAPES[0].image)

    (losses, found), (cpu_losses, cpu_found) = outcome(gpu), outcome("cpu")
    assert losses == pytest.approx(cpu_losses, rel=1e-6)
    assert [d.label for d in found] == [d.label for d in cpu_found] != []
    for ours, theirs in zip(found, cpu_found):
        assert_allclose(ours.box, theirs.box)
        np.testing.assert_array_equal(ours.mask.pixels, theirs.mask.pixels)


def test_the_command(gpu, machine, tmp_path, monkeypatch):
    run = pytest.importorskip("minigrad.detection.command.run")
    from minigrad.detection.command.main import main

    monkeypatch.setitem(RECIPES, "small", TINY)
    monkeypatch.setattr("minigrad.detection.model.proposals.FEW_BOXES", 0)
    monkeypatch.setattr(
        "minigrad.detection.command.preparing.open_data", lambda *_: (SHAPES, Shapes(2, stream=1))
    )
    main(["train", "--out", str(tmp_path), "--device", str(gpu)])
    assert machine.launches["adjoint_by_box"] == 4 and machine.launches["keep_in_order"] == 6
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == set(run.OUTPUTS)
    # The checkpoint goes back to the GPU.
    main(["train", "--out", str(tmp_path), "--device", str(gpu), "--resume"])
