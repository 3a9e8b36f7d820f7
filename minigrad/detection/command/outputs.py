"""Writing into --out without losing what is there."""

import collections
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from ..errors import UserError, some


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Make the folder, and keep other commands out of it. The lock dies with the process, even on kill -9."""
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
        raise UserError(f"{out} already holds {some(taken)}. Choose another --out, or pass {remedy}")


def stems(files: list[Path], source: Path) -> dict[Path, Path]:
    """For each image under `source`, how the paths of its pictures start within --out."""
    # a.jpg and a.png keep their extensions, so that each has pictures of its own.
    uses = collections.Counter((file.parent, file.stem.casefold()) for file in files)
    return {
        file: (Path() if file == source else file.parent.relative_to(source))
        / (file.name if uses[file.parent, file.stem.casefold()] > 1 else file.stem)
        for file in files
    }


@contextlib.contextmanager
def replacing(file: Path, partial_name: str = ".partial") -> Iterator[IO[bytes]]:
    """A stream whose content takes the file's place only once it is all on the disk."""
    # One name, so that the next write clears what a killed process has left. The folder is claimed.
    partial = file.with_name(partial_name)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(file: Path, content: Any, indent: int | None = None) -> None:
    with replacing(file) as stream:
        stream.write(f"{json.dumps(content, indent=indent)}\n".encode())
