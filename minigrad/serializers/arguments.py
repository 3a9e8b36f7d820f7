"""What `save_npz` and `load_npz` both take: a file, and a link or an optimizer."""

import io
import os
import warnings
from typing import IO, Any

from minigrad._errors import bad_type
from minigrad.links.link import Link
from minigrad.links.slots import Slot

File = str | os.PathLike[str] | IO[bytes]


def file_name(op: str, file: Any, method: str) -> str:
    """What errors call the file. An open one must have `method`."""
    if isinstance(file, str | os.PathLike):
        return os.fspath(file)
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise bad_type(op, "file", "be a path or a file that is open in binary mode", type(file).__name__)
    return str(getattr(file, "name", "the file"))


def slots_of(op: str, obj: Any) -> dict[str, Slot]:
    if isinstance(obj, type) or not hasattr(obj, "_slots"):
        raise bad_type(op, "obj", "be a link or an optimizer", type(obj).__name__)
    for link in obj.links() if isinstance(obj, Link) else ():
        if hasattr(link, "serialize"):
            warnings.warn(
                f"{op}: {type(link).__name__}.serialize is not called. Register what it saves with "
                "add_persistent",
                stacklevel=3,
            )
    return obj._slots()
