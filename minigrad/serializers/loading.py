"""Loading, in three passes: check every header, read every array, and only then change the object.

A link's or an optimizer's own `serialize` method may use what was loaded before it, and change what is
loaded after it. Where there is one, each takes the three passes in its turn, and a failure is undone.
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
from minigrad.links.link import Link
from minigrad.links.slots import Slot, attribute_slot
from minigrad.serializers.archive import DAMAGE, KINDS, Header, Reader
from minigrad.serializers.arguments import File, checked_state, file_name
from minigrad.serializers.protocol import Deserializer, State
from minigrad.serializers.undoing import Backup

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
        except DAMAGE as error:
            raise ValueError(f"load_npz: {name} must be a whole npz file, got: {error}") from None
        with reader:
            load = _Load(reader, prefix, strict, is_ignored)
            slots, arrays = _read(obj, state, load)
            if load.problems and state.is_custom and reader.may_predate_methods:
                plain = State(obj, calls_methods=False)
                unsaved = sorted(prefix + key for key in state.keys() - plain.keys())
                if reader.keys.isdisjoint(unsaved):
                    load = _Load(reader, prefix, strict, is_ignored)
                    slots, arrays = _read(obj, plain, load)
    if load.problems:
        what = "must be a whole npz file" if load.is_damaged else f"does not fit this {type(obj).__name__}"
        raise ValueError(f"load_npz: {name} {what}:\n  " + "\n  ".join(load.problems))

    def restore() -> None:
        for key, array in arrays.items():
            slots[key].restore(array)

    try:
        restore()
    except KeyboardInterrupt:
        restore()  # Some old values are gone, so the only whole state is the new one.
        raise
    if unsaved:
        message = f"load_npz: {name} was saved without calling serialize, so these keep their present values"
        warnings.warn(f"{message}: {', '.join(unsaved)}", stacklevel=2)


def _read(obj: Any, state: State, load: "_Load") -> tuple[dict[str, Slot], dict[str, Array | None]]:
    """The slots that are left to fill, and their arrays. After a problem, `obj` is as it was."""
    slots = load.check_all({} if state.is_custom else state.slots)
    if isinstance(obj, Link):
        load.check_ties(obj)
    arrays = load.read_all(slots)
    if not load.problems:
        _deserialize(obj, state, load)
    return slots, arrays


def _deserialize(obj: Any, state: State, load: "_Load") -> None:
    """Run the `serialize` methods. They take values as those are read, so a failure must be undone."""
    loaded: set[str] = set()

    def from_file(key: str, value: Any) -> Any:
        loaded.add(key)
        return load.value(load.prefix + key, value)

    def from_before(key: str, value: Any) -> Any:
        return _replaced(value, before.get(key, value))

    def fill(slots: dict[str, Slot], is_asked: bool) -> None:
        if not state.is_custom:  # All are filled last, but those of a link that a method has just made.
            slots = {key: slot for key, slot in slots.items() if key not in state.slots}
        if not is_asked:  # Chainer's files lack what the method leaves out.
            slots = {
                k: s for k, s in slots.items() if k not in loaded and load.prefix + k in load.reader.keys
            }
        loaded.update(slots)
        slots = load.check_all(slots)
        for key, array in load.read_all(slots).items():
            slots[key].restore(array)
        if slots and load.problems:
            raise _Stopped  # The method would go on as if these had been loaded.

    def skip(slots: dict[str, Slot], is_asked: bool) -> None:
        pass

    owners = state.owners if state.is_custom else []
    params = [getattr(link, name) for link in owners if isinstance(link, Link) for name in link._params]
    backup = Backup([*owners, *params])
    before, is_whole = copy.deepcopy(state.values), False
    try:
        Deserializer(from_file, fill, state.calls_methods).load(obj)
        is_whole = not load.problems
    except _Missing as error:
        load.problems.append(f"{error.args[0]} is missing")
    except _Stopped:
        pass
    finally:
        if not is_whole:
            # First so that the methods find what they saved from, and then for what they derive from it.
            backup.restore()
            try:
                Deserializer(from_before, skip, state.calls_methods).load(obj)
            finally:
                backup.restore()


class _Stopped(Exception):
    pass


class _Missing(KeyError):
    pass


def _replaced(value: Any, new: Any) -> Any:
    """`new` in the form of `value`, and in its memory if that is an array."""
    if value is None or new is None:
        return new
    holder = types.SimpleNamespace(value=value)
    attribute_slot(holder, "value").restore(new if is_array(new) else np.asarray(new))
    return holder.value


def _predicate(ignore_names: Any) -> Callable[[str], bool]:
    is_several = isinstance(ignore_names, list | tuple | set | frozenset)
    rules = list(ignore_names) if is_several else [] if ignore_names is None else [ignore_names]
    for rule in rules:
        if not (isinstance(rule, str) or callable(rule)):
            raise bad_type("load_npz", "ignore_names", "be a key, a function or a list of those", repr(rule))
    return lambda key: any(rule(key) if callable(rule) else rule == key for rule in rules)


class _Load:
    """What one file has for one object, and what is wrong with it."""

    def __init__(self, reader: Reader, prefix: str, strict: bool, is_ignored: Callable[[str], bool]) -> None:
        self.reader, self.prefix, self.strict, self.is_ignored = reader, prefix, strict, is_ignored
        self.shapes: dict[str, Shape] = {}  # of the entries that fit
        self.arrays: dict[str, Array | None] = {}
        self.problems: list[str] = []
        self.is_damaged = False

    def check_all(self, slots: dict[str, Slot]) -> dict[str, Slot]:
        """Those that are not ignored, by their keys in the file."""
        slots = {self.prefix + key: slot for key, slot in slots.items()}
        slots = {key: slot for key, slot in slots.items() if not self.is_ignored(key)}
        for key, slot in slots.items():
            self.check(key, slot)
        return slots

    def read_all(self, slots: dict[str, Slot]) -> dict[str, Array | None]:
        """What to restore in slots that have been checked: nothing after a problem."""
        for key in [] if self.problems else [key for key in slots if key in self.shapes]:
            self.read(key, slots[key])
        return {key: self.arrays.pop(key) for key in slots if key in self.arrays and not self.problems}

    def check(self, key: str, slot: Slot) -> None:
        with self._noting_damage(key):
            header = self.reader.header(key) if key in self.reader.keys else None
            if header is not None and not header.is_none:
                if problem := _mismatch(slot, header):
                    self.problems.append(f"{key} {problem}")
                else:
                    self.shapes[key] = header.shape
            elif slot.counter and (header or slot.awaits_shape or self._is_unused(key, slot.counter)):
                self.arrays[key] = None
            elif self.strict and header is None:
                self.problems.append(f"{key} is missing")
            elif self.strict and slot.value is not None:
                self.problems.append(f"{key} was saved uninitialized (strict=False keeps its present value)")

    def check_ties(self, link: Link) -> None:
        """A tied parameter with no shape yet would accept another one under each of its keys."""
        firsts: dict[Any, str] = {}
        for path, param in link.namedparams():
            if (key := self.prefix + path[1:]) in self.shapes:
                first = firsts.setdefault(param, key)
                if self.shapes[key] != self.shapes[first]:
                    rule = f"must have shape {self.shapes[first]}, as it is tied to {first}"
                    self.problems.append(f"{key} {rule}, got {self.shapes[key]}")

    def read(self, key: str, slot: Slot) -> None:
        with self._noting_damage(key):
            array = self.reader.array(key)
            keeps_dtype = slot.dtype is None or slot.dtype.kind in "US" or _is_number(slot)
            dtype = array.dtype.newbyteorder("=") if keeps_dtype else slot.dtype
            with np.errstate(all="ignore"):
                converted = self.arrays[key] = array.astype(dtype, copy=False)
            if converted is not array:
                lost = (
                    np.isinf(converted) != np.isinf(array) if array.dtype.kind in "fc" else converted != array
                )
                if lost.any():
                    self.problems.append(f"{key} must fit in {dtype}, got {array[lost][0]}")

    def value(self, key: str, present: Any) -> Any:
        """For a `serialize` method. It gets `present` back where the entry does not fit."""
        if self.is_ignored(key):
            return present
        if key not in self.reader.keys:
            if self.strict:
                raise _Missing(key)
            return present
        with self._noting_damage(key):
            if self.reader.header(key).is_none:
                return None
        is_list = type(present) in (list, tuple)  # Of any length, unlike an array, which is filled.
        slot = attribute_slot(types.SimpleNamespace(value=None if is_list else present), "value")
        self.check(key, slot)
        if key in self.shapes:
            self.read(key, slot)
        array = self.arrays.pop(key, None)
        return present if self.problems else _replaced(present, array)

    def _is_unused(self, key: str, counter: str) -> bool:
        """Whether the step count that is beside `key` is 0."""
        key = f"{key.rpartition('/')[0]}/{counter}"
        return key in self.shapes and bool(self.reader.array(key) == 0)

    @contextlib.contextmanager
    def _noting_damage(self, key: str) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            self.is_damaged = True
            self.problems.append(f"{key} is damaged: {error}")


def _is_number(slot: Slot) -> bool:
    # A plain number may have been 0 when it was declared and 0.5 when it was saved.
    return isinstance(slot.value, int | float)


def _mismatch(slot: Slot, header: Header) -> str | None:
    """What is wrong with an entry, judged by its header alone."""
    shape, dtype = header.shape, header.dtype
    if dtype.hasobject:
        return "holds pickled objects, which are never loaded"
    if slot.shape is not None and not (
        len(shape) == len(slot.shape) and all(n in (None, m) for n, m in zip(slot.shape, shape))
    ):
        return f"must have shape {slot.shape}, got {shape}".replace("None", "any")
    if slot.dtype is not None:
        kinds = "biuf" if _is_number(slot) else slot.dtype.kind + _ALSO_READABLE.get(slot.dtype.kind, "")
        if dtype.kind not in kinds:
            return f"must have a dtype like {slot.dtype}, got {dtype}"
    elif dtype.kind not in KINDS:
        return f"must hold numbers or text, got {dtype}"
    # Not only too few: an entry's checksum is tested when its last byte is read.
    if header.claimed_bytes != header.stored_bytes:
        return f"claims shape {shape} of {dtype}, but holds {header.stored_bytes} bytes"
    return None
