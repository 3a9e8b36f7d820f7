"""Links hold parameters, and chains hold links."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from minigrad._errors import bad_type, bad_value, one_of
from minigrad._state import Slot, attribute_slot
from minigrad.backends.devices import is_array, is_writable
from minigrad.backends.placement import CPU, Device, fill, get_device, get_gpu
from minigrad.parameter import Parameter

__all__ = ["Chain", "ChainList", "Link"]

_REGISTRIES = ("_params", "_persistent", "_children", "_links")


class Link:
    """A layer. Assign its parameters inside `with self.init_scope():`, and define `forward`."""

    name: str | None = None
    _in_scope = False
    _device = CPU

    def __init__(self) -> None:
        self._params: set[str] = set()
        self._persistent: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward")

    # An attribute and not a method, so that type checkers let each subclass choose its own arguments.
    forward: Any = _no_forward

    @contextlib.contextmanager
    def init_scope(self) -> Iterator[None]:
        """Register the parameters and links that are assigned inside the block."""
        if "_params" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}: call super().__init__() before init_scope()")
        before, self._in_scope = self._in_scope, True
        try:
            yield
        finally:
            self._in_scope = before

    def __setattr__(self, name: str, value: Any) -> None:
        registry = self._registry_for(value)
        if registry is not None and (self._in_scope or name in registry):
            self._unregister(name)
            registry.add(name)
            value.name = name
        else:
            earlier = vars(self).get(name)
            was_registered = name in (self._registry_for(earlier) or ())
            is_first = isinstance(value, Link | Parameter) and not isinstance(earlier, Link | Parameter)
            if is_first or (was_registered and value is not None):
                warnings.warn(
                    f"{type(self).__name__}.{name} will not be trained or saved: inside init_scope(), a link "
                    f"registers a Parameter and a Chain registers a link, got {type(value).__name__}"
                    + (" (to change a parameter's values, assign its .array)" if was_registered else ""),
                    stacklevel=2,
                )
            if was_registered:
                self._unregister(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._unregister(name)

    def _registry_for(self, value: Any) -> set[str] | None:
        return vars(self).get("_params") if isinstance(value, Parameter) else None

    def _unregister(self, name: str) -> None:
        for registry in ("_params", "_persistent", "_children"):
            vars(self).get(registry, set()).discard(name)

    def add_persistent(self, name: str, value: Any) -> None:
        """Add an attribute that is saved but not trained: an array, a number or a string."""
        if name in vars(self):
            raise bad_value("add_persistent", "name", "be a new attribute", repr(name))
        setattr(self, name, value)
        self._persistent.add(name)

    def _named_children(self) -> list[tuple[str, Link]]:
        return []

    def children(self) -> Iterator[Link]:
        return (child for _, child in self._named_children())

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, Link]]:
        """This link as "/", and all below it with paths such as "/head/0"."""
        if not skipself:
            yield "/", self
        for name, child in self._named_children():
            for path, link in child.namedlinks():
                yield f"/{name}{path}".rstrip("/"), link

    def links(self, skipself: bool = False) -> Iterator[Link]:
        return (link for _, link in self.namedlinks(skipself))

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Every parameter with its path, such as "/head/0/W". A tied one comes once for each path."""
        for path, link in self.namedlinks():
            for name in sorted(link._params):
                param = getattr(link, name)
                if include_uninit or param.array is not None:
                    yield f"{path.rstrip('/')}/{name}", param

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        return (param for _, param in self.namedparams(include_uninit))

    def cleargrads(self) -> None:
        for param in self.params():
            param.cleargrad()

    @property
    def device(self) -> Device:
        """Where the link was last sent."""
        return self._device

    @property
    def xp(self) -> Any:
        """numpy or cupy, as `device` says."""
        return self._device.xp

    def to_device(self, device: Any) -> Self:
        """Move all parameters and persistent arrays, in place, with their gradients and optimizer state."""
        device = get_device(device)
        for param in self.params():
            param.to_device(device)
        for link in self.links():
            link._device = device
            for name in link._persistent:
                value = getattr(link, name)
                if is_array(value) and value.dtype.kind in "biufc":  # CuPy has no strings.
                    setattr(link, name, device.send(value))
        return self

    def to_cpu(self) -> Self:
        return self.to_device(CPU)

    def to_gpu(self, device: Any = None) -> Self:
        """`to_device`, to the current GPU unless `device` names another."""
        return self.to_device(get_gpu("to_gpu", device))

    def copy(self, mode: str = "share") -> Self:
        """A copy whose parameters share these arrays ("share"), copy them ("copy") or start anew ("init").

        Tied parameters stay tied within the copy.
        """
        one_of("copy", "mode", mode, ("share", "copy", "init"))
        twin = self._sharing({}) if mode == "share" else copy.deepcopy(self)
        twin.name = None
        if mode == "init":
            # deepcopy cloned each initializer's generator, which would only repeat the next draw.
            for param, original in dict(zip(twin.params(False), self.params(False))).items():
                param.initializer = original.initializer
                param.initialize(param.shape)
        return twin

    def __copy__(self) -> Self:
        # With registries of its own, so that changing the copy's attributes leaves the original whole.
        twin = object.__new__(type(self))
        vars(twin).update({k: copy.copy(v) if k in _REGISTRIES else v for k, v in vars(self).items()})
        return twin

    def _sharing(self, twins: dict[int, Any]) -> Self:
        if id(self) not in twins:
            twin = twins[id(self)] = copy.copy(self)
            for name in self._params:
                param = getattr(self, name)
                if id(param) not in twins:
                    twins[id(param)] = copy.copy(param)
                    twins[id(param)].cleargrad()
                    twins[id(param)].update_rule = None
                vars(twin)[name] = twins[id(param)]
            twin._replace_children([child._sharing(twins) for child in self.children()])
        return twins[id(self)]

    def _replace_children(self, children: list[Link]) -> None:
        pass

    def _slots(self) -> dict[str, Slot]:
        slots = {
            path[1:]: Slot(param.array, functools.partial(_restore, param), param.dtype, param._known_shape())
            for path, param in self.namedparams()
        }
        for path, link in self.namedlinks():
            for name in sorted(link._persistent):
                slots[f"{path}/{name}".lstrip("/")] = attribute_slot(link, name, link.device)
        return slots


class Chain(Link):
    """A link that also registers the links assigned inside `init_scope`, or given by keyword."""

    def __init__(self, **links: Link) -> None:
        super().__init__()
        self._children: set[str] = set()
        with self.init_scope():
            for name, link in links.items():
                if not isinstance(link, Link):
                    raise bad_type(type(self).__name__, name, "be a Link", type(link).__name__)
                setattr(self, name, link)

    def _registry_for(self, value: Any) -> set[str] | None:
        return vars(self).get("_children") if isinstance(value, Link) else super()._registry_for(value)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(name, getattr(self, name)) for name in sorted(self._children)]

    def _replace_children(self, children: list[Link]) -> None:
        vars(self).update(zip(sorted(self._children), children))


class ChainList(Link):
    """A list of links, named by their index."""

    def __init__(self, *links: Link) -> None:
        super().__init__()
        self._links: list[Link] = []
        for link in links:
            self.append(link)

    def append(self, link: Link) -> None:
        if not isinstance(link, Link):
            raise bad_type(type(self).__name__, "a child", "be a Link", type(link).__name__)
        link.name = str(len(self._links))
        self._links.append(link)

    add_link = append

    def __getitem__(self, index: int | slice) -> Any:
        return self._links[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(str(i), link) for i, link in enumerate(self._links)]

    def _replace_children(self, children: list[Link]) -> None:
        self._links = children


def _restore(param: Parameter, array: Any) -> None:
    if param.array is None or not is_writable(param.array):
        param.array = param.device.send(np.array(array, param.dtype, order="C"))
    else:
        fill(param.array, array)
