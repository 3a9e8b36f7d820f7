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
_DEPTH = 3


def sharing_copy(root: object, links: Iterable[object], replacements: dict[Any, Any]) -> Any:
    """Copy all the `links` of `root`, with these parameters replaced. What was tied stays tied."""
    new_links = {id(link): copy.copy(link) for link in links}
    copies = new_links | {id(old): new for old, new in replacements.items()}
    for link in new_links.values():
        vars(link).update({name: _redirected(value, copies, _DEPTH) for name, value in vars(link).items()})
    return new_links[id(root)]


def _redirected(value: Any, copies: dict[int, Any], depth: int) -> Any:
    """Models also reach their layers through plain lists, and those must not lead back to the original."""
    kind = type(value)
    if id(value) in copies or not depth:
        return copies.get(id(value), value)
    if kind in (list, tuple):
        return kind([_redirected(item, copies, depth - 1) for item in value])
    if kind is dict:
        return {key: _redirected(item, copies, depth - 1) for key, item in value.items()}
    if kind is types.MethodType and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if kind is functools.partial:
        function, args, keywords = _redirected((value.func, value.args, value.keywords), copies, _DEPTH)
        return functools.partial(function, *args, **keywords)
    return value


def check_shape(op: str, path: str, target: Any, source: Any) -> None:
    """Of two Variables or arrays, as far as both have one yet."""
    wanted, given = (
        value._known_shape() if isinstance(value, Variable) else getattr(value, "shape", None)
        for value in (target, source)
    )
    if wanted is None or given is None:
        return
    if len(wanted) != len(given) or any(a != b and None not in (a, b) for a, b in zip(wanted, given)):
        raise bad_value(op, path, f"have shape {wanted}".replace("None", "any"), given)


def duplicate(value: Any, device: Device) -> Any:
    if not is_array(value) or value.dtype.kind not in "biufc":
        return copy.deepcopy(value)
    with device_scope(value):
        return device.send(value.copy())
