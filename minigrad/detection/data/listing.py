"""What every reader of annotations gives, and the checks that they share."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ..errors import UserError
from .masks import Runs

T = TypeVar("T")

MAX_OBJECTS = 100_000  # in one image


class Labelled(NamedTuple):
    class_name: str
    mask: Runs
    crowd: bool = False


@dataclasses.dataclass(frozen=True)
class Entry:
    """One image that has passed its checks."""

    id: Any
    file: Path
    size: tuple[int, int]  # height and width, as labelled
    upright: bool  # false if it was labelled without its EXIF rotation
    digest: str
    objects: list[Labelled]


@dataclasses.dataclass
class Listing:
    entries: list[Entry]
    category_ids: dict[str, Any]  # by class name, in order of id
    problems: list[str]


def check_all(check: Callable[[T], Entry], items: Sequence[T]) -> tuple[list[Entry], list[str]]:
    """The entries that `check` gives, and the lines of the errors that it raises for the other items."""

    def attempt(item: T) -> Entry | str:
        try:
            return check(item)
        except UserError as error:
            return str(error)

    # Pillow decodes without the interpreter's lock. Few threads, as each holds a whole image.
    with ThreadPoolExecutor(4) as threads:
        outcomes = list(tqdm(threads.map(attempt, items), "checking", len(items), unit="image", delay=5))
    problems = [line for outcome in outcomes if isinstance(outcome, str) for line in outcome.splitlines()]
    return [outcome for outcome in outcomes if isinstance(outcome, Entry)], problems


def check_count(file: Path, objects: int) -> None:
    if objects > MAX_OBJECTS:
        raise UserError(f"{file} must have at most {MAX_OBJECTS:,} objects, got {objects:,}")


def digest(file: Path) -> str:
    """Tells an image from others wherever it is moved, and whatever it is called."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def composed(text: str) -> str:
    """macOS spells an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", text)
