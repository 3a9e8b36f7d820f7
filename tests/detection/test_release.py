"""Programs that were written for `examples.mask_rcnn`, and what they stored, keep working."""

import importlib
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from minigrad.detection.model.network import load_model

from .folders import coco, pixels, rectangle, save
from .processes import ROOT
from .test_commands import MODELS, SAVED, SCENE, command

NAMES = {
    "__main__": "main make_parser whole_number number image_size AnchorSizes SCORES train evaluate predict",
    "applying": "OVERLAY validate predict",
    "backbone": "ConvNorm Block ResNet FeaturePyramid",
    "boxes": "Array sizes iou encode decode clip around image_indices",
    "checkpoint": "Checkpoint save load",
    "data": "Patch Scene Dataset Example random_crop",
    "errors": "UserError note report some",
    "heads": "ANCHOR_RATIOS BOX_BINS MASK_BINS BOX_CODE_WEIGHTS ProposalHead BoxHead MaskHead",
    "images": "SUFFIXES MAX_PIXELS files_under opened inspect turned_upright read_rgb resize resize_patch",
    "inference": "Detection detect paste",
    "losses": "training_losses",
    "masks": "encode decode sides area from_segmentation from_labels",
    "model": "FORMAT_VERSION MEAN DEVIATION FirstStage MaskRCNN load_model",
    "options": "FLAGS Options",
    "outputs": "claimed refuse_existing replacing write_json",
    "pictures": "Panel panel tally draw_predictions draw_overlay draw_losses",
    "pretrained": "REPOSITORY fetch load named_arrays",
    "proposals": "make_anchors propose",
    "ranks": "Ranks ALONE",
    "reading.coco": "parse read",
    "reading.dataset": "LabelledImages",
    "reading.finder": "split_of Finder",
    "reading.label_images": "CLASS_NAME folders read",
    "reading.layout": "Reader read read_last",
    "reading.listing": "Labelled Entry Listing check_all digest",
    "reading.splits": "for_training for_scoring",
    "recipes": "Recipe RECIPES",
    "run": "CHECKPOINT OUTPUTS Stopped open_data new_model run prepare",
    "scaling": "fit",
    "scoring": "as_results score",
    "shapes": "SIZE Shapes",
    "targets": "Sampled sample_anchors sample_proposals mask_targets",
    "training": "learning_rate Trainer train",
}


def test_every_import_path_has_its_names():
    for path, names in NAMES.items():
        module = importlib.import_module(f"examples.mask_rcnn.{path}")
        assert [name for name in names.split() if not hasattr(module, name)] == [], path


@pytest.mark.parametrize("module", ["examples.mask_rcnn", "minigrad"])
def test_both_commands_take_the_detectors_words(module):
    words = ["-m", module, "evaluate", "--model", "nothing", "--data", "."]
    ended = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (
        1,
        "error: nothing cannot be read: No such file or directory\n",
    )


def test_a_program_and_a_pickle_find_what_they_found():
    from examples.mask_rcnn import backbone, heads, inference, masks, model

    loaded = model.load_model(MODELS / "format2.npz")
    for network in (loaded, pickle.loads((MODELS / "format2.pickle").read_bytes())):
        best = inference.detect(network, SCENE)[0]
        assert (best.label, best.score) == (2, pytest.approx(SAVED[2][1], abs=1e-4))
    # The parts are built from a recipe.
    backbone.FeaturePyramid(loaded.recipe).copyparams(loaded.pyramid)
    heads.ProposalHead(loaded.recipe).copyparams(loaded.proposal_head)
    heads.BoxHead(loaded.recipe, 4).copyparams(loaded.box_head)
    heads.MaskHead(loaded.recipe, 4).copyparams(loaded.mask_head)
    assert list(map(masks.area, masks.from_labels(np.array([[0, 7, 7], [3, 0, 7]])))) == [1, 3]


def test_label_images_by_their_folders(tmp_path):
    from examples.mask_rcnn.reading import label_images

    images, masks = tmp_path / "images", tmp_path / "masks"
    for name in ("train/a.png", "val/b.png"):
        save(images / name, pixels(0))
        save(masks / name, np.uint8(rectangle(1, 1, 5, 5)))
    assert label_images.folders(tmp_path) == {images / split: masks / split for split in ("train", "val")}
    entries = label_images.read(images, masks).entries
    assert [(e.id, e.file.name, len(e.objects)) for e in entries] == [(1, "a.png", 1), (2, "b.png", 1)]


def write_first_formats_data(root):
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
    """Its run left the empty images out and held the only tea out, and goes on so."""
    folder = write_first_formats_data(tmp_path / "data")
    shutil.copy(MODELS / "checkpoint1.npz", tmp_path / "checkpoint.npz")
    for step in (2, 4):
        command("train", "--resume", "--out", tmp_path, "--data", folder)
        assert f"Resuming after step {step} of 4" in capsys.readouterr().err
    model = load_model(tmp_path / "model.npz")
    assert (model.pixel_rule.scaling, len(model.trained_on), model.class_names) == ("levels", 4, ["café"])
