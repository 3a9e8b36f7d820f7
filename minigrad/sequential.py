"""Layers that are called one after another."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from minigrad._errors import bad_type
from minigrad.link import ChainList, Link

__all__ = ["Sequential"]


class Sequential(ChainList):
    """A list of links and functions, each called on the result of the one before. A tuple is unpacked.

    Indexing, `len` and iteration see all the layers. Only the links are children, and they are numbered
    as Chainer numbers them, so that its files fit: the links of `Sequential(a, relu, b, relu, c)` are
    "0", "2" and "1". Use `functools.partial` and not a lambda in one that is to be pickled.
    """

    def __init__(self, *layers: Any) -> None:
        self._layers: list[Any] = []
        super().__init__(*layers)

    def forward(self, *x: Any) -> Any:
        """Call the first layer on `x`, and return the result of the last."""
        if not self._layers:
            raise RuntimeError("Sequential has no layers to call")
        h: Any = x
        for layer in self._layers:
            h = layer(*h) if isinstance(h, tuple) else layer(h)
        return h

    def insert(self, index: int, layer: Any) -> None:
        """Put a link or a function before `index`."""
        before = self._layers[:index]
        self._layers.insert(index, self._checked(layer))
        if isinstance(layer, Link):
            # Chainer counts from the first link before this one, where it means the last.
            first = next((i for i, other in enumerate(before) if isinstance(other, Link)), 0)
            self._links.insert(first + 1 if before else 0, layer)
            self._rename()

    def __setitem__(self, index: Any, layer: Any) -> None:
        index = range(len(self))[index]
        if self._checked(layer) is not self._layers[index]:
            del self[index]
            self.insert(index, layer)

    def __delitem__(self, index: int | slice) -> None:
        for layer in self._layers[index] if isinstance(index, slice) else [self._layers[index]]:
            if isinstance(layer, Link):
                self._links.remove(layer)
        del self._layers[index]
        self._rename()

    def __getitem__(self, index: int | slice) -> Any:
        return self._layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other) if isinstance(other, Sequential) else NotImplemented

    def flatten(self) -> Sequential:
        """A Sequential of the same layers, with each nested Sequential replaced by its own."""
        parts = (layer.flatten() if isinstance(layer, Sequential) else [layer] for layer in self)
        return Sequential(*(layer for part in parts for layer in part))

    def count_by_layer_type(self, type_name: str) -> int:
        """How many layers are links of this class, such as "Linear", or functions of this name."""
        return sum(_type_name(layer) == type_name for layer in self)

    def remove_by_layer_type(self, type_name: str) -> None:
        """Remove the layers that `count_by_layer_type` counts."""
        for layer in [layer for layer in self if _type_name(layer) == type_name]:
            self.remove(layer)

    def _checked(self, layer: Any) -> Any:
        if not callable(layer):
            raise bad_type("Sequential", "a layer", "be a link or a function", type(layer).__name__)
        return layer

    def _printed_children(self) -> Iterable[tuple[object, object]]:
        return enumerate(layer if isinstance(layer, Link) else _type_name(layer) for layer in self)


def _type_name(layer: Any) -> str:
    if isinstance(layer, functools.partial):
        return _type_name(layer.func)
    return getattr(layer, "__name__", type(layer).__name__)
