"""What the user asks of a training run."""

import dataclasses
from pathlib import Path
from typing import Any

from ..model.recipes import Recipe

# The fields of a recipe that have an option.
FLAGS = {
    "steps": "--steps",
    "batch_size": "--batch-size",
    "learning_rate": "--lr",
    "image_size": "--image-size",
    "scale": "--scale",
    "crop": "--crop-size",
    "anchor_sizes": "--anchor-sizes",
    "anchor_ratios": "--anchor-ratios",
    "flips": "--flips",
    "turns": "--turns",
}
# The options that say how the data is read.
DATA_FLAGS = (
    *("images", "labels", "channels", "validation"),
    *("split_blobs", "one_class", "ignore_value", "background_value"),
)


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
    said: dict[str, Any] = dataclasses.field(default_factory=dict)  # those of DATA_FLAGS that were given
    backbone: str | None = None
    init: Path | None = None


def settings(recipe: Recipe) -> str:
    """The options that would give this recipe."""
    return " ".join(f"{flag} {spelt(getattr(recipe, name))}" for name, flag in FLAGS.items())


def spelt(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple | list):
        return ",".join(map(spelt, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
