"""Which pictures of a folder are images, and which are their label images."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import UserError, note, some
from . import label_images
from .files import OVERLAY, files_under, split_of, stem_of
from .listing import Listing, Part, Reading

# Every folder is held against every other.
MAX_FOLDERS = 2000
_LABEL = (
    "masks?|labels?|seg(?:mentations?)?|gt|(?:ground_?)?truths?|annotations?|instances?|targets?|trimaps?"
)
_IMAGE = "images?|imgs?|raw|rgb"
_REMEDY = "Name the two folders with --images and --labels"


def _affix(words: str) -> re.Pattern[str]:
    return re.compile(rf"([ _.-]|(?<=\d)|^)({words})$|^({words})([ _.-]|(?=\d))")


_LABEL_AFFIX, _ANY_AFFIX = _affix(f"(?:cp_)?(?:{_LABEL})"), _affix(f"(?:cp_)?(?:{_LABEL}|{_IMAGE})")
_LABEL_ENDING = re.compile(rf"([ _.-]|(?<=\d))(?:cp_)?(?:{_LABEL})$")


@dataclasses.dataclass(eq=False)
class _Folder:
    path: Path
    files: list[Path]
    split: str | None
    role: str | None  # "images" or "labels", if the user has said

    @functools.cached_property
    def keys(self) -> list[dict[Path, str]]:
        """Ever looser names to pair by: the stem, without words like `_mask`, and without what all share."""
        stems = {file: stem_of(file) for file in self.files}
        start, end = (
            _shared_start(list(stems.values())),
            _shared_start([stem[::-1] for stem in stems.values()]),
        )
        cores = {file: stem[start : len(stem) - end] or stem for file, stem in stems.items()}
        return [stems, {file: _ANY_AFFIX.sub("", stem) for file, stem in stems.items()}, cores]

    @functools.cached_property
    def key_sets(self) -> list[set[str]]:
        return [set(keys.values()) for keys in self.keys]

    @functools.cached_property
    def has_label_names(self) -> bool:
        return all(_LABEL_AFFIX.search(stem_of(file)) for file in self.files)

    @functools.cached_property
    def is_flat(self) -> bool:
        """In a label image nearly every pixel equals its neighbour, which noise prevents in a photograph."""
        with contextlib.suppress(UserError):
            samples = map(label_images.read_labels, self.files[:: -(-len(self.files) // 3)])
            return all((labels[1:] == labels[:-1]).mean() > 0.8 for labels in samples if len(labels) > 1)
        return False


def _shared_start(names: list[str]) -> int:
    """How many characters all start with, up to the first digit."""
    shared = itertools.takewhile(
        lambda column: len(set(column)) == 1 and not column[0].isdigit(), zip(*names)
    )
    return len(list(shared))


def labels_beside(files: Iterable[Path]) -> set[Path]:
    """The files that are named like another of their folder, with a word like `_mask` added."""
    files = list(files)
    marked = _marked(files)
    plain = set(files) - marked
    names = {(f.parent, key) for f in plain for key in (stem_of(f), _ANY_AFFIX.sub("", stem_of(f)))}
    return {f for f in marked if (f.parent, _LABEL_AFFIX.sub("", stem_of(f))) in names}


def _marked(files: list[Path]) -> set[Path]:
    """Those with such a word. `target_1` is an image all the same, if `target_1_mask` is beside it."""
    ending = {file for file in files if _LABEL_ENDING.search(stem_of(file))}
    bases = {(file.parent, _LABEL_ENDING.sub("", stem_of(file))) for file in ending}
    return ending | {
        f for f in files if _LABEL_AFFIX.search(stem_of(f)) and (f.parent, stem_of(f)) not in bases
    }


def find(root: Path, reading: Reading) -> list[Part]:
    """The label images under `root`, or in the folders that the user has named: one part for each split."""
    folders, pairs = _folders(root, reading), []
    if len(folders) > MAX_FOLDERS:
        raise UserError(f"{root} must have at most {MAX_FOLDERS:,} folders of pictures, got {len(folders):,}")
    apart = reading.images != reading.labels and reading.images and reading.labels
    for folder in [] if apart else list(folders):
        if folder.role != "images" or not reading.labels:
            marked = sorted(_marked(folder.files))
            if labels_beside(folder.files):
                rest = sorted(set(folder.files).difference(marked))
                pairs.append(tuple(dataclasses.replace(folder, files=files) for files in (rest, marked)))
                folders.remove(folder)
    pairs += _pair_folders(folders)
    used = {folder.path for pair in pairs for folder in pair}
    if pairs and (left := [f.path for f in folders if f.path not in used and f.split != "test"]):
        note(f"The pictures in {some(left)} are not used.")
    by_split = collections.defaultdict(list)
    for pair in pairs:
        by_split[pair[0].split or pair[1].split].append(pair)
    return [_part(split, each, reading) for split, each in by_split.items()]


def _folders(root: Path, reading: Reading) -> list[_Folder]:
    roots = {"images": reading.images, "labels": reading.labels}
    found: dict[str, _Folder] = {}
    # Of two folders that the user has named, the inner one has the last word.
    named = sorted(
        ((path, role) for role, path in roots.items() if path), key=lambda p: len(p[0].resolve().parts)
    )
    for top, role in named if len(named) == 2 else [(root, None), *named]:
        grouped = collections.defaultdict(list)
        for file in files_under(top):
            if not file.name.endswith(OVERLAY):
                grouped[file.parent].append(file)
        for path, files in grouped.items():
            # What `predict` has found is no truth, unless the user says so.
            if role or path == root or not (path / "objects.csv").exists():
                split = split_of(path.relative_to(top))
                other = next((name for name, given in roots.items() if not given), None) if named else None
                found[os.path.realpath(path)] = _Folder(path, files, split, role or other)
    return list(found.values())


def _pair_folders(folders: list[_Folder]) -> list[tuple[_Folder, ...]]:
    partners: dict[_Folder, list[_Folder]] = collections.defaultdict(list)
    doubts = []
    for i, a in enumerate(folders):
        for b in folders[:i]:
            if (a.role and a.role == b.role) or (a.split and b.split and a.split != b.split):
                continue
            if not (shared := _shared(a, b)[0]):
                continue
            most = 2 * shared > min(len(a.files), len(b.files))
            if labels := _named_labels(a, b) or (most and _only(a, b, lambda folder: folder.is_flat)):
                partners[labels].append(b if labels is a else a)
            elif most:
                doubts.append((b.path, a.path))
    if doubts and not partners:
        raise UserError(
            f"{doubts[0][0]} and {doubts[0][1]} pair up, but which holds labels is unclear. {_REMEDY}"
        )
    chosen = collections.defaultdict(list)
    for labels, rivals in partners.items():
        if rivals := [folder for folder in rivals if folder not in partners]:
            merit = functools.partial(_merit, labels, words=_IMAGE)
            rivals = [folder for folder in rivals if not _says(folder, labels, _LABEL)] or rivals
            chosen[_best(rivals, merit, f"the images of {labels.path}")].append(labels)
    return [
        (
            images,
            _best(
                rivals,
                functools.partial(_merit, images, words="instances?|objects?"),
                f"the labels of {images.path}",
            ),
        )
        for images, rivals in chosen.items()
    ]


def _shared(a: _Folder, b: _Folder) -> tuple[int, int]:
    """How many names pair up, by the strictest kind of key that pairs most, and that kind."""
    counts = [len(ours & theirs) for ours, theirs in zip(a.key_sets, b.key_sets)]
    return max(counts), counts.index(max(counts))


def _named_labels(a: _Folder, b: _Folder) -> _Folder | None:
    def plainly(folder: _Folder) -> bool:
        other = b if folder is a else a
        return _says(folder, other, _LABEL) and _says(other, folder, _IMAGE)

    return (
        _only(a, b, lambda folder: folder.role == "labels")
        or _only(a, b, plainly)
        or _only(a, b, lambda folder: folder.has_label_names)
        or _only(a, b, lambda folder: _says(folder, b if folder is a else a, _LABEL))
    )


def _only(a: _Folder, b: _Folder, test: Callable[[_Folder], bool]) -> _Folder | None:
    passed = [folder for folder in (a, b) if test(folder)]
    return passed[0] if len(passed) == 1 else None


def _says(folder: _Folder, other: _Folder, words: str) -> bool:
    """Whether one of the words is in the part of the folder's path that the other's lacks."""
    own = " ".join(part for part in folder.path.parts if part not in other.path.parts)
    return any(re.fullmatch(words, word.lower()) for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", own))


def _merit(partner: _Folder, folder: _Folder, words: str) -> tuple[int, ...]:
    standard = {partner.path.name.lower(), folder.path.name.lower()} == {"images", "masks"}
    distance = len(set(partner.path.parts) ^ set(folder.path.parts))
    return folder.split == partner.split, -distance, standard, _says(folder, partner, words)


def _best(rivals: list[_Folder], merit: Callable[[_Folder], tuple[int, ...]], what: str) -> _Folder:
    most = max(map(merit, rivals))
    best = [folder for folder in rivals if merit(folder) == most]
    if len(best) > 1:
        raise UserError(f"{what} could be in any of {some(folder.path for folder in best)}. {_REMEDY}")
    return best[0]


def _part(split: str | None, folders: list[tuple[_Folder, ...]], reading: Reading) -> Part:
    def read() -> Listing:
        pairs: list[tuple[Path, Path]] = []
        lacking: list[str] = []
        spare: list[str] = []
        for images, labels in folders:
            kind = _shared(images, labels)[1]
            ours, theirs = collections.Counter(images.keys[kind].values()), collections.defaultdict(list)
            for file, key in labels.keys[kind].items():
                theirs[key].append(file)
                if key not in ours:
                    spare.append(f"{file} has no image of its name in {images.path}")
            for file, key in images.keys[kind].items():
                if ours[key] > 1:
                    lacking.append(f"{file} must differ from the other images by more than its extension")
                elif len(found := theirs[key]) != 1:
                    lacking.append(
                        f"{file} must have one label image in {labels.path}, got {some(found) or 'none'}"
                    )
                else:
                    pairs.append((file, found[0]))
        listing = label_images.read_pairs(sorted(pairs), source, reading)
        listing.problems = lacking + listing.problems + spare
        return listing

    source = some(labels.path for _, labels in folders)
    return Part(split, f"{source}, for the images in {some(images.path for images, _ in folders)}", read)
