"""COCO instances files, as labelling tools really write them."""

import collections
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from ..errors import UserError, note, some
from . import images, masks
from .finder import Finder
from .listing import Entry, Labelled, Listing, check_all, check_count, composed, digest

MAX_FILE_BYTES = 2 * 10**9
TABLES = ("images", "annotations", "categories")
BACKGROUND = re.compile("_+background_+", re.IGNORECASE)

Row = dict[str, Any]


@dataclasses.dataclass
class _Image:
    row: Row
    file: Path
    annotations: list[Row]
    has_slivers: bool = False


def parse(file: Path) -> Any:
    try:
        if (size := file.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(f"{file} must be at most {MAX_FILE_BYTES:,} bytes, got {size:,}")
        return json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} must be saved as UTF-8, got: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} must be valid JSON, got: {error}") from None


def read(file: Path, content: Any, finder: Finder) -> Listing:
    """Check every image and mask. An image that has a problem is left out, and the problem is listed."""
    image_rows, annotations, categories = (_table(file, content, name) for name in TABLES)
    names, category_ids = _classes(file, categories, annotations)
    by_id, problems = _find_images(file, image_rows, finder)
    for number, row in enumerate(annotations, 1):
        row["id"] = f"number {number}" if row.get("id") is None else row["id"]
        if (key := _key(row.get("image_id"))) not in by_id:
            problems.append(
                f"{file}: annotation {row['id']} has image_id {row.get('image_id')!r}, "
                "which is not among the images"
            )
        elif image := by_id[key]:
            image.annotations.append(row)

    found = list({image.file: image for image in by_id.values() if image}.values())
    entries, more = check_all(lambda image: _entry(image, names), found)
    if slivers := [image.file.name for image in found if image.has_slivers]:
        note(f"Degenerate polygons beside an object's sound ones are passed over in {some(slivers, 20)}.")
    if count := sum(
        bool(BACKGROUND.fullmatch(names.get(_key(row.get("category_id")), ""))) for row in annotations
    ):
        note(f"Annotations of the background class ({count:,}) in {file} are left out.")
    objects = [labelled for entry in entries for labelled in entry.objects]
    if objects and all(labelled.crowd for labelled in objects):
        note(f"Every object in {file} is marked iscrowd, so they are taken as single objects.")
        for entry in entries:
            entry.objects[:] = [labelled._replace(crowd=False) for labelled in entry.objects]
    return Listing(entries, category_ids, problems + more)


def _table(file: Path, content: Any, name: str) -> list[Row]:
    rows = content.get(name) if isinstance(content, dict) else None
    if not isinstance(rows, list) or not all(row is None or isinstance(row, dict) for row in rows):
        raise UserError(f"{file} must be a COCO file with a list of {name!r}, got {rows!r:.40}")
    return [row for row in rows if row]


def _key(value: Any) -> int | str:
    """One key for 7, 7.0 and "7"."""
    text = str(value).strip()
    whole = re.fullmatch(r"(-?\d{1,30})(\.0*)?", text)
    return int(whole[1]) if whole else text


def _classes(
    file: Path, categories: list[Row], annotations: list[Row]
) -> tuple[dict[int | str, str], dict[str, Any]]:
    """The name of each id, and the id of each name. Ids with one name are one class."""
    used = {_key(row.get("category_id")) for row in annotations}
    names: dict[int | str, str] = {}
    ids = {}
    for row in categories:
        key = _key(row.get("id"))
        name = composed(str(key if row.get("name") in (None, "") else row["name"])).strip()
        if key not in names or BACKGROUND.fullmatch(names[key]):
            names[key], ids[key] = name, row.get("id")
        elif name != names[key] and key in used and not BACKGROUND.fullmatch(name):
            raise UserError(
                f"{file} gives category id {key} to both {names[key]!r} and {name!r}, so their objects "
                "cannot be told apart. Give each an id of its own, or both one name"
            )
    category_ids: dict[str, Any] = {}
    for key in sorted(names, key=lambda key: (key not in used, isinstance(key, str), key)):
        category_ids.setdefault(names[key], ids[key])
    return names, category_ids


def _find_images(
    file: Path, rows: list[Row], finder: Finder
) -> tuple[dict[int | str, _Image | None], list[str]]:
    """The image of each id, or None if it has a problem. An image that is listed twice is one image."""
    names = collections.defaultdict(set)
    for row in rows:
        names[_key(row.get("id"))].add(str(row.get("file_name")))
    by_id: dict[int | str, _Image | None] = dict.fromkeys(names)
    by_file: dict[Path, _Image] = {}
    problems = []
    for row in rows:
        key, name = _key(row.get("id")), row.get("file_name")
        try:
            if not isinstance(name, str) or row.get("id") is None:
                raise UserError(f"{file}: an image must have an id and a file_name, got {row!r:.80}")
            if len(names[key]) > 1:
                raise UserError(f"{file}: image id {key} is given to each of {some(sorted(names[key]))}")
            path = finder.find(name, file)
            image = by_file.setdefault(path, _Image(row, path, []))
            if image.row["file_name"] != name:
                raise UserError(
                    f"{name} is missing: only {path} is like it, which is {image.row['file_name']}"
                )
            by_id[key] = image
        except UserError as error:
            problems.append(str(error))
    return by_id, list(dict.fromkeys(problems))


def _entry(image: _Image, names: dict[int | str, str]) -> Entry:
    check_count(image.file, len(image.annotations))
    size, upright = _frame(image)
    objects, problems = [], []
    for row in image.annotations:
        try:
            if (name := names.get(_key(row.get("category_id")))) is None:
                raise ValueError(f"has category_id {row.get('category_id')!r}, not one of {some(names)}")
            if not BACKGROUND.fullmatch(name):
                crowd = _key(row.get("iscrowd")) in (1, "True", "true")
                mask, dropped = masks.from_segmentation(row.get("segmentation"), size)
                objects.append(Labelled(name, mask, crowd))
                image.has_slivers |= dropped
        except ValueError as error:
            problems.append(f"{image.file}: annotation {row['id']} {error}")
    if problems:
        raise UserError("\n".join(problems))
    return Entry(image.row["id"], image.file, size, upright, digest(image.file), objects)


def _frame(image: _Image) -> tuple[tuple[int, int], bool]:
    """The size that was labelled, and whether that is upright. Some tools ignore the EXIF rotation."""
    size, orientation = images.inspect(image.file)
    stated = tuple(_key(image.row.get(side) or 0) for side in ("height", "width"))
    if all(side in (0, actual) for side, actual in zip(stated, size)):
        return size, True
    if orientation in (5, 6, 7, 8) and stated == size[::-1]:
        return size[::-1], False
    raise UserError(f"{image.file} is {size[1]}x{size[0]}, but is listed as {stated[1]}x{stated[0]}")
