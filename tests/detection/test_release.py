"""The pickles and checkpoints of earlier versions, in models/, load and train on. Never remake one."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from minigrad.detection.model.inference import detect
from minigrad.detection.model.network import load_model

from ..backends.test_backends import python
from .folders import coco, save
from .processes import ROOT
from .test_commands import MODELS, SAVED, SCENE, command


def test_the_module_runs_the_detector():
    args = ["-m", "minigrad", "evaluate", "--model", "nothing", "--data", "."]
    ended = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.startswith("error: nothing cannot be read")


def test_a_pickled_model_loads_before_minigrad_is_imported():
    file = MODELS / "format2.pickle"
    assert (
        python(f"import pickle; print(type(pickle.load(open({str(file)!r}, 'rb'))).__name__)") == "MaskRCNN"
    )
    best = detect(pickle.loads(file.read_bytes()), SCENE)[0]
    assert (best.label, best.score) == (2, pytest.approx(SAVED[2][1], abs=1e-4))


def write_data(root):
    """Two images are empty and one has tea. The bytes are spelt out, as a checkpoint has their digests."""
    content = coco(range(7))
    rows = [row for row in content["annotations"] if row["image_id"] not in (3, 7)]
    save(
        root / "labels.json",
        content | {"annotations": [r for r in rows if r["category_id"] == 1 or r["image_id"] == 4]},
    )
    for i in range(7):
        (root / f"{i}.png").write_bytes(b"P6 32 24 255 " + bytes((i + n) % 251 for n in range(32 * 24 * 3)))
    return root


def test_a_checkpoint_of_the_first_format_resumes(tmp_path, capsys):
    """Its run left the empty images out and held the only tea out, and continues that way."""
    folder = write_data(tmp_path / "data")
    shutil.copy(MODELS / "checkpoint1.npz", tmp_path / "checkpoint.npz")
    for step in (2, 4):
        command("train", "--resume", "--out", tmp_path, "--data", folder)
        assert f"Resuming after step {step} of 4" in capsys.readouterr().err
    model = load_model(tmp_path / "model.npz")
    assert (model.pixel_rule.scaling, len(model.trained_on), model.class_names) == ("levels", 4, ["café"])


def test_a_run_of_the_aligned_recipe_resumes(tmp_path):
    shutil.copy(MODELS / "checkpoint2_aligned.npz", tmp_path / "checkpoint.npz")
    command("train", "--resume", "--out", tmp_path, "--data", write_data(tmp_path / "data"))
    model = load_model(tmp_path / "model.npz")
    assert model.recipe.aligned and model.class_names == ["object"]  # It was started with --one-class.
    # The mean loss of the release's own four steps.
    assert json.loads((tmp_path / "metrics.json").read_text())["final_loss"] == pytest.approx(
        1.86983, abs=1e-3
    )


def test_pickled_trainers_take_the_step_that_they_took(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(Path("data"))
    first = pickle.loads((MODELS / "trainer1.pickle").read_bytes())  # It names `examples.mask_rcnn`.
    second, detector, objects = pickle.loads((MODELS / "trainer2.pickle").read_bytes())
    assert len(detector.predict("data/0.png", min_score=0.01)) == len(objects.masks) == 9
    assert [first.step()["total"], second.step()["total"]] == pytest.approx([1.71421, 3.14947], abs=1e-3)
