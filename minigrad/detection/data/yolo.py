"""YOLO's polygons: a YAML file names the classes and the splits, and each image has a text file."""

import collections
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import UserError, note, some
from . import masks
from .files import SPLITS, composed, files_under, read_bytes, read_text, split_of, stem_of
from .listing import BACKGROUND, Entry, Labelled, Listing, Part, Reading, check_all, check_count, new_entry

MAX_YAML_BYTES = 10**6


def parse(file: Path) -> dict[str, Any] | None:
    """The settings, if they describe a data set."""
    try:
        # This loader leaves all values as text, so a class may be called `no` or `007`.
        content = yaml.load(read_bytes(file, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} must be valid YAML in UTF-8, got: {' '.join(str(error).split())}") from None
    described = isinstance(content, dict) and "names" in content and content.keys() & SPLITS.keys()
    return content if described else None


def find(file: Path, content: dict[str, Any], reading: Reading) -> list[Part]:
    if "kpt_shape" in content:
        raise UserError(f"{file} must describe polygons, got key points (kpt_shape)")
    names, parts = _names(file, content["names"]), []
    seen: dict[str, list[Path]] = {}
    for key, split in SPLITS.items():
        places = content.get(key) or []
        places = [places] if isinstance(places, str) else places
        if not isinstance(places, list) or not all(isinstance(place, str) for place in places):
            raise UserError(f"{file} must give a path or a list of paths for {key}")
        if not (places := [place for place in places if place not in ("null", "~")]) or split in seen:
            continue
        locate = partial(_locate, reading.images or file.parent, str(content.get("path") or ""))
        found = {place: locate(place) for place in places}
        if missing := [place for place in places if not found[place]]:
            # Exports name all three splits, whichever they have.
            if split == "train" or len(missing) < len(places):
                raise UserError(f"{file} gives {some(missing)} for {key}, which is not in {file.parent}")
            if split == "val":
                note(f"{file} gives {some(missing)} for {key}, which is not there.")
            continue
        files, problems = _images([path for path in found.values() if path], locate)
        if files in seen.values():
            note(f"{file} gives the same images for {key} as for another split, so {key} is passed over.")
        elif files or problems or split == "train":
            seen[split] = files
            source = f"{some(found.values())}, as {file.name} says"
            parts.append(Part(split, source, partial(_read, files, seen, problems, names, reading)))
    if not parts:
        raise UserError(f"{file} must give a folder of images that exists, for train or val")
    return parts


def _names(file: Path, names: Any) -> dict[int, str]:
    pairs = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(pairs, dict) or not all(
        str(number).isdecimal() and isinstance(name, str) for number, name in pairs.items()
    ):
        raise UserError(f"{file} must give names as a list of classes, or as a class for each number")
    return {int(number): composed(pairs[number]).strip() or str(number) for number in sorted(pairs, key=int)}


def _locate(folder: Path, base: str, place: str) -> Path | None:
    """The path may be another machine's, or start with a `../` too many. What is in `folder` comes first."""
    given, whole = Path(place.replace("\\", "/")), Path(base.replace("\\", "/"), place.replace("\\", "/"))
    parts = [part for part in whole.parts if part not in ("..", whole.anchor)]
    endings = [Path(*parts[start:]) for start in range(len(parts))]
    # `images` alone must not stand in for a missing `valid/images`.
    near = [folder / ending for ending in endings if split_of(given) in (None, split_of(ending))]
    return next((path for path in [*near, folder / whole] if os.path.exists(path)), None)


def _images(places: list[Path], locate: Any) -> tuple[list[Path], list[str]]:
    """Each place is a folder, or a text file that lists images."""
    files, problems = [], []
    for place in places:
        if place.is_dir():
            files += files_under(place)
            continue
        for line in filter(None, map(str.strip, read_text(place).splitlines())):
            if found := _locate(place.parent, "", line) or locate(line):
                files.append(found)
            else:
                problems.append(f"{line} is missing: {place} lists it")
    return list(dict.fromkeys(files)), problems


def _read(
    files: list[Path],
    splits: dict[str, list[Path]],
    problems: list[str],
    names: dict[int, str],
    reading: Reading,
) -> Listing:
    """`splits` has the images of every split, as they may share a folder of labels."""
    label_files: dict[Path, Path] = {}
    spare: set[Path] = set()
    by_folder = collections.defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    for folder, own in by_folder.items():
        listed = {
            stem_of(f): f for place in _label_folders(folder, reading) for f in place.glob("*.[tT][xX][tT]")
        }
        label_files |= {file: listed[stem_of(file)] for file in own if stem_of(file) in listed}
        if any(stem_of(file) not in listed for file in own):
            stems = {"classes", *SPLITS, *map(stem_of, files_under(folder))}
            spare |= {f for stem, f in listed.items() if stem not in stems and not stem.startswith(".")}
    known = {stem_of(file) for own in splits.values() for file in own} if spare else set()
    if spare := {file for file in spare if stem_of(file) not in known}:
        note(
            f"No image is named like {some(sorted(spare))}, while some have no label file and count as "
            "background. Check their names."
        )
    if files and not label_files:
        wanted = _label_folders(files[0].parent, reading)[-1] / f"{files[0].stem}.txt"
        problems = [*problems, f"no image in {some(by_folder)} has a label file, such as {wanted}"]
        files = []
    sharing = collections.Counter(label_files.values())

    def check(item: tuple[int, Path]) -> Entry:
        number, file = item
        entry = new_entry(number, file, reading.rule, (0, 0), "", True)
        if label_file := label_files.get(file):
            if sharing[label_file] > 1:
                raise UserError(f"{file} must differ from the other images by more than its extension")
            entry.objects.extend(_objects(label_file, entry.size, names))
        return entry

    entries, more = check_all(check, list(enumerate(files, 1)))
    category_ids: dict[str, Any] = {}
    for number, name in names.items():
        category_ids.setdefault(name, number)
    return Listing(entries, category_ids, problems + more)


def _label_folders(folder: Path, reading: Reading) -> list[Path]:
    """Beside the images, or where the last `images` of their path is `labels`. The last has precedence."""
    parts = folder.absolute().parts
    last = max((i for i, part in enumerate(parts) if part.lower() == "images"), default=None)
    if reading.labels and reading.labels.is_dir():
        return [reading.labels, reading.labels / folder.name]
    if last is None:
        return [folder, folder.parent / "labels"]
    return [folder, *(Path(*parts[:last], name, *parts[last + 1 :]) for name in ("Labels", "labels"))]


def _objects(file: Path, size: tuple[int, int], names: dict[int, str]) -> list[Labelled]:
    text = read_text(file)
    check_count(file, text.strip().count("\n") + 1)
    # A line that is there twice is one object.
    lines = {tuple(line.split()): number for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    objects, problems = [], []
    for words, number in lines.items():
        try:
            objects.append(_object(words, size, names))
        except ValueError as error:
            problems.append(f"{file}: line {number} {error}")
    if problems:
        raise UserError(
            problems[0] + (f", and {len(problems) - 1:,} more lines are bad" if problems[1:] else "")
        )
    return [labelled for labelled in objects if not BACKGROUND.fullmatch(labelled.class_name)]


def _object(words: tuple[str, ...], size: tuple[int, int], names: dict[int, str]) -> Labelled:
    try:
        kind, *numbers = map(float, words)
    except ValueError:
        raise ValueError(f"must be numbers with spaces between them, got {' '.join(words)!r:.40}") from None
    if kind not in names:
        raise ValueError(f"has class {words[0]}, not one of {some(names)}")
    if len(numbers) in (4, 5):
        raise ValueError("is a box, and a box alone cannot train a mask. Export polygons (segmentation)")
    if len(numbers) % 2:
        raise ValueError(f"must have x, y pairs after its class, got {len(numbers)} numbers")
    points = np.reshape(numbers, (-1, 2))
    if (np.abs(points - 0.5) > 1).any():
        raise ValueError(f"must have fractions of the image's sides, got {max(numbers, key=abs):g}")
    return Labelled(
        names[int(kind)], masks.from_segmentation([(points * size[::-1]).ravel().tolist()], size)[0]
    )
