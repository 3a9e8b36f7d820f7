"""The Python interface to a trained model."""

import math
import numbers
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import minigrad

from .errors import UserError
from .model import inference
from .model.boxes import Array
from .model.counting import Objects, count
from .model.network import MaskRCNN, load_model, model_file
from .model.pixels import BY_PERCENTILES, PixelRule


def read_image(image: Any, *, channels: Sequence[int] | None = None) -> Array:
    """The RGB bytes, (H, W, 3), that a model sees of a path, a Pillow image or an array.

    Its EXIF rotation is applied. If it is not 8-bit, its percentiles 0.1 and 99.9 become black and white.
    `channels` selects up to three, counted from 1. `Detector.read_image` uses a given model's rule.
    """
    return _read(image, BY_PERCENTILES, channels)[0]


class Detector:
    """A trained Mask R-CNN. Make one with `Detector.load`."""

    def __init__(self, network: MaskRCNN) -> None:
        if not isinstance(network, MaskRCNN):
            raise TypeError(f"Detector: make one with Detector.load(path), got {network!r:.60}")
        self._network = network

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Any = "cpu") -> "Detector":
        """The detector in `path`: a model file, a checkpoint, or the folder of a finished run."""
        return cls(load_model(model_file(Path(path))).to_device(minigrad.get_device(device)))

    @property
    def class_names(self) -> list[str]:
        """The names of the model's classes."""
        return list(self._network.class_names)

    @property
    def min_score(self) -> float:
        """The score threshold for counting an object, which training chose on the validation images."""
        return self._network.min_score

    def read_image(self, image: Any, *, channels: Sequence[int] | None = None) -> Array:
        """The RGB bytes that this model sees, by the scaling and the channels that its file records."""
        return _read(image, self._network.pixel_rule, channels)[0]

    def predict(
        self,
        image: Any,
        *,
        min_score: float | None = None,
        scale: float | None = None,
        channels: Sequence[int] | None = None,
    ) -> Objects:
        """The objects in a path, a Pillow image, or an array that is grey, RGB or RGBA of any dtype.

        The options are those of `minigrad predict`. Its hints are warnings here.
        """
        for name, value, most in (("min_score", min_score, 1), ("scale", scale, math.inf)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) <= most):
                rule = "above 0 and at most 1" if most == 1 else "above 0"
                raise UserError(f"Detector.predict: {name} must be a number {rule}, got {value!r}")
        network, (pixels, remarks) = self._network, _read(image, self._network.pixel_rule, channels)
        found = inference.detect(network, pixels, scale)
        objects = count(found, pixels.shape[:2], network.class_names, min_score or network.min_score)
        for hint in (*remarks, *inference.hints(network, pixels.shape[:2], scale, len(objects), "scale=")):
            warnings.warn(hint, stacklevel=2)
        return objects


def _read(image: Any, rule: PixelRule, channels: Sequence[int] | None) -> tuple[Array, list[str]]:
    """The RGB bytes, and a warning for each part of the image that was dropped."""
    try:
        from .data import images
    except ModuleNotFoundError as error:
        error.add_note('In the minigrad checkout, run: pip install ".[detection]"')
        raise
    if channels is not None:
        selected = tuple(channels) if hasattr(channels, "__iter__") else ()
        if not 1 <= len(selected) <= 3 or not all(
            isinstance(n, numbers.Integral) and int(n) > 0 for n in selected
        ):
            raise UserError(f"channels must be one to three whole numbers, counted from 1, got {channels!r}")
        rule = rule._replace(channels=selected)
    decoded = images.decode(image, rule)
    remarks = [remark for remark in images.remarks(decoded, rule) if remark in images.WARNINGS]
    return rule.apply(decoded.upright(), decoded.colour), remarks
