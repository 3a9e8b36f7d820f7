"""How links and optimizers describe their state to a serializer."""

import dataclasses
from collections.abc import Callable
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
    # For an optimizer's state, the key of its step count. A file may lack the state where that count is 0,
    # and Chainer's also where the parameter `awaits_shape`. `restore` then gets None.
    counter: str | None = None
    awaits_shape: bool = False
    # Whether a value of None is saved, as Chainer's object entry, or left out.
    marks_none: bool = True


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
