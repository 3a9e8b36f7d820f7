"""Images and masks at another size."""

import numpy as np
from PIL import Image

from .boxes import Array
from .patches import Patch


def resize(image: Array, longer_side: int) -> Array:
    height, width = (max(round(n * longer_side / max(image.shape[:2])), 1) for n in image.shape[:2])
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def resize_patch(patch: Patch, old: tuple[int, ...], new: tuple[int, ...]) -> Patch:
    """The mask when its image goes from size `old` to size `new`: the pixels that are half covered."""
    scale, corner = np.divide(new, old), np.array(patch[:2])
    start = np.floor(corner * scale).astype(int)
    stop = np.minimum(np.ceil((corner + patch.pixels.shape) * scale).astype(int), new)
    # The part of the old image that those new pixels cover, and a window of whole pixels around it.
    low, high = start / scale, stop / scale
    first = np.floor(low).astype(int)
    window = Image.fromarray(patch.window(*first, *(np.ceil(high).astype(int) - first)) * np.uint8(255))
    (top, left), (bottom, right), (height, width) = low - first, high - first, stop - start
    method = Image.Resampling.BOX if scale.max() < 1 else Image.Resampling.BILINEAR
    resized = window.resize((width, height), method, (left, top, right, bottom))
    return Patch(int(start[0]), int(start[1]), np.asarray(resized) >= 128)
