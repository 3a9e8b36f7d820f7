"""What a `serialize` method is given."""

import copy
from collections.abc import Callable
from typing import Any, Self

from minigrad._errors import check_flags
from minigrad.links.slots import Slot, Stateful, has_own_serialize


class _Visitor:
    def __init__(
        self,
        visit: Callable[[str, Any], Any],
        visit_slots: Callable[[dict[str, Slot], bool], None],
        calls_methods: bool = True,
    ) -> None:
        """`visit_slots` is also told whether a `serialize` method asked for them.

        Without `calls_methods`, links and optimizers give their slots alone, as in the files of version 0.1.
        """
        check_flags(type(self).__name__, calls_methods=calls_methods)
        self._visit, self._visit_slots, self._calls_methods = visit, visit_slots, calls_methods
        self.path = self._slot_path = ""
        # The links, optimizers and update rules met so far, by id.
        self._owners: dict[int, Stateful] = {}
        self._entered: set[int] = set()

    def __call__(self, key: str, value: Any) -> Any:
        return self._visit(self.path + key.lstrip("/"), value)

    def __getitem__(self, key: str) -> Self:
        below = self._values_below(key)
        below._slot_path += f"{key.strip('/')}/"
        return below

    def _values_below(self, key: str) -> Self:
        """One whose values are below `key`, while parameters and optimizers' state stay where they are."""
        below = copy.copy(self)
        below.path += f"{key.strip('/')}/"
        return below

    def _take(self, owner: Stateful, slots: dict[str, Slot], is_asked: bool = True) -> None:
        self._owners[id(owner)] = owner
        self._visit_slots({self._slot_path + key: slot for key, slot in slots.items()}, is_asked)

    def _enter(self, obj: Any) -> None:
        if not hasattr(obj, "serialize"):
            return
        method = obj.serialize
        obj = getattr(method, "__self__", obj)  # A multi-node optimizer hands on that of another.
        self._entered.add(id(obj))
        if isinstance(obj, Stateful) and not self._calls_methods:
            self._take(obj, obj._slots())
            return
        method(self)
        # A method that does not call its base's must not lose the weights.
        if isinstance(obj, Stateful) and has_own_serialize(obj):
            self._owners |= {id(owner): owner for owner in obj._state_owners()}
            self._take(obj, obj._slots(), is_asked=False)


class Serializer(_Visitor):
    """`serializer(key, value)` saves an array, a number, a string or None, and returns it.

    `serializer[key]` is one for the keys below `key`.
    """

    def save(self, obj: Any) -> None:
        """Save an object that has `serialize`, as links and optimizers do. Any other has no state."""
        self._enter(obj)


class Deserializer(_Visitor):
    """Is called as a `Serializer` is, but returns the file's value. A KeyError says that it has none."""

    def load(self, obj: Any) -> None:
        """Load what `Serializer.save` saved."""
        self._enter(obj)


def visit(serializer: Serializer | Deserializer, obj: Any) -> None:
    serializer._enter(obj)


class State:
    """All that a file of `obj` would hold."""

    def __init__(self, obj: Any, calls_methods: bool = True) -> None:
        self.calls_methods = calls_methods
        # Of links and optimizers, and what `serialize` methods give besides.
        self.slots: dict[str, Slot] = {}
        self.values: dict[str, Any] = {}
        (serializer := Serializer(self._note, self._note_slots, calls_methods)).save(obj)
        self.owners = list(serializer._owners.values())
        # Whether a user's code has, or calls, the `serialize` of any of them.
        self.is_custom = any(has_own_serialize(x) or id(x) not in serializer._entered for x in self.owners)

    def keys(self) -> set[str]:
        return {*self.slots, *self.values}

    def _note(self, key: str, value: Any) -> Any:
        self.values[key] = value
        self.slots.pop(key, None)
        return value

    def _note_slots(self, slots: dict[str, Slot], is_asked: bool) -> None:
        for key, slot in slots.items():
            if is_asked or not (key in self.slots or key in self.values):
                self.slots[key] = slot
