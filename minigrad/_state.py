"""How links and optimizers describe their state to a serializer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Slot:
    """One saved value: an array, a number, a string, or None if there is none yet."""

    value: Any
    # Takes the array that was read, already checked against `value`. It must not fail.
    restore: Callable[[Any], None]
    # The key of a step count. Where the file has that as 0, this slot had no value, and gets None.
    counter: str | None = None
    # Stands in for `value`, when that is None, to check what is read.
    like: Any = None
    # Its parameter has no shape yet. Chainer counts steps for such a one, yet stores no state.
    lazy: bool = False


def attribute_slot(owner: object, name: str) -> Slot:
    current = getattr(owner, name)

    def restore(array: Any) -> None:
        if isinstance(current, np.ndarray) and current.flags.writeable and current.dtype.kind not in "US":
            current[...] = array
        else:
            is_plain = isinstance(current, bool | int | float | str)
            setattr(owner, name, array.item() if is_plain else array)

    return Slot(current, restore)
