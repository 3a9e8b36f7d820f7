"""Values inside nested lists, tuples and dicts."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def pick(tree: Any, wanted: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The wanted leaves, and a function that builds `tree` again with others in their place.

    That function keeps none of the picked leaves alive. A container that holds none is left as it is.
    """
    picked: list[Any] = []
    build = _builder(tree, wanted, picked)
    return picked, lambda values: build(iter(values))


def _builder(tree: Any, wanted: Callable[[Any], bool], picked: list[Any]) -> Callable[[Iterator[Any]], Any]:
    if wanted(tree):
        picked.append(tree)
        return next
    count, kind = len(picked), type(tree)
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    parts = [_builder(item, wanted, picked) for item in items]
    if len(picked) == count:
        return _constant(tree)
    if not isinstance(tree, dict):
        make = getattr(kind, "_make", kind)  # A named tuple's.
        return lambda values: make([part(values) for part in parts])
    keys, empty = list(tree), copy.copy(tree)
    empty.clear()

    def build(values: Iterator[Any]) -> Any:
        filled = copy.copy(empty)
        for key, part in zip(keys, parts):
            filled[key] = part(values)
        return filled

    return build


def _constant(value: Any) -> Callable[[Iterator[Any]], Any]:
    return lambda values: value
