"""How links and optimizers describe their state to a serializer."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minigrad.backends.devices import PartialShape, is_array, is_writable
from minigrad.backends.placement import CPU, Device, fill


@dataclasses.dataclass(frozen=True)
class Slot:
    """One saved value: an array, a number, a string, or None if there is none yet."""

    value: Any
    # Takes the array that was read, already checked. It must not fail.
    restore: Callable[[Any], None]
    # What a file must match. None accepts anything.
    dtype: np.dtype[Any] | None = None
    shape: PartialShape | None = None
    # For an optimizer's state, the name of the step count beside it. A file may lack the state where that
    # is 0, and Chainer's also where the parameter `awaits_shape`. `restore` then gets None.
    counter: str | None = None
    awaits_shape: bool = False
    # Whether a value of None is saved, as Chainer's object entry, or left out.
    marks_none: bool = True


class Stateful:
    """A link, an optimizer or an update rule: some slots, and parts that have slots of their own."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the state.

        To keep more, override this, call it, and add lines like `self.n = serializer("n", self.n)`.
        """
        if hasattr(serializer, "_visit_slots"):
            serializer._take(self, self._own_slots())
            for name, part in self._saved_parts():
                serializer[name]._enter(part)
        else:  # A user's, which knows only keys and values.
            for key, slot in self._own_slots().items():
                if (value := serializer(key, slot.value)) is not slot.value and value is not None:
                    slot.restore(value if is_array(value) else np.asarray(value))
            for name, part in self._saved_parts():
                part.serialize(serializer[name])
        if method := getattr(super(), "serialize", None):  # Of a mixin that comes later among the bases.
            method(serializer)

    def _own_slots(self) -> dict[str, Slot]:
        raise NotImplementedError

    def _saved_parts(self) -> Iterable[tuple[str, "Stateful"]]:
        return ()

    def _slots(self) -> dict[str, Slot]:
        """Its own and its parts', by key."""
        slots = self._own_slots()
        for name, part in self._saved_parts():
            slots |= {f"{name}/{key}": slot for key, slot in part._slots().items()}
        return slots

    def _state_owners(self) -> list["Stateful"]:
        """Itself, and its parts at every depth."""
        return [self, *(owner for _, part in self._saved_parts() for owner in part._state_owners())]


def has_own_serialize(owner: Stateful) -> bool:
    return any("serialize" in vars(each) for each in (owner, *type(owner).__mro__) if each is not Stateful)


def attribute_slot(owner: object, name: str, device: Device = CPU) -> Slot:
    """`device` is where an array goes that has no earlier one to fill."""
    current = getattr(owner, name)

    def restore(array: Any) -> None:
        is_text = array.dtype.kind in "US"
        if is_array(current) and is_writable(current) and not is_text:
            fill(current, array)
        elif isinstance(current, bool | int | float | str):
            setattr(owner, name, array.item())
        elif isinstance(current, np.generic):
            setattr(owner, name, array[()])
        elif type(current) in (list, tuple):
            setattr(owner, name, type(current)(array.tolist()))
        else:
            setattr(owner, name, device.send(array) if current is None and not is_text else array)

    if current is None:
        return Slot(None, restore)
    described = current if is_array(current) else np.asarray(current)
    return Slot(current, restore, described.dtype, described.shape)
