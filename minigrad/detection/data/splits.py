"""The images to train on and the images to score."""

import collections
import dataclasses
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, note, report, some
from . import layout
from .dataset import LabelledImages
from .files import composed
from .listing import AS_FOUND, CLASS_NAME, MAX_CLASSES, UNSURE, Entry, Listing, Reading

HELD_OUT = 0.2
# Not the run's seed, so that runs with different seeds are scored on the same images.
SPLIT_SEED = 0


def for_training(
    data: Path, skip_bad: bool = False, reading: Reading = AS_FOUND, first_format: bool = False
) -> tuple[LabelledImages, LabelledImages]:
    """The training set and the validation set, which may be empty. See `divide`."""
    listings = layout.read(data, reading)
    _settle_problems(data, listings, skip_bad)
    training, validation = divide(data, listings, reading, first_format)
    share = reading.validation
    if len(validation) and (len(listings) == 1 or share):
        held = some(entry.file.name for entry in validation.entries)
        total = sum(len(listing.entries) for listing in listings)
        what = "A seeded share" if share else f"{data} has no validation set, so a seeded fifth"
        note(f"{what} is held out, {len(validation):,} of {total:,} images: {held}.")
    return training, validation


def divide(
    data: Path, listings: list[Listing], reading: Reading, first_format: bool = False
) -> tuple[LabelledImages, LabelledImages]:
    """The classes are those that have an object to train on.

    `first_format` divides as the run of such a checkpoint did: with no regard for rare classes, and without
    training on empty images.
    """
    name_single_value(listings)
    share = reading.validation
    if share is not None and len(listings) > 1:
        listings = [_joined(*listings)]
    training, validation = listings[0].entries, listings[-1].entries
    if len(listings) == 1:
        held = _held_out(training, HELD_OUT if share is None else share, not first_format)
        training = [entry for entry in training if entry.digest not in held]
        validation = [entry for entry in validation if entry.digest in held]
    if not (present := _classes(training)):
        raise UserError(f"the training images of {data} must hold an object, got none")
    if not validation and share != 0:
        note(
            "No image can be held out and leave every class to train on. All are trained on, and none scored."
        )
    digests = {entry.digest for entry in training}
    if shared := [entry.file.name for entry in validation if entry.digest in digests]:
        note(f"Validation images that are also training images flatter the scores: {some(shared)}.")
    if first_format:
        training = [entry for entry in training if _classes([entry])]
    if empty := [entry.file.name for entry in training if not _classes([entry])]:
        note(f"Images with no object are trained on as background: {some(empty)}.")
    if crowds := sum(o.crowd and o.class_name != UNSURE for entry in training for o in entry.objects):
        note(f"Regions marked iscrowd ({crowds:,}) are trained on neither as objects nor as background.")

    named = {labelled.class_name for entry in listings[0].entries for labelled in entry.objects} - {UNSURE}
    if lost := sorted(named - _classes(listings[0].entries)):
        note(f"Classes whose every object is marked iscrowd are left out: {some(lost)}.")
    category_ids = {name: number for name, number in listings[0].category_ids.items() if name in present}
    if len(category_ids) > MAX_CLASSES:
        raise UserError(f"{data} must have at most {MAX_CLASSES:,} classes, got {len(category_ids):,}")
    if validation or len(listings) > 1:
        _check_classes(data, validation, category_ids, ". --validation 0 trains on all, and scores none")
    return (
        LabelledImages(training, category_ids, rule=reading.rule),
        LabelledImages(validation, _ids(listings[-1], category_ids), rule=reading.rule),
    )


def for_scoring(
    data: Path,
    class_names: list[str],
    trained_on: Collection[str],
    skip_bad: bool,
    reading: Reading = AS_FOUND,
    test: bool = False,
) -> LabelledImages:
    """The validation set if there is one, and otherwise the images that the model has not been trained on."""
    listing, is_validation = layout.read_last(data, reading, test)
    _settle_problems(data, [listing], skip_bad)
    if not set(class_names).intersection(listing.category_ids):
        name_single_value([listing])
    # Objects with no class can only be those of a model that has one.
    if len(class_names) == 1 and list(listing.category_ids) == [CLASS_NAME]:
        layout.merge_classes(listing, class_names[0])
    entries, seen = listing.entries, set(trained_on)
    if shared := [entry.file.name for entry in entries if entry.digest in seen]:
        unseen = [entry for entry in entries if entry.digest not in seen]
        if not _classes(unseen):
            note("The model was trained on these images, so the scores say little about new ones.")
        elif is_validation:
            note(f"Scored images that are also training images flatter the scores: {some(shared)}.")
        else:
            note(f"Scoring the {len(unseen):,} of {len(entries):,} images that the model was not trained on.")
            entries = unseen
    _check_classes(data, entries, class_names)
    return LabelledImages(entries, _ids(listing, class_names), rule=reading.rule)


def name_single_value(listings: list[Listing]) -> None:
    """Black and white masks have no classes, so white is no name for one."""
    if listings[0].by_value and len({name for listing in listings for name in listing.category_ids}) == 1:
        for listing in listings:
            layout.merge_classes(listing)


def _settle_problems(data: Path, listings: list[Listing], skip_bad: bool) -> None:
    problems = [problem for listing in listings for problem in listing.problems]
    if problems and not skip_bad:
        heading = f"{data} has problems. Put them right, or pass --skip-bad to leave those images out:"
        raise UserError(report(heading, problems))
    if problems:
        note(report("Left out:", problems))


def _joined(first: Listing, second: Listing) -> Listing:
    entries = {entry.file: entry for entry in first.entries + second.entries}.values()
    # The two may use the same ids.
    renumbered = [dataclasses.replace(entry, id=number) for number, entry in enumerate(entries, 1)]
    return Listing(renumbered, _ids(first, first.category_ids | second.category_ids), [])


def _held_out(entries: list[Entry], share: float, keep_classes: bool) -> set[str]:
    """A share of the images with objects and of the rest, as digests, so that copies stay on one side."""
    classes: dict[str, set[str]] = collections.defaultdict(set)
    for entry in sorted(entries, key=lambda entry: (composed(entry.file.stem), entry.file)):
        classes[entry.digest] |= _classes([entry])
    left = collections.Counter(name for names in classes.values() for name in names)
    held: set[str] = set()
    for full in (True, False):
        digests = [digest for digest, names in classes.items() if bool(names) == full]
        wanted = len(held) + max(round(len(digests) * share), full and share > 0)
        for i in np.random.default_rng(SPLIT_SEED).permutation(len(digests)):
            # A class's last image stays, or the class could be neither learnt nor scored.
            if len(held) < wanted and not (keep_classes and any(left[n] == 1 for n in classes[digests[i]])):
                held.add(digests[i])
                left.subtract(classes[digests[i]])
        if not held:
            break  # Empty images alone cannot be scored.
    return held


def _check_classes(data: Path, entries: list[Entry], class_names: Collection[str], remedy: str = "") -> None:
    present = _classes(entries)
    if not present.intersection(class_names):
        raise UserError(
            f"the validation images of {data} must hold an object of a class that is trained "
            f"({some(class_names)}), got {some(sorted(present)) or 'none'}{remedy}"
        )
    if unknown := sorted(present.difference(class_names)):
        note(f"Classes with no object in the training images are not scored: {some(unknown)}.")


def _ids(listing: Listing, class_names: Collection[str]) -> dict[str, Any]:
    """Classes are matched by name, and take the ids of the file that is scored against."""
    taken = {str(number) for number in listing.category_ids.values()}
    spare = (number for number in itertools.count(1) if str(number) not in taken)
    return {
        name: listing.category_ids[name] if name in listing.category_ids else next(spare)
        for name in class_names
    }


def _classes(entries: list[Entry]) -> set[str]:
    return {labelled.class_name for entry in entries for labelled in entry.objects if not labelled.crowd}
