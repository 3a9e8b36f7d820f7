"""Label images, in which each value but 0 is one object."""

import collections
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError, note, some
from ..model.boxes import Array
from . import decoding, masks
from .listing import (
    CLASS_NAME,
    MAX_OBJECTS,
    UNSURE,
    Entry,
    Labelled,
    Listing,
    Reading,
    check_alike,
    check_count,
    new_entry,
    numbered,
)
from .regions import Regions

Value = tuple[float, ...]

# A smaller blob is a speck, and no sign that its value stands for a class.
SPECK = 9
VOC_VOID = (224, 224, 192)
SAMPLE = 10**6  # pixels


class _Seen(NamedTuple):
    """What the notes need to know of one label image."""

    values: list[Value]
    blobs: int
    named: set[Value]  # those that the user has given, and that it holds


def read_pairs(pairs: list[tuple[Path, Path]], source: str, reading: Reading) -> Listing:
    """`pairs` has each image with its label image."""
    seen: dict[Path, _Seen] = {}

    def check(item: tuple[int, tuple[Path, Path]], upright: bool) -> Entry:
        number, (file, label_file) = item
        labels = read_labels(label_file)
        entry = new_entry(number, file, reading.rule, labels.shape[:2], f"{label_file} is", upright)
        _check_sample(label_file, labels)
        objects, seen[file] = _objects(label_file, Regions.of(labels), reading)
        entry.objects.extend(objects)
        return entry

    entries, problems = check_alike(check, list(enumerate(pairs, 1)))
    _note_values(list(seen.values()), source, reading)
    _note_shapes(entries, source)
    values = sorted({value for each in seen.values() for value in each.values})
    names = map(_class_name, values) if reading.split_blobs else [CLASS_NAME]
    return Listing(entries, numbered(names), problems, reading.split_blobs)


def read_labels(file: Path) -> Array:
    """The values, as (H, W, 1) or as colours."""

    def check(channels: int, colour: bool) -> None:
        if channels > 1 and not colour:
            raise UserError(f"{file} must hold all its objects on one page, got {channels:,} pages")

    labels = decoding.decode(file, check, labels=True, planar_colour=True).upright()[:, :, :3]
    return np.where(np.isnan(labels), 0, labels) if labels.dtype.kind == "f" else labels


def _check_sample(file: Path, labels: Array) -> None:
    """A photograph that is taken for labels has a run for each pixel, and those would take gigabytes."""
    step = math.ceil(math.sqrt(labels.shape[0] * labels.shape[1] / SAMPLE))
    if step > 1 and len(Regions.of(labels[::step, ::step]).values) > MAX_OBJECTS + 1:
        raise UserError(f"{file} must have at most {MAX_OBJECTS:,} objects, got more values than that")


def _objects(file: Path, regions: Regions, reading: Reading) -> tuple[list[Labelled], _Seen]:
    def among(values: Sequence[Sequence[float]]) -> Array:
        # In the file's own type, as 0.1 is another number in each width of float.
        dtype = regions.values.dtype if regions.values.dtype.kind == "f" else None
        matches = [(regions.values == np.array(value, dtype)).all(axis=1) for value in values]
        return np.any([np.zeros(len(regions.values), bool), *matches], axis=0)

    unsure = among(reading.ignore_value)
    real = ~unsure & ~among(reading.background_value or [[0]])
    check_count(file, int(real.sum()))
    runs = regions.where(real)
    blobs = runs.blobs()
    areas = np.bincount(blobs, runs.stops - runs.starts)
    if reading.split_blobs:
        check_count(file, int(np.count_nonzero(areas)))
    # Grey that was saved as a colour is still one number.
    values = [tuple(row[:1] if len(set(row)) == 1 else row) for row in (regions.values + 0).tolist()]
    objects = [
        Labelled(_class_name(values[kind]) if reading.split_blobs else CLASS_NAME, mask)
        for kind, mask in runs.masks(blobs if reading.split_blobs else runs.kinds)
    ]
    ignored = regions.where(unsure)
    objects += [Labelled(UNSURE, mask, True) for _, mask in ignored.masks(np.zeros_like(ignored.kinds))]
    named = {tuple(v) for v in (*reading.ignore_value, *reading.background_value) if among([v]).any()}
    return objects, _Seen([values[i] for i in np.flatnonzero(real)], int((areas >= SPECK).sum()), named)


def _spelt(value: Value) -> str:
    return ",".join(str(int(number)) if number % 1 == 0 else f"{number:.9g}" for number in value)


def _class_name(value: Value) -> str:
    return f"class {_spelt(value)}"


def _note_values(seen: list[_Seen], source: str, reading: Reading) -> None:
    """Any picture is a valid label image, so the usual mistakes can only be pointed out."""
    uses = collections.Counter(value for each in seen for value in each.values)
    objects, blobs, values = uses.total(), sum(each.blobs for each in seen), sorted(uses)
    split = "pass --split-blobs, which makes each blob an object"
    if reading.split_blobs:
        if len(values) > 20 and not reading.one_class:
            note(f"Each of the {len(values):,} values in {source} is a class. If none is, pass --one-class.")
    elif max((len(each.values) for each in seen), default=0) == 1:
        note(
            f"The masks in {source} are black and white, so each is one object, though they have {blobs:,} "
            f"blobs in all. If they show several objects, {split}."
        )
    elif blobs > 1.25 * objects:
        note(
            f"The {objects:,} objects in {source} lie in {blobs:,} separate blobs. If the values "
            f"({some(map(_spelt, values))}) stand for classes and not for objects, {split}. "
            "--ignore-value leaves out one that marks borders or unsure pixels."
        )
    given = {tuple(value) for value in (*reading.ignore_value, *reading.background_value)}
    for value in sorted(given.difference(*(each.named for each in seen))) if seen else ():
        note(f"No pixel in {source} has the value {_spelt(value)}. They have {some(map(_spelt, values))}.")
    if len(odd := _odd_values(values)) in (1, 2):
        note(
            f"The value {_spelt(odd[0])} in {source} stands apart, and is taken as an object. "
            f"If it marks borders or unsure pixels, pass --ignore-value {_spelt(odd[0])}."
        )


def _odd_values(values: list[Value]) -> list[Value]:
    """By custom these mark what was not judged: negatives, white, and grey between black and white."""
    if values in ([(127,), (255,)], [(128,), (255,)]):
        return values[:1]
    white = [(n,) for n in (255, 65535) if not {(n - 1,), (n + 1,)}.intersection(values)]
    customary = [value for value in values if value[0] < 0 or value in (*white, VOC_VOID)]
    return customary if len(customary) < len(values) else []


def _note_shapes(entries: list[Entry], source: str) -> None:
    if full := [
        e.file.name for e in entries if sum(masks.area(o.mask) for o in e.objects) == math.prod(e.size)
    ]:
        note(
            f"The background must be 0, black or transparent, but no pixel is in the labels of {some(full)}. "
            "Name another with --background-value."
        )
    objects = [o.mask for entry in entries for o in entry.objects if not o.crowd]
    stray = sum(masks.area(mask) < max(SPECK, masks.sides(mask).prod() / 10) for mask in objects)
    if len(objects) > 4 * len(entries) and stray > len(objects) / 2:
        note(
            f"Most of the {len(objects):,} objects in {source} fill under a tenth of their boxes, or are "
            "specks. If the label images were resized, compressed or have soft edges, each shade has become "
            "an object."
        )
    spanning = [e.file.name for e in entries if any(_is_backdrop(o, e.size) for o in e.objects)]
    if spanning and not full:
        note(
            f"One object fills most of the image, up to every edge, in {some(spanning)}. If it is the "
            "background, name its value, as in --background-value 255."
        )


def _is_backdrop(labelled: Labelled, size: tuple[int, int]) -> bool:
    large = not labelled.crowd and masks.area(labelled.mask) > math.prod(size) / 2
    return large and tuple(masks.sides(labelled.mask)) == size[::-1]
