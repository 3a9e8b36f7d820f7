"""Writing into --out without losing what is there."""

import collections
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from minigrad import Link, serializers
from minigrad.backends.replacing import replacing

from ..errors import UserError, short_list
from ..model.network import CHECKPOINT, MODEL

DETECTIONS = "detections.json"
# What `train` writes.
OUTPUTS = (MODEL, "loss.png", DETECTIONS, "predictions.png", "metrics.json", CHECKPOINT)


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Create the folder and lock it against other commands. The lock ends with the process."""
    lock = filelock.FileLock(out / ".lock")
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"{out} is in use by a command that is still running") from None
    except OSError as error:
        raise UserError(f"--out must be a folder that can be written, got {out}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def refuse_existing(out: Path, names: Iterable[str | Path], remedy: str) -> None:
    if taken := [name for name in names if os.path.exists(out / name)]:
        raise UserError(f"{out} already holds {short_list(taken)}. Choose another --out, or pass {remedy}")


def stems(files: list[Path], source: Path) -> dict[Path, Path]:
    """For each image under `source`, the start of its pictures' paths, relative to --out."""
    # a.jpg and a.png keep their extensions, so that each has pictures of its own.
    uses = collections.Counter((file.parent, file.stem.casefold()) for file in files)
    return {
        file: (Path() if file == source else file.parent.relative_to(source))
        / (file.name if uses[file.parent, file.stem.casefold()] > 1 else file.stem)
        for file in files
    }


@contextlib.contextmanager
def writing(file: Path) -> Iterator[IO[bytes]]:
    """A stream that replaces `file` atomically. Its folder is created, and a failure is a UserError."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as stream:
            yield stream
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}") from None


def write_model(file: Path, model: Link) -> None:
    with writing(file) as stream:
        serializers.save_npz(stream, model, compression=False)


def write_json(file: Path, content: Any, indent: int | None = None) -> None:
    with writing(file) as stream:
        stream.write(f"{json.dumps(content, indent=indent)}\n".encode())
