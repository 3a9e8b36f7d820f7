"""Copies of a tree of links that share its arrays."""

from __future__ import annotations

import copy
import functools
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minigrad.link import Link
    from minigrad.variable import Variable

# How far lists and dicts are searched for links. They may be large, or hold themselves.
_DEPTH = 3


def twin_of(root: Link, replacements: dict[Variable, Variable]) -> Any:
    """Copy every link under `root`, with these parameters replaced. What was tied stays tied."""
    links = {id(link): copy.copy(link) for link in root.links()}
    twins = links | {id(old): new for old, new in replacements.items()}
    for link in links.values():
        vars(link).update({name: _redirected(value, twins, _DEPTH) for name, value in vars(link).items()})
    return links[id(root)]


def _redirected(value: Any, twins: dict[int, Any], depth: int) -> Any:
    """Models also reach their layers through plain lists, and those must not lead back to the original."""
    kind = type(value)
    if id(value) in twins or not depth:
        return twins.get(id(value), value)
    if kind in (list, tuple):
        return kind([_redirected(item, twins, depth - 1) for item in value])
    if kind is dict:
        return {key: _redirected(item, twins, depth - 1) for key, item in value.items()}
    if kind is types.MethodType and id(value.__self__) in twins:
        return types.MethodType(value.__func__, twins[id(value.__self__)])
    if kind is functools.partial:
        function, args, keywords = _redirected((value.func, value.args, value.keywords), twins, _DEPTH)
        return functools.partial(function, *args, **keywords)
    return value
