"""What the user asks of a training run."""

import dataclasses
from pathlib import Path
from typing import Any

# The fields of a recipe that have an option.
FLAGS = {
    "steps": "--steps",
    "batch_size": "--batch-size",
    "learning_rate": "--lr",
    "image_size": "--image-size",
    "crop": "--crop-size",
    "anchor_sizes": "--anchor-sizes",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """None is an option that was not given, and so takes its default or the resumed run's value."""

    out: Path
    data: Path | None
    recipe: str | None
    seed: int | None
    chosen: dict[str, Any]  # those of FLAGS that were given
    backbone_weights: Path | None
    checkpoint_every: int | None
    skip_bad: bool
    resume: bool
    overwrite: bool
