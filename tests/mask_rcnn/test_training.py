"""Training and the command line, end to end."""

import dataclasses
import json
import statistics

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import minigrad
from examples.mask_rcnn import run, scoring
from examples.mask_rcnn.__main__ import main
from examples.mask_rcnn.errors import UserError
from examples.mask_rcnn.inference import detect
from examples.mask_rcnn.model import MaskRCNN, load_model
from examples.mask_rcnn.recipes import RECIPES
from examples.mask_rcnn.shapes import Shapes
from examples.mask_rcnn.training import learning_rate, train

SHAPES = Shapes(1000, stream=0)


def test_the_loss_falls_and_unseen_shapes_are_found():
    model = MaskRCNN(dataclasses.replace(RECIPES["small"], steps=200, warmup=10), SHAPES.class_names)
    history = list(train(model, SHAPES, seed=0))

    def mean(name, steps):
        return statistics.fmean(losses[name] for losses in steps)

    # The box head's box loss counts positives only, so it first rises as proposals begin to hit objects.
    for name in ("total", "proposal_class", "proposal_box", "class", "mask"):
        assert mean(name, history[-20:]) < 0.7 * mean(name, history[:3]), name
    unseen = Shapes(20, stream=1)
    truth = unseen.annotations()
    results = scoring.as_results([detect(model, unseen[i].image) for i in range(len(unseen))], truth)
    assert scoring.score(results, truth, 50)["mask_ap50"] > 20


def test_one_seed_gives_one_result_and_numpy_agrees_with_numba(tiny):
    def history(seed, kernels="numba"):
        with minigrad.using_config("cpu_kernels", kernels):
            return list(train(run.new_model(tiny, SHAPES.class_names, seed, None), SHAPES, seed))

    assert history(1) == history(1) != history(2)
    assert history(1, "numpy")[0] == pytest.approx(history(1)[0], rel=1e-4)


def test_a_pretrained_backbone_keeps_its_first_layer_and_its_norms(tiny):
    model = MaskRCNN(dataclasses.replace(tiny, pretrained=True), SHAPES.class_names)
    before = dict(model.copy("copy").resnet.namedparams())
    list(train(model, SHAPES, seed=0))
    for path, param in model.resnet.namedparams():
        assert np.array_equal(param.array, before[path].array) == (
            "/bn/" in path or path.startswith("/stem")
        ), path
    assert not model.resnet.stages[0][0].first.bn.avg_mean.any()


def test_the_schedule():
    rates = [learning_rate(RECIPES["reference"], step) for step in (0, 250, 500)]
    assert rates == pytest.approx([2e-5, 5e-4, 0])


def test_a_loss_that_is_not_finite_stops_the_run(tiny):
    model = MaskRCNN(tiny, SHAPES.class_names)
    model.mask_head.seg.b.array[:] = np.nan
    with pytest.raises(UserError, match=r"at step 1, these losses are not finite: mask$"):
        next(train(model, SHAPES, seed=0))


def test_an_image_of_any_size_and_one_with_nothing_in_it(tiny):
    model, image = MaskRCNN(tiny, SHAPES.class_names), SHAPES[0].image[:5, :37]
    found = detect(model, image)
    assert found and all((d.box >= 0).all() and (d.box <= [5, 37, 5, 37]).all() for d in found)
    model.box_head.conf.b.array[0] = 100
    assert detect(model, image) == []


def test_the_command_writes_a_whole_run_and_will_not_replace_it_unasked(coco_folder, tmp_path, capsys):
    out = tmp_path / "runs" / "first"
    command = ["train", "--data", str(coco_folder), "--recipe", "small", "--steps", "2", "--out", str(out)]
    main(command)
    assert "mask AP50" in capsys.readouterr().out
    assert sorted(path.name for path in out.iterdir()) == sorted(run.OUTPUTS)
    metrics = json.loads((out / "metrics.json").read_text())
    assert list(metrics) == ["mask_ap", "mask_ap50", "box_ap", "final_loss", "seconds_per_step"]
    for name in ("loss.png", "predictions.png"):
        with Image.open(out / name) as picture:
            assert np.asarray(picture.convert("L")).std() > 10

    # The results open in pycocotools, and the saved model gives them again.
    truth = COCO(coco_folder / "annotations" / "instances_val.json")
    truth.dataset["info"] = {}
    stored = truth.loadRes(str(out / "detections.json")).imgToAnns[0]
    again = detect(load_model(out / "model.npz"), Shapes(1, stream=1)[0].image)
    assert [(r["category_id"], r["score"]) for r in stored] == [(7 * d.label, d.score) for d in again] != []

    model = (out / "model.npz").read_bytes()
    with pytest.raises(SystemExit, match=r"already holds model\.npz.*--overwrite"):
        main([*command, "--seed", "1"])
    assert (out / "model.npz").read_bytes() == model
    main([*command, "--seed", "1", "--overwrite"])
    assert (out / "model.npz").read_bytes() != model


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--device", "tpu"], "--device tpu: .*must be 'cpu', 'cuda'"),
        (["--device", "cuda:999"], "--device cuda:999: (CUDA needs|.*one that is visible)"),
        (["--data", "nowhere"], "--data must be a COCO-format folder"),
        (["--backbone-weights", "nothing"], "--backbone-weights must be a safetensors file"),
        (["--out", "file/run"], "--out must be a folder that can be written"),
    ],
)
def test_bad_options_end_with_one_line(options, pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=f"^error: {pattern}"):
        main(["train", "--out", "run", *options])
    assert not (tmp_path / "run").exists()
