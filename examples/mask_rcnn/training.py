"""The training loop."""

import math
from collections.abc import Iterator

import numpy as np

from minigrad import optimizers

from .data import Dataset, random_crop
from .errors import UserError
from .losses import training_losses
from .model import MaskRCNN
from .recipes import Recipe


def learning_rate(recipe: Recipe, step: int) -> float:
    """A linear warm-up times a cosine decay. `step` counts from 0."""
    warmup = min((step + 1) / recipe.warmup, 1)
    return recipe.learning_rate * warmup * (1 + math.cos(math.pi * step / recipe.steps)) / 2


def train(model: MaskRCNN, dataset: Dataset, seed: int) -> Iterator[dict[str, float]]:
    """Take the recipe's steps one by one, giving each step's losses and their "total"."""
    recipe = model.recipe
    # Two streams, so that the crops do not depend on how many boxes the model has proposed.
    crops, sampling = np.random.default_rng(seed).spawn(2)
    optimizer = optimizers.Adam().setup(model)
    for param in model.params():
        if param.update_rule is not None:
            param.update_rule.enabled = param.requires_grad

    for step in range(recipe.steps):
        batch = [random_crop(dataset, recipe.crop, crops) for _ in range(recipe.batch_size)]
        losses = training_losses(model, batch, sampling)
        values = {name: loss.item() for name, loss in losses.items()}
        if bad := [name for name, value in values.items() if not math.isfinite(value)]:
            raise UserError(
                f"training diverged: at step {step + 1}, these losses are not finite: {', '.join(bad)}"
            )
        first, *others = losses.values()
        sum(others, first).backward()
        optimizer.alpha = learning_rate(recipe, step)
        optimizer.update()
        # Let go of this step's graph and gradients before the next step makes its own.
        del losses, first, others
        model.cleargrads()
        yield {"total": sum(values.values()), **values}
