"""Which files of a folder hold the labels, in which format, and for which split."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, captured_notes, note, short_list
from . import coco, labelme, pairing, yolo
from .files import SPLITS, files_under, read_json, split_of, stem_of
from .finder import Finder
from .listing import DEFAULT_CLASS, DEFAULT_OPTIONS, DataOptions, Listing, Part, note_remarks

_USUAL_WORDS = {"instances", "annotations", "coco", "labels", "default", "trainval", *SPLITS}


class Layout(NamedTuple):
    kind: str
    used: list[Part]  # the part to train on, and then the one to validate on if there is one
    tests: list[Part]


def read(data: Path, options: DataOptions = DEFAULT_OPTIONS) -> list[Listing]:
    """The training listing, and then the validation listing if there is one."""
    return read_parts(find(data, options).used, options)


def read_last(data: Path, options: DataOptions = DEFAULT_OPTIONS, test: bool = False) -> tuple[Listing, bool]:
    """The listing to score, and whether it is a separate split. The training split is not read.

    It is the test split with `test`, and otherwise the validation split if there is one.
    """
    found = find(data, options)
    *others, last = found.used
    if test:
        if len(tests := [part for part in found.used + found.tests if part.split == "test"]) != 1:
            got = short_list(part.source for part in tests) or "none"
            raise UserError(f"--test needs one set of labels in {data} that is named test, got {got}")
        (last,) = tests
    return read_parts([last], options)[0], test or bool(others)


def read_parts(parts: list[Part], options: DataOptions) -> list[Listing]:
    with _as_user_error():
        listings = [part.read() for part in parts]
    note_remarks((entry.file.name, entry.remarks) for listing in listings for entry in listing.entries)
    for listing in listings if options.one_class else ():
        merge_classes(listing)
    return listings


def merge_classes(listing: Listing, name: str = DEFAULT_CLASS) -> None:
    listing.category_ids = {name: 1}
    for entry in listing.entries:
        entry.objects[:] = [o._replace(class_name=o.class_name and name) for o in entry.objects]


def find(data: Path, options: DataOptions = DEFAULT_OPTIONS) -> Layout:
    with _as_user_error():
        for path in filter(None, (data, options.images, options.labels)):
            path.stat()
        kind, parts = _parts(data, options)
    if kind != "label images" and (options.split_blobs or options.ignore_value or options.background_value):
        raise UserError(f"--split-blobs, --ignore-value and --background-value need label images, got {kind}")

    def named(split: str | None) -> list[Part]:
        return [part for part in parts if part.split == split]

    training, validation = named("train") or named(None), named("val")
    for candidates in (training, validation) if training or validation else (parts,):
        if len(candidates) > 1:
            raise UserError(
                f"--data must hold one set of labels to train on and at most one to validate on, got "
                f"{short_list(part.source for part in candidates)}. Put train or val in their names, "
                "or choose one with --labels"
            )
    used = training + validation or parts
    tests = [part for part in named("test") if part not in used]
    if unused := [part.source for part in parts if part not in used + tests]:
        note(f"Using {short_list(part.source for part in used)}, and not {short_list(unused)}.")
    return Layout(kind, used, tests)


@contextlib.contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"--data cannot be read: {error.filename}: {error.strerror}") from None


class _LabelFiles(NamedTuple):
    """The parsed JSON and YAML files of a folder, by format."""

    coco: dict[Path, Any]
    yolo: dict[Path, Any]
    labelme: dict[Path, Any]
    broken: dict[Path, str]


def _parts(data: Path, options: DataOptions) -> tuple[str, list[Part]]:
    path = options.labels or data
    root, is_file = path, path.is_file()
    if is_file:
        path = path.absolute()
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    parsed = _parse([path] if is_file else files_under(path, {".json", ".yaml", ".yml"}))
    if not any(parsed[:3]) and not is_file and path != data and files_under(path, {".txt"}):
        parsed = parsed._replace(yolo=_parse(files_under(data, {".yaml", ".yml"})).yolo)
    kinds = {"COCO": parsed.coco, "YOLO": parsed.yolo, "labelme": parsed.labelme}
    # A COCO file near the top comes first, and then `images` beside `masks`.
    if is_file or any(len(file.relative_to(root).parts) < 3 for file in parsed.coco):
        has_masks = False
    else:
        has_masks = any(
            {"images", "masks"} <= {name.lower() for name in os.listdir(folder)}
            for folder in (root, *root.iterdir())
            if folder.is_dir() and os.access(folder, os.R_OK)
        )
    parts: list[Part] = []
    if not is_file and (has_masks or not any(kinds.values())):
        with captured_notes() as notes:
            parts = pairing.find(data, options)
        for text in notes if parts else ():
            note(text)
    kind = "label images" if parts else next((kind for kind in kinds if kinds[kind]), "")
    if not kind:
        raise UserError(_nothing_found(path, parsed.broken))
    if kind == "YOLO":
        parts = [part for f in _shallowest(parsed.yolo) for part in yolo.find(f, parsed.yolo[f], options)]
    elif kind != "label images":
        finder = Finder(options.images or (data if options.labels and data.is_dir() else root), root)
        if not finder.files and not options.images and root.name.lower() == "annotations":
            finder = Finder(root.parent, root)
        parts = (_coco_parts if kind == "COCO" else _labelme_parts)(parsed, root, finder, options)
    for other, files in kinds.items():
        if files and other != kind:
            note(f"Using the {kind}, and not the {other} labels in {short_list(files, 2)}. --labels chooses.")
    for error in parsed.broken.values():
        note(f"Skipped, as it holds no labels that can be read: {error}")
    return kind, parts


def _parse(files: list[Path]) -> _LabelFiles:
    parsed = _LabelFiles({}, {}, {}, {})
    # COCO's own folder also holds captions and key points.
    for file in files:
        if len(files) > 1 and file.name.startswith(("captions_", "person_keypoints_")):
            continue
        try:
            if file.suffix.lower() in (".yaml", ".yml"):
                if content := yolo.parse(file):
                    parsed.yolo[file] = content
            elif coco.is_coco(content := read_json(file)):
                parsed.coco[file] = content
            elif (
                isinstance(content, dict)
                and isinstance(content.get("shapes"), list)
                and "imagePath" in content
            ):
                parsed.labelme[file] = content | {"imageData": None}  # That is the whole image again.
        except UserError as error:
            parsed.broken[file] = str(error)
    return parsed


def _shallowest(files: dict[Path, Any]) -> list[Path]:
    """The files with the fewest folders above them. Deeper ones are likely to be old copies."""
    depth = min(len(file.parts) for file in files)
    shallowest = [file for file in files if len(file.parts) == depth]
    shallowest = [file for file in shallowest if file.name == "data.yaml"] or shallowest
    if len(shallowest) < len(files):
        note(
            f"Using {short_list(shallowest)}, and not {short_list(f for f in files if f not in shallowest)}."
        )
    return shallowest


def _coco_parts(parsed: _LabelFiles, root: Path, finder: Finder, options: DataOptions) -> list[Part]:
    by_split = _by_split(parsed.coco, root)
    for file, error in parsed.broken.items():
        # Without a damaged file of labels, training would use the wrong images.
        split = split_of(file.relative_to(root))
        wanted = split == "val" or (split != "test" and not by_split.keys() & {"train", None})
        if wanted and split not in by_split and _is_meant_as_coco(file):
            raise UserError(error)
    return [
        Part(split, str(file), partial(coco.read, file, files[file], finder, options.rule))
        for split, files in by_split.items()
        for file in _shallowest(files)
    ]


def _is_meant_as_coco(file: Path) -> bool:
    if file.suffix.lower() == ".json" and _USUAL_WORDS.issuperset(re.findall("[a-z]+", file.stem.lower())):
        return True
    with file.open("rb") as stream:
        return bool(re.search(rb'"(file_name|segmentation|categories)"', stream.read(2**16)))


def _labelme_parts(parsed: _LabelFiles, root: Path, finder: Finder, options: DataOptions) -> list[Part]:
    stems = set(map(stem_of, finder.files))
    damaged = {file: parsed.broken.pop(file) for file in list(parsed.broken) if stem_of(file) in stems}
    contents, broken = (_by_split(files, root, by_name=False) for files in (parsed.labelme, damaged))
    return [
        Part(
            split,
            short_list(dict.fromkeys(file.parent for file in (*contents[split], *broken[split]))),
            partial(labelme.read, contents[split], broken[split], finder, options),
        )
        for split in dict.fromkeys([*contents, *broken])
    ]


def _by_split(files: dict[Path, Any], root: Path, by_name: bool = True) -> dict[str | None, dict[Path, Any]]:
    groups: dict[str | None, dict[Path, Any]] = collections.defaultdict(dict)
    for file, content in files.items():
        groups[split_of((file if by_name else file.parent).relative_to(root))][file] = content
    return groups


def _nothing_found(path: Path, broken: dict[Path, str]) -> str:
    if broken and path.is_file():
        return f"--data must be a folder, a COCO file or a data.yaml. {next(iter(broken.values()))}"
    return "\n  ".join(
        [
            "--data must hold a COCO file, YOLO polygons with their data.yaml, labelme's JSON files, or "
            f"label images that are named after their images. {path} has none that can be read",
            *list(broken.values())[:5],
        ]
    )
