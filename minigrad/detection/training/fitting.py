"""All that a recipe takes from the data, for `train` and `inspect` alike."""

from typing import Any

from ..data.dataset import LabelledImages
from ..model.recipes import Recipe
from . import scaling, symmetry


def fitted(recipe: Recipe, chosen: dict[str, Any], dataset: LabelledImages, ranks: int = 1) -> Recipe:
    """Fields in `chosen` are the user's, and the others follow them."""
    if recipe.adaptive and not chosen.keys() >= {"flips", "turns"}:
        chosen = symmetry.allowed_moves(dataset.outlines(symmetry.OUTLINES)) | chosen
    return scaling.fit(recipe, chosen, dataset.object_sizes(), len(dataset), ranks)
