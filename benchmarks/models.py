"""The example's whole model as Cases: both sides have the same weights and see the same images."""

import functools
import importlib
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Case


def _setup(data: Path | None) -> tuple[Any, Any]:
    from minigrad.detection.command import preparing  # It needs pycocotools, which the other cases do not.
    from minigrad.detection.model.recipes import RECIPES

    dataset, _ = preparing.open_data(data)
    return dataset, preparing.new_model(RECIPES["reference"], dataset.class_names, 0, None)


def _peer() -> Any:
    return importlib.import_module("benchmarks.torchvision_peer")


def _is_channels_last(marker: Any) -> bool:
    return not marker.is_contiguous()


# A constant that each side converts to its layout, and from which the peer learns which that is.
_MARKER = np.zeros((2, 2, 2, 2), np.float32)


def training_step(data: Path | None) -> Case:
    from minigrad.detection.training.trainer import train

    @functools.cache
    def ours() -> Any:
        dataset, model = _setup(data)
        return train(model, dataset, 0)

    @functools.cache
    def peer(channels_last: bool) -> Any:
        dataset, model = _setup(data)
        return _peer().train(_peer().build(model, channels_last), model.recipe, dataset, 0)

    # Each side draws its own samples of anchors and boxes, so the first losses are only close.
    return Case(
        lambda _: np.array(next(ours())["total"]),
        lambda marker: np.array(next(peer(_is_channels_last(marker)))["total"]),
        constants=[_MARKER],
        order=0,
        tolerance=0.2,
    )


def inference(data: Path | None) -> Case:
    """Detection on one image. Untrained heads reject no box, so both sides reach the detection limit."""
    from minigrad.detection.model.inference import detect

    dataset, model = _setup(data)
    size, scene = 512, dataset[0].image
    image = np.tile(scene, (-(-size // scene.shape[0]), -(-size // scene.shape[1]), 1))[:size, :size]
    peer = functools.cache(
        lambda channels_last: _peer().build(model, channels_last).eval().requires_grad_(False)
    )
    return Case(
        lambda _: np.array([found.score for found in detect(model, image)]),
        lambda marker: peer(_is_channels_last(marker))([_peer().as_tensor(image)])[0]["scores"],
        constants=[_MARKER],
        order=0,
        tolerance=1e-3,
    )
