"""What every reader of annotations takes and gives, and the checks that they share."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ..errors import UserError, note, some
from ..model.pixels import BY_PERCENTILES, PixelRule
from . import images
from .masks import Runs

T = TypeVar("T")

MAX_OBJECTS = 100_000  # in one image
MAX_CLASSES = 5000
BACKGROUND = re.compile("_+background_+", re.IGNORECASE)
# The class of objects whose labels name none, and that of a region where no class can be judged.
CLASS_NAME, UNSURE = "object", ""


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the user has said about the data. A label image's value is a number, or three for a colour."""

    images: Path | None = None
    labels: Path | None = None
    rule: PixelRule = BY_PERCENTILES
    split_blobs: bool = False
    one_class: bool = False
    ignore_value: Sequence[Sequence[float]] = ()
    background_value: Sequence[Sequence[float]] = ()
    validation: float | None = None  # the share of all images to hold out

    @classmethod
    def of(cls, said: dict[str, Any], rule: PixelRule) -> "Reading":
        """From options by name. Their "channels" take the place of the rule's."""
        fields: dict[str, Any] = {
            name: Path(value) if name in ("images", "labels") else value for name, value in said.items()
        }
        rule = rule._replace(channels=tuple(fields.pop("channels", rule.channels)))
        return cls(**fields, rule=rule)


AS_FOUND = Reading()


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
    turn: str = ""  # With such a rotation: "shown" if the labels' size says how it was taken, else "assumed".
    remarks: tuple[str, ...] = ()


@dataclasses.dataclass
class Listing:
    entries: list[Entry]
    category_ids: dict[str, Any]  # by class name, in order of id
    problems: list[str]
    by_value: bool = False  # The classes have no names but the values of label images.


class Part(NamedTuple):
    """One set of labels, found but not yet read."""

    split: str | None
    source: str
    read: Callable[[], Listing]


def new_entry(
    id: Any, file: Path, rule: PixelRule, stated: Sequence[Any], stated_by: str, upright: bool
) -> Entry:
    """An entry with no objects yet. `stated` is the height and width that the labels give, or zeros.

    Some tools ignore the EXIF rotation. If `stated` does not show whether this one did, `upright` says.
    """
    size, orientation, remarks = images.check(file, rule)
    sizes = {True: size, False: size[::-1] if orientation > 4 else size}
    fitting = [way for way, each in sizes.items() if all(a in (0, b) for a, b in zip(stated, each))]
    if not fitting:
        raise UserError(f"{file} is {size[1]}x{size[0]}, but {stated_by} {stated[1]}x{stated[0]}")
    turn = "" if orientation == 1 else "shown" if len(fitting) == 1 else "assumed"
    upright = fitting[0] if turn == "shown" else upright or not turn
    return Entry(id, file, sizes[upright], upright, digest(file), [], turn, remarks)


def check_alike(check: Callable[[T, bool], Entry], items: Sequence[T]) -> tuple[list[Entry], list[str]]:
    """`check_all` for images that one tool has labelled, and so either all upright or all as stored."""
    entries, problems = check_all(lambda item: check(item, True), items)
    shown = {entry.upright: entry.file.name for entry in entries if entry.turn == "shown"}
    assumed = some(entry.file.name for entry in entries if entry.turn == "assumed")
    if list(shown) == [False]:
        note(f"The size of {shown[False]} in its labels shows that EXIF rotations were ignored, so all are.")
        if assumed or problems:
            return check_all(lambda item: check(item, False), items)
    elif assumed and list(shown) != [True]:
        cause = (
            f"{shown[True]} was labelled upright and {shown[False]} as stored" if shown else "No size tells"
        )
        note(
            f"{cause}, so it is only assumed that images with an EXIF rotation were labelled upright: "
            f"{assumed}. See them with: minigrad inspect --out"
        )
    return entries, problems


def check_all(check: Callable[[T], Entry], items: Sequence[T]) -> tuple[list[Entry], list[str]]:
    """The entries that `check` gives, and the lines of the errors that it raises for the other items."""

    def attempt(item: T) -> Entry | str:
        try:
            return check(item)
        except UserError as error:
            return str(error)

    # The decoders work without the interpreter's lock. Few threads, as each holds a whole image.
    with ThreadPoolExecutor(4) as threads:
        attempts = threads.map(attempt, items)
        outcomes = list(tqdm(attempts, "checking", len(items), unit="image", delay=5, disable=None))
    problems = [line for outcome in outcomes if isinstance(outcome, str) for line in outcome.splitlines()]
    return [outcome for outcome in outcomes if isinstance(outcome, Entry)], problems


def note_remarks(remarks: Iterable[tuple[object, Iterable[str]]]) -> None:
    """Say each remark once, with the names of the images that it is about."""
    names = collections.defaultdict(list)
    for name, said in remarks:
        for remark in said:
            names[remark].append(name)
    for remark, about in names.items():
        note(f"{remark}: {some(about)}.")


def check_count(file: Path, objects: int) -> None:
    if objects > MAX_OBJECTS:
        raise UserError(f"{file} must have at most {MAX_OBJECTS:,} objects, got {objects:,}")


def digest(file: Path) -> str:
    """Tells an image from others wherever it is moved, and whatever it is called."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def numbered(names: Iterable[str]) -> dict[str, Any]:
    """Category ids for classes that have none."""
    return {name: number for number, name in enumerate(dict.fromkeys(n for n in names if n != UNSURE), 1)}
