"""Saving and loading links and optimizers as npz files, with Chainer's keys."""

import contextlib
import math
import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from minigrad._errors import bad_type
from minigrad._state import Slot
from minigrad.backends.devices import Array, Shape, is_cuda

__all__ = ["load_npz", "save_npz"]

File = str | os.PathLike[str] | IO[bytes]
Ignore = str | Callable[[str], bool]

# What zipfile and NumPy raise on damaged bytes. A wrong offset, for one, ends in an OSError from seek.
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError, ValueError)
# Chainer stores a missing value as a pickle of `numpy.array(None)`. NumPy 2's own pickle of that names
# modules that the NumPy 1 under Chainer lacks.
_PICKLED_NONE = b"cnumpy\narray\n(NtR."
# The kinds of dtype that may be read into a value of a given kind.
_READABLE = {"f": "f", "i": "iu", "u": "iu", "b": "b", "U": "U", "S": "S", "c": "c"}


def save_npz(file: File, obj: Any, compression: bool = True) -> None:
    """Write a link or an optimizer to a path, to which no extension is added, or to an open binary file.

    A path is replaced only once the new file is complete.
    """
    arrays = {}
    for key, slot in _slots("save_npz", obj).items():
        if slot.value is None and slot.counter is not None:
            continue
        arrays[key] = np.asarray(slot.value.get() if is_cuda(slot.value) else slot.value, order="C")
        if slot.value is not None and arrays[key].dtype.kind not in _READABLE:
            raise bad_type("save_npz", key, "be an array, a number or a string", type(slot.value).__name__)

    method = zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
    # Not numpy.savez, whose keywords would collide with a parameter that is named "file".
    with _writing(file) as stream, zipfile.ZipFile(stream, "w", method) as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                if array.dtype.hasobject:
                    np.lib.format.write_array_header_1_0(
                        entry, np.lib.format.header_data_from_array_1_0(array)
                    )
                    entry.write(_PICKLED_NONE)
                else:
                    np.lib.format.write_array(entry, array)


def load_npz(
    file: File,
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Ignore | Sequence[Ignore] | None = None,
) -> None:
    """Fill a link or an optimizer from the keys under `path`: all of it, or after an error none of it.

    Shapes must match exactly, floats are converted to the dtype in use, and nothing is unpickled. Surplus
    keys are ignored, and so are missing ones if `strict` is false. `ignore_names` leaves out keys, by full
    name or by a predicate.
    """
    prefix = f"{path.strip('/')}/".lstrip("/")
    ignored = (
        [ignore_names] if isinstance(ignore_names, str) or callable(ignore_names) else ignore_names or []
    )
    slots = {
        key: slot
        for key, slot in _slots("load_npz", obj).items()
        if not any(rule(prefix + key) if callable(rule) else rule == prefix + key for rule in ignored)
    }
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", "the file")
    with open(file, "rb") if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                arrays, problems = _read(archive, prefix, slots, strict)
        except _DAMAGE as error:
            raise ValueError(f"load_npz: {name} must be a whole npz file, got: {error}") from None
    if problems:
        raise ValueError(
            f"load_npz: {name} does not fit this {type(obj).__name__}:\n  " + "\n  ".join(problems)
        )
    for key, array in arrays.items():
        slots[key].restore(array)


def _slots(op: str, obj: Any) -> dict[str, Slot]:
    if not hasattr(obj, "_slots"):
        raise bad_type(op, "obj", "be a link or an optimizer", type(obj).__name__)
    return obj._slots()


@contextlib.contextmanager
def _writing(file: File) -> Iterator[IO[bytes]]:
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    target = Path(file).resolve()
    if target.exists() and not target.is_file():
        # A pipe or a device, such as /dev/null, must not be replaced by a file.
        with target.open("wb") as stream:
            yield stream
        return
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        error.filename = os.fspath(file)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _read(
    archive: zipfile.ZipFile, prefix: str, slots: dict[str, Slot], strict: bool
) -> tuple[dict[str, Array | None], list[str]]:
    arrays: dict[str, Array | None] = {}
    problems, entries = [], set(archive.namelist())
    for key, slot in slots.items():
        entry = f"{prefix}{key}.npy"
        if entry not in entries:
            lazy = slot.shape is None or None in slot.shape
            if slot.counter is not None and (lazy or arrays.get(slot.counter) == 0):
                arrays[key] = None
            elif strict:
                problems.append(f"{prefix}{key} is missing")
            continue
        with archive.open(entry) as stream:
            shape, dtype = _header(stream)
            if dtype.hasobject and shape == () and slot.value is None:
                continue  # Uninitialized then, and uninitialized now.
            if problem := _mismatch(slot, shape, dtype, archive.getinfo(entry).file_size):
                problems.append(f"{prefix}{key} {problem}")
                continue
            stream.seek(0)
            arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
    return arrays, problems


def _header(stream: IO[bytes]) -> tuple[Shape, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


def _mismatch(slot: Slot, shape: Shape, dtype: np.dtype[Any], stored_bytes: int) -> str | None:
    """What is wrong with an entry, judged by its header alone."""
    if dtype.hasobject:
        return "was saved uninitialized, or holds pickled objects, which are never loaded"
    if slot.shape is not None and not (
        len(shape) == len(slot.shape) and all(n in (None, m) for n, m in zip(slot.shape, shape))
    ):
        return f"must have shape {slot.shape}, got {shape}".replace("None", "any")
    if slot.dtype is not None:
        # A plain number may have been 0 when it was declared and 0.5 when it was saved.
        kinds = "biuf" if isinstance(slot.value, int | float) else _READABLE.get(slot.dtype.kind, "")
        if dtype.kind not in kinds:
            return f"must have a dtype like {slot.dtype}, got {dtype}"
    if math.prod(shape) * dtype.itemsize > stored_bytes:
        return f"claims shape {shape}, but holds only {stored_bytes} bytes"
    return None
