"""What the `serialize` method of an iterator, a trigger, an extension or a Trainer is given."""

import warnings
from collections.abc import Callable
from typing import Any, Self

from minigrad.links.link import Link
from minigrad.links.slots import Slot


class _Visitor:
    def __init__(self, visit: Callable[[str, Any], Any], slots: dict[str, Slot], path: str = "") -> None:
        self._visit, self._found, self.path = visit, slots, path

    def __call__(self, key: str, value: Any) -> Any:
        return self._visit(self.path + key.lstrip("/"), value)

    def __getitem__(self, key: str) -> Self:
        return type(self)(self._visit, self._found, f"{self.path}{key.strip('/')}/")


class Serializer(_Visitor):
    """`serializer(key, value)` saves an array, a number, a string or None, and returns it.

    `serializer[key]` is one for the keys below `key`.
    """

    def save(self, obj: Any) -> None:
        """Save a link, an optimizer or an object that has `serialize`. Any other has no state."""
        for link in obj.links() if isinstance(obj, Link) else ():
            if hasattr(link, "serialize"):
                message = f"{type(link).__name__}.serialize is not called. Register what it saves with "
                warnings.warn(message + "add_persistent", stacklevel=5)
        if hasattr(obj, "_slots"):
            self._found.update({self.path + key: slot for key, slot in obj._slots().items()})
        elif hasattr(obj, "serialize"):
            obj.serialize(self)


class Deserializer(_Visitor):
    """Is called as a `Serializer` is, but returns the file's value. A KeyError says that it has none."""

    def load(self, obj: Any) -> None:
        """Load what `Serializer.save` saved. Links and optimizers are filled last, once all has been read."""
        if not hasattr(obj, "_slots") and hasattr(obj, "serialize"):
            obj.serialize(self)


def visit(serializer: Serializer | Deserializer, obj: Any) -> None:
    (serializer.save if isinstance(serializer, Serializer) else serializer.load)(obj)


def state_of(obj: Any) -> tuple[dict[str, Slot], dict[str, Any]]:
    """The slots of the links and optimizers in `obj`, and the values that `serialize` methods give."""
    slots: dict[str, Slot] = {}
    values: dict[str, Any] = {}

    def note(key: str, value: Any) -> Any:
        values[key] = value
        return value

    Serializer(note, slots).save(obj)
    return slots, values
