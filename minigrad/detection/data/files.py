"""Listing and reading a folder's files, and the splits that their names show."""

import json
import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import UserError

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow may not read these. A phone's photographs are then reported, and not skipped.
SUFFIXES |= {".avif", ".heic", ".heif", ".jp2"}
# The endings of the pictures that `predict` writes.
OVERLAY, LABELS = "_overlay.png", "_labels.png"
MAX_FILE_BYTES = 2 * 10**9

SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"test": "test", "testing": "test"}


def files_under(folder: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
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
    return sorted(file for file in files if file.suffix.lower() in suffixes)


def split_of(relative: Path) -> str | None:
    """The split (train, val or test), if the words of a path name exactly one."""
    named = {SPLITS[word] for word in re.findall("[a-z]+", str(relative).lower()) if word in SPLITS}
    return named.pop() if len(named) == 1 else None


def nfc(text: str) -> str:
    """The text in Unicode form NFC. macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", text)


def stem_of(file: Path) -> str:
    """The normalized stem, which an image and its label file have in common."""
    return nfc(file.stem).casefold().strip()


def read_bytes(file: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        if (size := file.stat().st_size) > limit:
            raise UserError(f"{file} must be at most {limit:,} bytes, got {size:,}")
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from None


def read_text(file: Path) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} must be saved as UTF-8, got: {error}") from None


def read_json(file: Path) -> Any:
    content = read_bytes(file)
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} must be saved as UTF-8, got: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} must be valid JSON, got: {error}") from None
