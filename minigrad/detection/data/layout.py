"""Which files of a folder hold the labels, in which format, and for which split."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, gathered_notes, note, some
from . import coco, labelme, pairing, yolo
from .files import SPLITS, files_under, read_json, split_of, stem_of
from .finder import Finder
from .listing import AS_FOUND, CLASS_NAME, Listing, Part, Reading, note_remarks

_USUAL_WORDS = {"instances", "annotations", "coco", "labels", "default", "trainval", *SPLITS}


class Layout(NamedTuple):
    kind: str
    used: list[Part]  # the part to train on, and then the one to validate on if there is one
    tests: list[Part]


def read(data: Path, reading: Reading = AS_FOUND) -> list[Listing]:
    """The training listing, and then the validation listing if there is one."""
    return read_parts(find(data, reading).used, reading)


def read_last(data: Path, reading: Reading = AS_FOUND, test: bool = False) -> tuple[Listing, bool]:
    """The validation listing and true, or else the only one and false. Checking the other would be slow.

    With `test`, the test listing and true.
    """
    found = find(data, reading)
    *others, last = found.used
    if test:
        if len(tests := [part for part in found.used + found.tests if part.split == "test"]) != 1:
            got = some(part.source for part in tests) or "none"
            raise UserError(f"--test needs one set of labels in {data} that is named test, got {got}")
        (last,) = tests
    return read_parts([last], reading)[0], test or bool(others)


def read_parts(parts: list[Part], reading: Reading) -> list[Listing]:
    with _explained():
        listings = [part.read() for part in parts]
    note_remarks((entry.file.name, entry.remarks) for listing in listings for entry in listing.entries)
    for listing in listings if reading.one_class else ():
        merge_classes(listing)
    return listings


def merge_classes(listing: Listing, name: str = CLASS_NAME) -> None:
    listing.category_ids = {name: 1}
    for entry in listing.entries:
        entry.objects[:] = [o._replace(class_name=o.class_name and name) for o in entry.objects]


def find(data: Path, reading: Reading = AS_FOUND) -> Layout:
    with _explained():
        for path in filter(None, (data, reading.images, reading.labels)):
            path.stat()
        kind, parts = _parts(data, reading)
    if kind != "label images" and (reading.split_blobs or reading.ignore_value or reading.background_value):
        raise UserError(f"--split-blobs, --ignore-value and --background-value need label images, got {kind}")

    def named(split: str | None) -> list[Part]:
        return [part for part in parts if part.split == split]

    training, validation = named("train") or named(None), named("val")
    for rivals in (training, validation) if training or validation else (parts,):
        if len(rivals) > 1:
            raise UserError(
                f"--data must hold one set of labels to train on and at most one to validate on, got "
                f"{some(part.source for part in rivals)}. Put train or val in their names, or choose one "
                "with --labels"
            )
    used = training + validation or parts
    tests = [part for part in named("test") if part not in used]
    if unused := [part.source for part in parts if part not in used + tests]:
        note(f"Using {some(part.source for part in used)}, and not {some(unused)}.")
    return Layout(kind, used, tests)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"--data cannot be read: {error.filename}: {error.strerror}") from None


class _Texts(NamedTuple):
    """The JSON and YAML files of a folder, parsed, by what they turn out to be."""

    coco: dict[Path, Any]
    yolo: dict[Path, Any]
    labelme: dict[Path, Any]
    broken: dict[Path, str]


def _parts(data: Path, reading: Reading) -> tuple[str, list[Part]]:
    place = reading.labels or data
    root, alone = place, place.is_file()
    if alone:
        place = place.absolute()
        root = place.parent.parent if place.parent.name.lower() == "annotations" else place.parent
    texts = _sort([place] if alone else files_under(place, {".json", ".yaml", ".yml"}))
    if not any(texts[:3]) and not alone and place != data and files_under(place, {".txt"}):
        texts = texts._replace(yolo=_sort(files_under(data, {".yaml", ".yml"})).yolo)
    kinds = {"COCO": texts.coco, "YOLO": texts.yolo, "labelme": texts.labelme}
    # A COCO file near the top comes first, and then `images` beside `masks`.
    if alone or any(len(file.relative_to(root).parts) < 3 for file in texts.coco):
        has_masks = False
    else:
        has_masks = any(
            {"images", "masks"} <= {name.lower() for name in os.listdir(folder)}
            for folder in (root, *root.iterdir())
            if folder.is_dir() and os.access(folder, os.R_OK)
        )
    parts: list[Part] = []
    if not alone and (has_masks or not any(kinds.values())):
        with gathered_notes() as notes:
            parts = pairing.find(data, reading)
        for text in notes if parts else ():
            note(text)
    kind = "label images" if parts else next((kind for kind in kinds if kinds[kind]), "")
    if not kind:
        raise UserError(_nothing_found(place, texts.broken))
    if kind == "YOLO":
        parts = [part for file in _highest(texts.yolo) for part in yolo.find(file, texts.yolo[file], reading)]
    elif kind != "label images":
        finder = Finder(reading.images or (data if reading.labels and data.is_dir() else root), root)
        if not finder.files and not reading.images and root.name.lower() == "annotations":
            finder = Finder(root.parent, root)
        parts = (_coco_parts if kind == "COCO" else _labelme_parts)(texts, root, finder, reading)
    for other, files in kinds.items():
        if files and other != kind:
            note(f"Using the {kind}, and not the {other} labels in {some(files, 2)}. --labels chooses.")
    for error in texts.broken.values():
        note(f"Passed over, as it holds no labels that can be read: {error}")
    return kind, parts


def _sort(files: list[Path]) -> _Texts:
    texts = _Texts({}, {}, {}, {})
    # COCO's own folder also holds captions and key points.
    for file in [
        f for f in files if len(files) == 1 or not f.name.startswith(("captions_", "person_keypoints_"))
    ]:
        try:
            if file.suffix.lower() in (".yaml", ".yml"):
                if content := yolo.parse(file):
                    texts.yolo[file] = content
            elif coco.is_coco(content := read_json(file)):
                texts.coco[file] = content
            elif (
                isinstance(content, dict)
                and isinstance(content.get("shapes"), list)
                and "imagePath" in content
            ):
                texts.labelme[file] = content | {"imageData": None}  # That is the whole image again.
        except UserError as error:
            texts.broken[file] = str(error)
    return texts


def _highest(files: dict[Path, Any]) -> list[Path]:
    """Those with the fewest folders above them. Deeper ones are likely to be old copies."""
    least = min(len(file.parts) for file in files)
    highest = [file for file in files if len(file.parts) == least]
    highest = [file for file in highest if file.name == "data.yaml"] or highest
    if len(highest) < len(files):
        note(f"Using {some(highest)}, and not {some(file for file in files if file not in highest)}.")
    return highest


def _coco_parts(texts: _Texts, root: Path, finder: Finder, reading: Reading) -> list[Part]:
    by_split = _by_split(texts.coco, root)
    for file, error in texts.broken.items():
        # Without a damaged file of labels, training would go on with the wrong images.
        split = split_of(file.relative_to(root))
        wanted = split == "val" or (split != "test" and not by_split.keys() & {"train", None})
        if wanted and split not in by_split and _is_meant_as_coco(file):
            raise UserError(error)
    return [
        Part(split, str(file), partial(coco.read, file, files[file], finder, reading.rule))
        for split, files in by_split.items()
        for file in _highest(files)
    ]


def _is_meant_as_coco(file: Path) -> bool:
    if file.suffix.lower() == ".json" and _USUAL_WORDS.issuperset(re.findall("[a-z]+", file.stem.lower())):
        return True
    with file.open("rb") as stream:
        return bool(re.search(rb'"(file_name|segmentation|categories)"', stream.read(2**16)))


def _labelme_parts(texts: _Texts, root: Path, finder: Finder, reading: Reading) -> list[Part]:
    stems = set(map(stem_of, finder.files))
    damaged = {file: texts.broken.pop(file) for file in list(texts.broken) if stem_of(file) in stems}
    contents, broken = (_by_split(files, root, by_name=False) for files in (texts.labelme, damaged))
    return [
        Part(
            split,
            some(dict.fromkeys(file.parent for file in (*contents[split], *broken[split]))),
            partial(labelme.read, contents[split], broken[split], finder, reading),
        )
        for split in dict.fromkeys([*contents, *broken])
    ]


def _by_split(files: dict[Path, Any], root: Path, by_name: bool = True) -> dict[str | None, dict[Path, Any]]:
    groups: dict[str | None, dict[Path, Any]] = collections.defaultdict(dict)
    for file, content in files.items():
        groups[split_of((file if by_name else file.parent).relative_to(root))][file] = content
    return groups


def _nothing_found(place: Path, broken: dict[Path, str]) -> str:
    if broken and place.is_file():
        return f"--data must be a folder, a COCO file or a data.yaml. {next(iter(broken.values()))}"
    return "\n  ".join(
        [
            "--data must hold a COCO file, YOLO polygons with their data.yaml, labelme's JSON files, or "
            f"label images that are named after their images. {place} has none that can be read",
            *list(broken.values())[:5],
        ]
    )
