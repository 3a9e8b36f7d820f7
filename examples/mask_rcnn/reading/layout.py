"""Which files of a folder hold the training labels, and which the validation labels."""

from pathlib import Path

from ..errors import UserError, some
from . import coco, label_images
from .finder import Finder, split_of
from .listing import Listing


def read(data: Path) -> list[Listing]:
    """The training listing, and then the validation listing if there is one."""
    try:
        if data.is_file():
            data = data.absolute()
            root = data.parent.parent if data.parent.name.lower() == "annotations" else data.parent
            return [coco.read(data, coco.parse(data), Finder(root))]
        folders = [data, *sorted(child for child in data.iterdir() if child.is_dir() and _visible(child))]
        return _read_coco(data, folders) or _read_label_images(data, folders)
    except OSError as error:
        raise UserError(f"--data cannot be read: {error.filename}: {error.strerror}") from None


def _read_coco(root: Path, folders: list[Path]) -> list[Listing]:
    files = [file for folder in folders for file in sorted(folder.glob("*.[jJ][sS][oO][nN]"))]
    files = list(filter(_visible, files))
    # COCO's own folder also holds captions and key points.
    files = [file for file in files if not file.name.startswith(("captions_", "person_keypoints_"))]
    contents = {}
    for file in files:
        content = coco.parse(file)
        if isinstance(content, dict) and content.keys() & {"images", "annotations"}:
            contents[file] = content
    finder = Finder(root) if contents else None
    return [coco.read(file, contents[file], finder) for file in _choose(root, list(contents)) if finder]


def _read_label_images(root: Path, folders: list[Path]) -> list[Listing]:
    pairs = {folder: pair for folder in folders if (pair := label_images.folders(folder))}
    if not pairs:
        raise UserError(
            f"--data must hold a COCO file (JSON with images, annotations and categories), or the folders "
            f"images and masks, itself or one folder down. {root} has neither"
        )
    return [label_images.read(*pairs[folder]) for folder in _choose(root, list(pairs))]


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
    return training + validation or sources


def _visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))
