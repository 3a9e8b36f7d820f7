"""Which files of a folder hold the training labels, and which the validation labels."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..errors import UserError, note, some
from . import coco, label_images
from .finder import Finder, split_of
from .listing import Listing

Reader = Callable[[], Listing]


def read(data: Path) -> list[Listing]:
    """The training listing, and then the validation listing if there is one."""
    with _explained():
        return [reader() for reader in _readers(data)]


def read_last(data: Path) -> tuple[Listing, bool]:
    """The validation listing and true, or else the only one and false. Checking the other would be slow."""
    with _explained():
        *others, last = _readers(data)
        return last(), bool(others)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"--data cannot be read: {error.filename}: {error.strerror}") from None


def _readers(data: Path) -> list[Reader]:
    if data.is_file():
        data = data.absolute()
        root = data.parent.parent if data.parent.name.lower() == "annotations" else data.parent
        return [partial(coco.read, data, coco.parse(data), Finder(root))]
    folders = [data, *sorted(child for child in data.iterdir() if child.is_dir() and _visible(child))]
    return _coco_readers(data, folders) or _label_image_readers(data, folders)


def _coco_readers(root: Path, folders: list[Path]) -> list[Reader]:
    files = [file for folder in folders for file in sorted(folder.glob("*.[jJ][sS][oO][nN]"))]
    files = list(filter(_visible, files))
    # COCO's own folder also holds captions and key points.
    files = [file for file in files if not file.name.startswith(("captions_", "person_keypoints_"))]
    contents = {}
    for file in files:
        content = coco.parse(file)
        if isinstance(content, dict) and content.keys() & {"images", "annotations"}:
            contents[file] = content
    if not contents:
        return []
    finder = Finder(root)
    return [partial(coco.read, file, contents[file], finder) for file in _choose(root, list(contents))]


def _label_image_readers(root: Path, folders: list[Path]) -> list[Reader]:
    pairs = dict(pair for folder in folders for pair in label_images.folders(folder).items())
    if not pairs:
        raise UserError(
            f"--data must hold a COCO file (JSON with images, annotations and categories), or the folders "
            f"images and masks, itself or one folder down. {root} has neither"
        )
    return [partial(label_images.read, folder, pairs[folder]) for folder in _choose(root, list(pairs))]


def _choose(root: Path, sources: list[Path]) -> list[Path]:
    def named(split: str | None) -> list[Path]:
        return [source for source in sources if split_of(source.relative_to(root)) == split]

    training, validation = named("train") or named(None), named("val")
    for rivals in (training, validation) if training or validation else (sources,):
        if len(rivals) > 1:
            raise UserError(
                f"--data must hold one set of labels to train on and at most one to validate on, got "
                f"{some(rivals)}. Put train or val in their names, or pass one file as --data"
            )
    chosen = training + validation or sources
    if unused := [source for source in sources if source not in chosen]:
        note(f"Using {some(chosen)}, and not {some(unused)}.")
    return chosen


def _visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))
