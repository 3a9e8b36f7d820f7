"""A new model that starts from the weights of another."""

import dataclasses
from typing import Any

import numpy as np

from ..errors import note, some
from ..model.network import MaskRCNN
from ..model.recipes import RECIPES, Recipe


def recipe_after(old: MaskRCNN, class_names: list[str]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe to fit to the data, and the fields of it that must stay as the old model has them."""
    usual = RECIPES["reference" if old.recipe.pretrained else "small"]
    names = ("image_size", "scale", "crop", "anchor_sizes", "anchor_ratios")
    fresh = {name: getattr(usual, name) for name in (*names, "steps", "shorter_side")}
    # It knows its own classes at the size at which it saw them. torchvision's size is too large to train at.
    known = set(class_names) <= set(old.class_names) and not old.recipe.shorter_side
    return dataclasses.replace(old.recipe, **fresh), {
        name: getattr(old.recipe, name) for name in (*names, "flips", "turns") if known
    }


def inherit(model: MaskRCNN, old: MaskRCNN) -> None:
    """Copy all weights. The last layers have rows for each class, and those go by name."""
    for name in ("resnet", "pyramid", "proposal_head"):
        model[name].copyparams(old[name])
    labels = {name: label for label, name in enumerate(old.class_names, 1)}
    pairs = [
        (0, 0),
        *((new, labels[name]) for new, name in enumerate(model.class_names, 1) if name in labels),
    ]
    ours, theirs = np.array(pairs).T
    for head in ("box_head", "mask_head"):
        sources = dict(old[head].namedparams())
        for path, param in model[head].namedparams():
            source = sources[path].array
            if path.startswith(("/conf/", "/loc/", "/seg/")):
                rows = np.arange(len(source) // (len(labels) + 1))
                param.array[ours[:, None] * len(rows) + rows] = source[theirs[:, None] * len(rows) + rows]
            else:
                param.array[...] = source
    if new := [name for name in model.class_names if name not in labels]:
        note(f"Classes that are new to the model: {some(new)}.")
    if lost := [name for name in labels if name not in model.class_names]:
        note(f"Classes of the model that the data lacks are dropped: {some(lost)}.")
