"""Labelled images, and the random crops that are trained on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import UserError
from ..model import boxes
from ..model.boxes import Array
from ..model.patches import Patch
from ..model.recipes import FLIPS, Recipe
from ..model.targets import Example

# An object with fewer pixels than this in a crop is left out of it.
MIN_PIXELS = 4
# After this many crops with no object, the next ones are placed over an object.
UNIFORM_ATTEMPTS = 10
# The probability of keeping a crop with no object. It stops such crops from filling the batches.
BACKGROUND_CHANCE = 0.5


class Scene(NamedTuple):
    image: Array  # RGB bytes, (H, W, 3)
    masks: list[Patch]
    labels: list[int]  # from 1
    crowds: tuple[Patch, ...] = ()  # regions of objects that are not labelled one by one


class Dataset(Protocol):
    class_names: list[str]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scene: ...

    def image(self, index: int) -> Array:
        """The image at the size of its annotations."""

    def annotations(self) -> dict[str, Any]:
        """The ground truth in COCO's format, with images in index order and categories in label order."""


def training_crop(
    dataset: Dataset, recipe: Recipe, rng: np.random.Generator, shard: Sequence[int]
) -> Example:
    """A `random_crop` with the recipe's size, scale, flips and rotations."""
    remaining_scale = recipe.scale / getattr(dataset, "scale", 1)  # The data set may have resized already.
    scale = remaining_scale * (recipe.scale_jitter ** rng.uniform(-1, 1) if recipe.scale_jitter != 1 else 1)
    side = max(round(recipe.crop / scale), 2)
    example = random_crop(
        dataset, side, rng, shard, recipe.flips, recipe.turns, remaining_scale, recipe.empty_crops
    )
    if side == recipe.crop:
        return example
    from ..model.resizing import resize  # A recipe that does not resize needs no Pillow.

    scale = recipe.crop / side
    return dataclasses.replace(
        example, image=resize(example.image, recipe.crop), boxes=example.boxes * scale, scale=scale
    )


def random_crop(
    dataset: Dataset,
    size: int,
    rng: np.random.Generator,
    shard: Sequence[int] | None = None,
    flips: str = "both",
    turns: bool = False,
    scale: float = 1,
    empty: bool = False,
) -> Example:
    """A square of an image, flipped at random and padded with black.

    It has an object, unless its image has none or `empty` is true. It comes from one of the images whose
    indices are in `shard`, or from any. It will be enlarged by `scale`.
    """
    shard = shard or range(len(dataset))
    for attempt in range(1000):
        image, patches, labels, crowds = dataset[shard[int(rng.integers(len(shard)))]]
        top, left = (int(rng.integers(max(n - size, 0) + 1)) for n in image.shape[:2])
        if attempt >= UNIFORM_ATTEMPTS and patches:
            patch = patches[int(rng.integers(len(patches)))]
            corner = np.add(patch[:2], np.array(patch.pixels.shape) // 2) - rng.integers(size, size=2)
            top, left = np.minimum(corner, np.subtract(image.shape[:2], size)).clip(0).tolist()
        region = top, left, size, size
        windows = {i: patch.window(*region) for i, patch in enumerate(patches) if patch.touches(*region)}
        kept = [i for i, window in windows.items() if _is_large_enough(window, patches[i], scale)]
        background = (empty or not patches) and attempt == 0 and rng.random() < BACKGROUND_CHANCE
        if not kept and not background:
            continue
        image = image[top : top + size, left : left + size]
        image = np.pad(image, [(0, size - image.shape[0]), (0, size - image.shape[1]), (0, 0)])
        masks = np.array([windows[i] for i in kept], bool).reshape(-1, size, size)
        crowd = np.any([patch.window(*region) for patch in crowds], axis=0) if crowds else None
        transform = _random_transform(rng, flips, turns)
        image, masks = transform(image.transpose(2, 0, 1)).transpose(1, 2, 0), transform(masks).copy()
        crowd = None if crowd is None else transform(crowd)
        return Example(image, masks, boxes.from_masks(masks), np.array(labels, int)[kept], crowd)
    raise UserError(
        f"no object of {MIN_PIXELS} pixels or more was found in 1,000 crops. Try a larger --image-size"
    )


def _is_large_enough(window: Array, patch: Patch, scale: float) -> bool:
    """Whether the crop holds enough of the object. A tiny one counts if it is whole and is enlarged."""
    area = int(np.count_nonzero(window))
    return area >= MIN_PIXELS or (area * scale**2 >= MIN_PIXELS and area == int(patch.pixels.sum()))


def _random_transform(rng: np.random.Generator, flips: str, turns: bool) -> Callable[[Array], Array]:
    """A function that applies one random flip and rotation to the last two axes."""
    down, across = np.where(FLIPS[flips], rng.choice([1, -1], 2), 1).tolist()
    quarters = int(rng.integers(4)) if turns else 0
    return lambda planes: np.rot90(planes[..., ::down, ::across], quarters, (-2, -1))
