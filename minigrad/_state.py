"""How links and optimizers describe their state to a serializer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

# A shape in which some sizes may be unknown.
Outline = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One saved value: an array, a number, a string, or None if there is none yet."""

    value: Any
    # Takes the array that was read, already checked. It must not fail.
    restore: Callable[[Any], None]
    # What a file must match. None accepts anything.
    dtype: np.dtype[Any] | None = None
    shape: Outline | None = None
    # For an optimizer's state, the key of its step count. A file lacks the state where that count is 0,
    # and Chainer's also where the parameter has no shape yet. `restore` then gets None.
    counter: str | None = None


def attribute_slot(owner: object, name: str) -> Slot:
    current = getattr(owner, name)

    def restore(array: Any) -> None:
        if isinstance(current, np.ndarray) and current.flags.writeable and current.dtype.kind not in "US":
            current[...] = array
        else:
            is_plain = isinstance(current, bool | int | float | str)
            setattr(owner, name, array.item() if is_plain else array)

    if current is None:
        return Slot(None, restore)
    return Slot(current, restore, np.asarray(current).dtype, np.shape(current))
