"""The heads, built from a recipe."""

from minigrad import detection
from minigrad.detection.model.heads import BOX_BINS, BOX_CODE_WEIGHTS, MASK_BINS
from minigrad.detection.model.recipes import ANCHOR_RATIOS, Recipe

__all__ = [
    "ANCHOR_RATIOS",
    "BOX_BINS",
    "BOX_CODE_WEIGHTS",
    "MASK_BINS",
    "BoxHead",
    "MaskHead",
    "ProposalHead",
]


class ProposalHead(detection.ProposalHead):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.channels)


class BoxHead(detection.BoxHead):
    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__(recipe.channels, classes, hidden=recipe.box_hidden, aligned=recipe.aligned)


class MaskHead(detection.MaskHead):
    def __init__(self, recipe: Recipe, classes: int) -> None:
        layers, groups = recipe.mask_convolutions, recipe.mask_groups
        super().__init__(recipe.channels, classes, convolutions=layers, groups=groups, aligned=recipe.aligned)
