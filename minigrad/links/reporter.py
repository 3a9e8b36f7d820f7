"""Values that a model reports during its forward, for the training loop to collect."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

from minigrad.backends.settings import config
from minigrad.engine import Variable

__all__ = ["Reporter", "get_current_reporter", "report", "report_scope"]


_entered: ContextVar[tuple["Reporter", ...]] = ContextVar("minigrad.reporters", default=())


class Reporter:
    """Collects in the dict `observation` what is reported inside `with reporter:`, by that thread or task."""

    def __init__(self) -> None:
        self.observation: dict[str, Any] = {}
        # By id, as an observer need not be hashable. Holding it keeps that id from being used again.
        self._observers: dict[int, tuple[str, object]] = {}

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    @contextlib.contextmanager
    def scope(self, observation: dict[str, Any]) -> Iterator[None]:
        """As `with reporter:`, but collect in this dict."""
        before, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = before

    def add_observer(self, name: str, observer: object) -> None:
        """What `observer`, usually a link, reports as "key" will be stored as "name/key"."""
        self._observers[id(observer)] = name, observer

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, object]]) -> None:
        """`add_observer` for each `(name, observer)`, as `namedlinks` gives them, with `prefix` in front."""
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        """Store values. A Variable is stored without its graph, unless `config.keep_graph_on_report`."""
        if observer is not None and id(observer) not in self._observers:
            raise KeyError(
                f"report: the observer must be given to add_observer first, got a {type(observer).__name__}"
            )
        prefix = "" if observer is None else f"{self._observers[id(observer)][0]}/"
        for key, value in values.items():
            cut = isinstance(value, Variable) and not config.keep_graph_on_report
            self.observation[f"{prefix}{key}"] = copy.copy(value) if cut else value


def get_current_reporter() -> Reporter:
    """The reporter of the innermost `with` block of this thread or task. With none, an IndexError."""
    if not _entered.get():
        raise IndexError("there is no current Reporter: enter one first, with `with reporter:`")
    return _entered.get()[-1]


def report(values: Mapping[str, Any], observer: object = None) -> None:
    """`Reporter.report` of the current reporter. With none, do nothing."""
    if _entered.get():
        _entered.get()[-1].report(values, observer)


def report_scope(observation: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """`Reporter.scope` of the current reporter."""
    return get_current_reporter().scope(observation)
