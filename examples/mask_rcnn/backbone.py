"""The backbone, with a pyramid that is built from a recipe."""

from minigrad import detection
from minigrad.detection.model.backbone import Block, ConvNorm, ResNet
from minigrad.detection.model.recipes import Recipe

__all__ = ["Block", "ConvNorm", "FeaturePyramid", "ResNet"]


class FeaturePyramid(detection.FeaturePyramid):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.widths, recipe.channels)
