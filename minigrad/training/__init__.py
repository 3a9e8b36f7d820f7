"""A training loop: a `Trainer` calls an updater, and then each extension whose trigger fires."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_WRITER",
    "Extension",
    "IntervalTrigger",
    "StandardUpdater",
    "Trainer",
    "extensions",
    "get_trigger",
    "make_extension",
    "triggers",
    "updaters",
]

if TYPE_CHECKING:
    from minigrad.training import extensions, triggers, updaters
    from minigrad.training.extension import (
        PRIORITY_EDITOR,
        PRIORITY_READER,
        PRIORITY_WRITER,
        Extension,
        make_extension,
    )
    from minigrad.training.trainer import Trainer
    from minigrad.training.triggers import IntervalTrigger, get_trigger
    from minigrad.training.updaters import StandardUpdater
else:

    def __getattr__(name: str) -> Any:
        """`import minigrad` loads the iterators and MPI. The rest waits until it is asked for."""
        modules = ("extension", "triggers", "updaters", "trainer", "extensions")
        if name in modules:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return next(getattr(module, name) for module in map(__getattr__, modules) if hasattr(module, name))
