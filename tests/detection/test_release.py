"""Programs that were written for `examples.mask_rcnn`, and what they stored, keep working."""

import importlib
import subprocess
import sys

import pytest

from .children import ROOT

NAMES = {
    "__main__": "main make_parser whole_number",
    "applying": "validate predict",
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
    "reading.label_images": "CLASS_NAME read",
    "reading.layout": "read read_last",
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
