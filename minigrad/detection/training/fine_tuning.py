"""Fine-tuning: a new model that starts from the weights of another."""

import dataclasses
from typing import Any

import numpy as np

from ..errors import note, short_list
from ..model.network import MaskRCNN
from ..model.recipes import RECIPES, Recipe


def recipe_for(old: MaskRCNN, class_names: list[str]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe to fit to the data, and the fields of it that must stay as the old model has them."""
    default = RECIPES["reference" if old.recipe.pretrained else "small"]
    names = ("image_size", "scale", "crop", "anchor_sizes", "anchor_ratios")
    reset = {name: getattr(default, name) for name in (*names, "steps", "shorter_side")}
    # Known classes keep the size that they were trained at, but torchvision's is too large to train at.
    known = set(class_names) <= set(old.class_names) and not old.recipe.shorter_side
    return dataclasses.replace(old.recipe, **reset), {
        name: getattr(old.recipe, name) for name in (*names, "flips", "turns") if known
    }


def copy_weights(model: MaskRCNN, old: MaskRCNN) -> None:
    """Copy all weights from `old`. The last layers have rows for each class, which are matched by name."""
    for name in ("resnet", "pyramid", "proposal_head"):
        model[name].copyparams(old[name])
    labels = {name: label for label, name in enumerate(old.class_names, 1)}
    pairs = [(new, labels[name]) for new, name in enumerate(model.class_names, 1) if name in labels]
    new_labels, old_labels = np.array([(0, 0), *pairs]).T  # 0 is the background.
    for head in ("box_head", "mask_head"):
        sources = dict(old[head].namedparams())
        for path, param in model[head].namedparams():
            source = sources[path].array
            if path.startswith(("/conf/", "/loc/", "/seg/")):
                rows = np.arange(len(source) // (len(labels) + 1))
                new_rows, old_rows = (each[:, None] * len(rows) + rows for each in (new_labels, old_labels))
                param.array[new_rows] = source[old_rows]
            else:
                param.array[...] = source
    if new := [name for name in model.class_names if name not in labels]:
        note(f"Classes that are new to the model: {short_list(new)}.")
    if dropped := [name for name in labels if name not in model.class_names]:
        note(f"Classes of the model that the data lacks are dropped: {short_list(dropped)}.")
