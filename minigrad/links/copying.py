"""Copies of a tree of links, and of the values in it."""

import copy
import functools
import types
from collections.abc import Iterable
from typing import Any

from minigrad._errors import bad_value
from minigrad.backends.devices import is_array
from minigrad.backends.placement import Device, device_scope
from minigrad.engine import Variable

# How far lists and dicts are searched for links. They may be large, or hold themselves.
_MAX_DEPTH = 3


def shallow_copy(root: object, links: Iterable[object], replacements: dict[Any, Any]) -> Any:
    """Copy all the `links` of `root`, with these parameters replaced. What was tied stays tied."""
    new_links = {id(link): copy.copy(link) for link in links}
    copies = new_links | {id(old): new for old, new in replacements.items()}
    for link in new_links.values():
        vars(link).update(
            {name: _with_copies(value, copies, _MAX_DEPTH) for name, value in vars(link).items()}
        )
    return new_links[id(root)]


def _with_copies(value: Any, copies: dict[int, Any], depth: int) -> Any:
    """`value` with each link replaced by its copy. Models also hold layers in plain lists and dicts."""
    kind = type(value)
    if id(value) in copies or not depth:
        return copies.get(id(value), value)
    if kind in (list, tuple):
        return kind([_with_copies(item, copies, depth - 1) for item in value])
    if kind is dict:
        return {key: _with_copies(item, copies, depth - 1) for key, item in value.items()}
    if kind is types.MethodType and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if kind is functools.partial:
        function, args, keywords = _with_copies((value.func, value.args, value.keywords), copies, _MAX_DEPTH)
        return functools.partial(function, *args, **keywords)
    return value


def check_shape(op: str, path: str, target: Any, source: Any) -> None:
    """Raise if the shapes of two Variables or arrays differ in a size that both know."""
    wanted, given = (
        value._known_shape() if isinstance(value, Variable) else getattr(value, "shape", None)
        for value in (target, source)
    )
    if not shapes_agree(wanted, given):
        raise bad_value(op, path, f"have shape {wanted}".replace("None", "any"), given)


def shapes_agree(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(m == n or None in (m, n) for m, n in zip(a, b))


def copy_to_device(value: Any, device: Device) -> Any:
    if not is_array(value) or value.dtype.kind not in "biufc":
        return copy.deepcopy(value)
    with device_scope(value):
        return device.send(value.copy())
