"""Saving, so that a failure at any point leaves the earlier file intact."""

import contextlib
import os
import types
from pathlib import Path
from typing import IO, Any

import numpy as np

from minigrad._errors import bad_type, check_flags
from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.replacing import replacing
from minigrad.serializers import archive
from minigrad.serializers.protocol import checked_state


def save_npz(file: archive.File, obj: Any, compression: bool = True) -> None:
    """Write a link, an optimizer, an iterator, a Trainer or a dict of arrays as an npz with Chainer's keys.

    `file` is a path, to which no extension is added, or an open binary file. A path is replaced only once
    the new file is complete and on disk. Hyperparameters, hooks and gradients are not saved.
    """
    check_flags("save_npz", compression=compression)
    if isinstance(obj, dict):
        values = obj
    else:
        state = checked_state("save_npz", obj)
        fields = {key: f.value for key, f in state.fields.items() if f.value is not None or f.saves_none}
        values = state.values | fields
    name = archive.file_name("save_npz", file, "write")
    arrays = {key: None if value is None else _on_host(key, value) for key, value in values.items()}
    if not isinstance(file, str | os.PathLike):
        archive.write(_without_seek(file), arrays, compression)
        return
    path = Path(file)
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced by a file.
            with path.open("wb") as device:
                archive.write(_without_seek(device), arrays, compression)
        else:
            with replacing(path.resolve()) as stream:
                archive.write(stream, arrays, compression)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None  # Under its own name, not the partial one.


def _without_seek(stream: IO[bytes]) -> Any:
    """`stream` without `seek` and `tell`, which are wrong for /dev/null, gzip and files open to append."""
    return types.SimpleNamespace(write=stream.write, flush=stream.flush)


def _on_host(key: str, value: Any) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value.get() if is_cuda(value) else value, order="C")
        if array.dtype.kind in archive.KINDS:
            return array
    raise bad_type("save_npz", key, "be an array, a number or a string", type(value).__name__)
