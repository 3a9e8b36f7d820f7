"""The images to train on and the images to score."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, note, report, some
from . import layout
from .dataset import LabelledImages
from .listing import Entry, Listing, composed

MAX_CLASSES = 5000
# Not the run's seed, so that runs with different seeds are scored on the same images.
SPLIT_SEED = 0


def for_training(data: Path, skip_bad: bool = False) -> tuple[LabelledImages, LabelledImages]:
    """The training set and the validation set. The classes are those that have an object to train on."""
    listings = layout.read(data)
    _settle_problems(data, listings, skip_bad)
    training, validation = listings[0].entries, listings[-1].entries
    if len(listings) == 1:
        training, validation = _hold_out(data, training)
    digests = {entry.digest for entry in training}
    if shared := [entry.file.name for entry in validation if entry.digest in digests]:
        note(f"Validation images that are also training images flatter the scores: {some(shared)}.")
    if empty := [entry.file.name for entry in training if not _classes([entry])]:
        note(f"Images with no object are not trained on: {some(empty)}.")
    training = [entry for entry in training if _classes([entry])]
    if not training:
        raise UserError(f"the training images of {data} must hold an object, got none")
    if crowds := sum(labelled.crowd for entry in training for labelled in entry.objects):
        note(f"Regions marked iscrowd ({crowds:,}) are trained on neither as objects nor as background.")

    present = _classes(training)
    named = {labelled.class_name for entry in listings[0].entries for labelled in entry.objects}
    if lost := sorted(named - _classes(listings[0].entries)):
        note(f"Classes whose every object is marked iscrowd are left out: {some(lost)}.")
    category_ids = {name: number for name, number in listings[0].category_ids.items() if name in present}
    if len(category_ids) > MAX_CLASSES:
        raise UserError(f"{data} must have at most {MAX_CLASSES:,} classes, got {len(category_ids):,}")
    return LabelledImages(training, category_ids), _scored(data, validation, listings[-1], list(category_ids))


def for_scoring(data: Path, class_names: list[str], trained_on: list[str], skip_bad: bool) -> LabelledImages:
    """The validation set if there is one, and otherwise the images that the model has not been trained on."""
    listing, is_validation = layout.read_last(data)
    _settle_problems(data, [listing], skip_bad)
    entries, seen = listing.entries, set(trained_on)
    if not is_validation and any(entry.digest in seen for entry in entries):
        unseen, held = [entry for entry in entries if entry.digest not in seen], _fifth(entries)
        if seen == {entry.digest for entry in entries if _classes([entry])} - held:
            # The run's own data. It scored only a fifth of the empty images, and the scores must agree.
            unseen = [entry for entry in entries if entry.digest in held]
        if _classes(unseen):
            note(f"Scoring the {len(unseen):,} of {len(entries):,} images that the model was not trained on.")
            entries = unseen
        else:
            note("The model was trained on these images, so the scores say little about new ones.")
    return _scored(data, entries, listing, class_names)


def _settle_problems(data: Path, listings: list[Listing], skip_bad: bool) -> None:
    problems = [problem for listing in listings for problem in listing.problems]
    if problems and not skip_bad:
        heading = f"{data} has problems. Put them right, or pass --skip-bad to leave those images out:"
        raise UserError(report(heading, problems))
    if problems:
        note(report("Left out:", problems))


def _fifth(entries: list[Entry]) -> set[str]:
    """A fifth of the images with objects and of the rest, as digests, so that copies stay on one side."""
    ordered = sorted(entries, key=lambda entry: (composed(entry.file.stem), entry.file))
    full = list(dict.fromkeys(entry.digest for entry in ordered if _classes([entry])))
    empty = list(dict.fromkeys(entry.digest for entry in ordered if not _classes([entry])))
    held = set()
    for digests, least in ((full, 1), (empty, 0)):
        count = max(round(len(digests) / 5), least)
        held |= {digests[i] for i in np.random.default_rng(SPLIT_SEED).permutation(len(digests))[:count]}
    return held


def _hold_out(data: Path, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    if (count := len({entry.digest for entry in entries if _classes([entry])})) < 2:
        raise UserError(f"{data} must have two images with objects, to train and to validate, got {count}")
    held = _fifth(entries)
    validation = [entry for entry in entries if entry.digest in held]
    note(
        f"{data} has no validation set, so a seeded fifth is held out, {len(validation):,} of "
        f"{len(entries):,} images: {some(entry.file.name for entry in validation)}."
    )
    return [entry for entry in entries if entry.digest not in held], validation


def _scored(data: Path, entries: list[Entry], listing: Listing, class_names: list[str]) -> LabelledImages:
    """Classes are matched by name, and take the ids of the file that is scored against."""
    present = _classes(entries)
    if not present.intersection(class_names):
        raise UserError(
            f"the validation images of {data} must hold an object of a class that is trained "
            f"({some(class_names)}), got {some(sorted(present)) or 'none'}"
        )
    if unknown := sorted(present.difference(class_names)):
        note(f"Classes with no object in the training images are not scored: {some(unknown)}.")
    taken = {str(number) for number in listing.category_ids.values()}
    spare = (number for number in itertools.count(1) if str(number) not in taken)
    ids: dict[str, Any] = {
        name: listing.category_ids[name] if name in listing.category_ids else next(spare)
        for name in class_names
    }
    return LabelledImages(entries, ids)


def _classes(entries: list[Entry]) -> set[str]:
    return {labelled.class_name for entry in entries for labelled in entry.objects if not labelled.crowd}
