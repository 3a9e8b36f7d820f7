"""What `save_npz` and `load_npz` both take: a file, and an object that has a state."""

import io
import os
from typing import IO, Any

from minigrad._errors import bad_type
from minigrad.serializers.protocol import State

File = str | os.PathLike[str] | IO[bytes]


def file_name(op: str, file: Any, method: str) -> str:
    """What errors call the file. An open one must have `method`."""
    if isinstance(file, str | os.PathLike):
        return os.fspath(file)
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise bad_type(op, "file", "be a path or a file that is open in binary mode", type(file).__name__)
    return str(getattr(file, "name", "the file"))


def checked_state(op: str, obj: Any) -> State:
    if isinstance(obj, type) or not hasattr(obj, "serialize"):
        raise bad_type(op, "obj", "be a link or an optimizer, or have serialize", type(obj).__name__)
    return State(obj)
