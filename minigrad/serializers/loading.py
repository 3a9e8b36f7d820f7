"""Loading, in three passes: check every header, read every array, and only then change the object.

A link's or an optimizer's own `serialize` method may use what was loaded before it, and change what is
loaded after it. Where there is one, each link takes the three passes separately, and a failure is undone.
"""

import contextlib
import copy
import os
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_type, check_flags
from minigrad.backends.devices import Array, Shape, is_array
from minigrad.links.copying import shapes_agree
from minigrad.links.link import Link
from minigrad.links.state import Field, attribute_field
from minigrad.serializers.archive import KINDS, READ_ERRORS, File, Header, Reader, file_name
from minigrad.serializers.backup import Backup
from minigrad.serializers.protocol import Deserializer, State, checked_state

Ignore = str | Callable[[str], bool]

# The kinds of dtype that may be read into a value of a given kind, besides its own.
_ALSO_READABLE = {"i": "u", "u": "i"}


def load_npz(
    file: File,
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Ignore | Sequence[Ignore] | None = None,
) -> None:
    """Fill what `save_npz` takes from the keys under `path`: all of it, or after an error none of it.

    `file` is a path or an open binary file. Shapes must match exactly, and a parameter with no shape yet
    takes the file's. Floats are converted to the dtype in use, and nothing is unpickled. Surplus keys are
    ignored, and so are missing ones if `strict` is false. `ignore_names` leaves out keys, by full name or
    by a predicate. A ValueError names the file and every key that does not fit.
    """
    check_flags("load_npz", strict=strict)
    state, name = checked_state("load_npz", obj), file_name("load_npz", file, "read")
    if not isinstance(path, str):
        raise bad_type("load_npz", "path", "be a string", type(path).__name__)
    prefix, is_ignored = f"{path.strip('/')}/".lstrip("/"), _predicate(ignore_names)
    unsaved: list[str] = []

    with open(file, "rb") if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as stream:
        try:
            reader = Reader(stream)
        except READ_ERRORS as error:
            raise ValueError(f"load_npz: {name} must be a whole npz file, got: {error}") from None
        with reader:
            loader = _Loader(reader, prefix, strict, is_ignored)
            fields, arrays = _read(obj, state, loader)
            if loader.problems and state.is_custom and reader.is_unversioned:
                plain = State(obj, calls_methods=False)
                unsaved = sorted(prefix + key for key in state.keys() - plain.keys())
                if reader.keys.isdisjoint(unsaved):
                    loader = _Loader(reader, prefix, strict, is_ignored)
                    fields, arrays = _read(obj, plain, loader)
    if loader.problems:
        what = "must be a whole npz file" if loader.is_damaged else f"does not fit this {type(obj).__name__}"
        raise ValueError(f"load_npz: {name} {what}:\n  " + "\n  ".join(loader.problems))

    def restore() -> None:
        for key, array in arrays.items():
            fields[key].restore(array)

    try:
        restore()
    except KeyboardInterrupt:
        restore()  # Some old values are gone, so the only consistent state is the new one.
        raise
    if unsaved:
        message = f"load_npz: {name} was saved without calling serialize, so these keep their present values"
        warnings.warn(f"{message}: {', '.join(unsaved)}", stacklevel=2)


def _read(obj: Any, state: State, loader: "_Loader") -> tuple[dict[str, Field], dict[str, Array | None]]:
    """The fields that are left to fill, and their arrays. After a problem, `obj` is as it was."""
    fields = loader.check_all({} if state.is_custom else state.fields)
    if isinstance(obj, Link):
        loader.check_ties(obj)
    arrays = loader.read_all(fields)
    if not loader.problems:
        _deserialize(obj, state, loader)
    return fields, arrays


def _deserialize(obj: Any, state: State, loader: "_Loader") -> None:
    """Run the `serialize` methods. They take values as those are read, so a failure must be undone."""
    loaded: set[str] = set()

    def from_file(key: str, value: Any) -> Any:
        loaded.add(key)
        return loader.value(loader.prefix + key, value)

    def from_before(key: str, value: Any) -> Any:
        return _replaced(value, before.get(key, value))

    def fill(fields: dict[str, Field], is_explicit: bool) -> None:
        if not state.is_custom:  # All are filled last, but those of a link that a method has just made.
            fields = {key: field for key, field in fields.items() if key not in state.fields}
        if not is_explicit:  # Chainer's files lack what the method leaves out.
            in_file = loader.reader.keys
            fields = {k: f for k, f in fields.items() if k not in loaded and loader.prefix + k in in_file}
        loaded.update(fields)
        fields = loader.check_all(fields)
        for key, array in loader.read_all(fields).items():
            fields[key].restore(array)
        if fields and loader.problems:
            raise _Aborted  # The method would go on as if these had been loaded.

    owners = state.owners if state.is_custom else []
    params = [getattr(link, name) for link in owners if isinstance(link, Link) for name in link._params]
    backup = Backup([*owners, *params])
    before, succeeded = copy.deepcopy(state.values), False
    try:
        Deserializer(from_file, fill, state.calls_methods).load(obj)
        succeeded = not loader.problems
    except _Missing as error:
        loader.problems.append(f"{error.args[0]} is missing")
    except _Aborted:
        pass
    finally:
        if not succeeded:
            # First so that the methods find what they saved from, and then for what they derive from it.
            backup.restore()
            try:
                Deserializer(from_before, lambda *_: None, state.calls_methods).load(obj)
            finally:
                backup.restore()


class _Aborted(Exception):
    pass


class _Missing(KeyError):
    pass


def _replaced(value: Any, new: Any) -> Any:
    """`new` in the form of `value`, and in its memory if that is an array."""
    if value is None or new is None:
        return new
    holder = types.SimpleNamespace(value=value)
    attribute_field(holder, "value").restore(new if is_array(new) else np.asarray(new))
    return holder.value


def _predicate(ignore_names: Any) -> Callable[[str], bool]:
    is_several = isinstance(ignore_names, list | tuple | set | frozenset)
    rules = list(ignore_names) if is_several else [] if ignore_names is None else [ignore_names]
    for rule in rules:
        if not (isinstance(rule, str) or callable(rule)):
            raise bad_type("load_npz", "ignore_names", "be a key, a function or a list of those", repr(rule))
    return lambda key: any(rule(key) if callable(rule) else rule == key for rule in rules)


class _Loader:
    """Checks and reads the entries of one file for one object, and collects the problems."""

    def __init__(self, reader: Reader, prefix: str, strict: bool, is_ignored: Callable[[str], bool]) -> None:
        self.reader, self.prefix, self.strict, self.is_ignored = reader, prefix, strict, is_ignored
        self.shapes: dict[str, Shape] = {}  # of the entries that fit
        self.arrays: dict[str, Array | None] = {}
        self.problems: list[str] = []
        self.is_damaged = False

    def check_all(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Check the fields that are not ignored, and return them by their keys in the file."""
        fields = {self.prefix + key: field for key, field in fields.items()}
        fields = {key: field for key, field in fields.items() if not self.is_ignored(key)}
        for key, field in fields.items():
            self.check(key, field)
        return fields

    def read_all(self, fields: dict[str, Field]) -> dict[str, Array | None]:
        """The arrays for fields that have been checked. After a problem there are none."""
        for key in [] if self.problems else [key for key in fields if key in self.shapes]:
            self.read(key, fields[key])
        return {key: self.arrays.pop(key) for key in fields if key in self.arrays and not self.problems}

    def check(self, key: str, field: Field) -> None:
        with self._catch_damage(key):
            header = self.reader.header(key) if key in self.reader.keys else None
            if header is not None and not header.is_none:
                if problem := _mismatch(field, header):
                    self.problems.append(f"{key} {problem}")
                else:
                    self.shapes[key] = header.shape
            elif field.counter and (header or field.is_shapeless or self._is_unused(key, field.counter)):
                self.arrays[key] = None
            elif self.strict and header is None:
                self.problems.append(f"{key} is missing")
            elif self.strict and field.value is not None:
                self.problems.append(f"{key} was saved uninitialized (strict=False keeps its present value)")

    def check_ties(self, link: Link) -> None:
        """Check that all keys of a tied parameter have one shape, even if it has no shape yet."""
        firsts: dict[Any, str] = {}
        for path, param in link.namedparams():
            if (key := self.prefix + path[1:]) in self.shapes:
                first = firsts.setdefault(param, key)
                if self.shapes[key] != self.shapes[first]:
                    rule = f"must have shape {self.shapes[first]}, as it is tied to {first}"
                    self.problems.append(f"{key} {rule}, got {self.shapes[key]}")

    def read(self, key: str, field: Field) -> None:
        with self._catch_damage(key):
            array = self.reader.array(key)
            keeps_dtype = field.dtype is None or field.dtype.kind in "US" or _is_number(field)
            dtype = array.dtype.newbyteorder("=") if keeps_dtype else field.dtype
            with np.errstate(all="ignore"):
                converted = self.arrays[key] = array.astype(dtype, copy=False)
            if converted is not array:
                is_float = array.dtype.kind in "fc"
                lost = np.isinf(converted) != np.isinf(array) if is_float else converted != array
                if lost.any():
                    self.problems.append(f"{key} must fit in {dtype}, got {array[lost][0]}")

    def value(self, key: str, current: Any) -> Any:
        """The value for a `serialize` method: the file's, or `current` if the entry does not fit."""
        if self.is_ignored(key):
            return current
        if key not in self.reader.keys:
            if self.strict:
                raise _Missing(key)
            return current
        with self._catch_damage(key):
            if self.reader.header(key).is_none:
                return None
        is_list = type(current) in (list, tuple)  # Of any length, unlike an array, which is filled.
        field = attribute_field(types.SimpleNamespace(value=None if is_list else current), "value")
        self.check(key, field)
        if key in self.shapes:
            self.read(key, field)
        array = self.arrays.pop(key, None)
        return current if self.problems else _replaced(current, array)

    def _is_unused(self, key: str, counter: str) -> bool:
        """Whether the step count that is beside `key` is 0."""
        key = f"{key.rpartition('/')[0]}/{counter}"
        return key in self.shapes and bool(self.reader.array(key) == 0)

    @contextlib.contextmanager
    def _catch_damage(self, key: str) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            self.is_damaged = True
            self.problems.append(f"{key} is damaged: {error}")


def _is_number(field: Field) -> bool:
    # A plain number may have been 0 when it was declared and 0.5 when it was saved.
    return isinstance(field.value, int | float)


def _mismatch(field: Field, header: Header) -> str | None:
    """What is wrong with an entry, judged by its header alone."""
    shape, dtype = header.shape, header.dtype
    if dtype.hasobject:
        return "holds pickled objects, which are never loaded"
    if not shapes_agree(field.shape, shape):
        return f"must have shape {field.shape}, got {shape}".replace("None", "any")
    if field.dtype is not None:
        kinds = "biuf" if _is_number(field) else field.dtype.kind + _ALSO_READABLE.get(field.dtype.kind, "")
        if dtype.kind not in kinds:
            return f"must have a dtype like {field.dtype}, got {dtype}"
    elif dtype.kind not in KINDS:
        return f"must hold numbers or text, got {dtype}"
    # Not only too few: an entry's checksum is tested when its last byte is read.
    if header.claimed_bytes != header.stored_bytes:
        return f"claims shape {shape} of {dtype}, but holds {header.stored_bytes} bytes"
    return None
