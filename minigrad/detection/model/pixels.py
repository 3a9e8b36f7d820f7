"""From pixels of any depth and any number of channels to the RGB bytes that a model sees."""

from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .boxes import Array

MAX_PIXELS = 250_000_000
# The values that become black and white. They leave out hot and dead pixels.
PERCENTILES = (0.1, 99.9)


class PixelRule(NamedTuple):
    """How pixel values become RGB bytes. A model file records it, so new images are read as in training."""

    scaling: str = "percentiles"  # or "levels"
    channels: tuple[int, ...] = ()  # counted from 1. None are chosen by default.

    def check(self, name: object, channels: int, colour: bool) -> None:
        """Refuse an image that lacks a chosen channel, or has too many to choose from."""
        if self.channels and max(self.channels) > channels:
            raise UserError(
                f"{name} must have channel {max(self.channels)}, but has {channels}. "
                "Choose others with --channels, counted from 1"
            )
        if channels > 3 and not colour and not self.channels:
            raise UserError(
                f"{name} must have at most 3 channels or pages, got {channels:,}. If they are channels, "
                "choose up to three, as in --channels 1,2,4. If they are a stack, save its planes or their "
                "projection"
            )

    def apply(self, pixels: Array, colour: bool) -> Array:
        """The RGB bytes of `pixels`, (H, W, C). `colour` marks RGB or RGBA, not separate channels."""
        if colour and not self.channels:
            # The three are scaled as one, which keeps the hues.
            return np.ascontiguousarray(self._bytes(pixels[:, :, :3]))
        selected = self.channels or range(1, 2 if self.scaling == "levels" else pixels.shape[2] + 1)
        planes = [self._bytes(pixels[:, :, channel - 1]) for channel in selected]
        if len(planes) == 2:
            planes.append(np.zeros_like(planes[0]))
        return np.dstack(planes * 3 if len(planes) == 1 else planes)

    def _bytes(self, values: Array) -> Array:
        if values.dtype == bool:
            return values * np.uint8(255)
        if values.dtype == np.uint8:
            return values
        return _by_levels(values) if self.scaling == "levels" else _by_percentiles(values)


BY_PERCENTILES = PixelRule()
# The rule of the models whose files record none. They saw only the first of several channels.
BY_LEVELS = PixelRule("levels")


def _by_percentiles(values: Array) -> Array:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(values.shape, np.uint8)
    # Rounded inwards, so that one stray pixel is ignored in a small image too.
    low = float(np.percentile(finite, PERCENTILES[0], method="higher", overwrite_input=True))
    high = float(np.percentile(finite, PERCENTILES[1], method="lower", overwrite_input=True))
    if high <= low:
        # Nearly all pixels are equal, so the few others set the range.
        low, high = float(finite.min()), float(finite.max())
    scaled = np.nan_to_num(values.astype(np.result_type(values, np.float32)), False, low).clip(low, high)
    scaled -= low
    scaled /= (high - low) / 255 or 1
    return np.rint(scaled).astype(np.uint8)


def _by_levels(values: Array) -> Array:
    """Bytes in which white is the first usual maximum that no pixel exceeds, or 16-bit colour's high byte."""
    if values.ndim == 3 and values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
    brightest = float(values.max())
    white = next((level for level in (1, 255, 4095, 65535) if brightest <= level), brightest)
    return np.rint(values * (255 / white)).astype(np.uint8)
