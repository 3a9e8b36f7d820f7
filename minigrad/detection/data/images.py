"""Image files, as RGB bytes of (H, W, 3)."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import UserError
from ..model.boxes import Array
from .scenes import Patch

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow may not read these. A phone's photographs are then reported, rather than passed over.
SUFFIXES |= {".avif", ".heic", ".heif", ".jp2"}
MAX_PIXELS = 250_000_000
# `opened` applies the limit above. Pillow's own is below the size of some cameras' pictures.
Image.MAX_IMAGE_PIXELS = None
# Cameras write damaged EXIF blocks around sound pictures.
warnings.filterwarnings("ignore", ".*EXIF", UserWarning, "PIL")
# What brings an image of each EXIF orientation upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def files_under(folder: Path) -> list[Path]:
    """The images in a folder and in those below it, in order of name, without hidden ones."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead back to a folder that has been visited.
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.suffix.lower() in SUFFIXES)


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    """An image whose header is within the limit. A failure to decode it inside the block names the file."""
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{file} must have at most {MAX_PIXELS:,} pixels, got {image.width}x{image.height}"
                )
            yield image
    except UnidentifiedImageError:
        raise UserError(f"{file} cannot be read: it is not an image of a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def inspect(file: Path) -> tuple[tuple[int, int], int]:
    """Decode a file, to be sure that it is whole. Gives its upright (height, width) and EXIF orientation."""
    with opened(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is read to its end just the same, several times faster.
        image.load()
        # After loading, as Pillow turns a TIFF upright by itself and then drops the tag.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.format == "TIFF":
            width, height = image.size
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width), orientation


def turned_upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the EXIF block, and fails on a tag of an unexpected type."""
    image.load()
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def read_rgb(file: Path, upright: bool = True) -> Array:
    """`upright` applies the EXIF rotation, as viewers do. Transparency is dropped."""
    with opened(file) as stored:
        image = turned_upright(stored) if upright else stored
        if image.mode.startswith(("I", "F")):
            return np.dstack([_as_bytes(np.asarray(image))] * 3)
        return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _as_bytes(grey: Array) -> Array:
    """Pillow would clip deep grey to white. And 16-bit files often hold 12 bits, which would be black."""
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0).clip(0)
    brightest = float(grey.max())
    white = next((level for level in (1, 255, 4095, 65535) if brightest <= level), brightest)
    return np.rint(grey * (255 / white)).astype(np.uint8)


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
