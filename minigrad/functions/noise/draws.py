"""The generator of the random ops, and the replay of its draws in a second call of a function."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from minigrad.backends.generators import GlobalState, draws_undone
from minigrad.functions._context import assigned

_source: ContextVar[Callable[[], Any]] = ContextVar("minigrad.noise", default=lambda: np.random)
# A context manager that replaces the function behind `generator`.
drawing_from = functools.partial(assigned, _source)


def generator() -> Any:
    """NumPy's global generator, or its replacement. An op calls this once for each draw."""
    return _source.get()()


class RandomStates:
    """The states of the generators during one call of a function."""

    def __init__(self) -> None:
        # Before each draw of an op. A link that initializes itself draws between those, and only once.
        self.states: list[Any] = []
        # The global generators at the start, if the call moved them.
        self.start: GlobalState | None = None

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        outer, start = _source.get(), GlobalState.now()

        def recording() -> Any:
            source = outer()
            self.states.append(source.get_state())
            return source

        with drawing_from(recording):
            yield
        if GlobalState.now() != start:
            self.start = start

    def rewinds(self) -> tuple[bool, ...]:
        """The values of `rewind` to try. With other threads True is last, as they would repeat draws."""
        if self.start is None:
            return (False,)
        others = [thread for thread in threading.enumerate() if not thread.name.startswith("minigrad")]
        return (False, True) if len(others) > 1 else (True,)

    @contextlib.contextmanager
    def repeated(self, rewind: bool) -> Iterator[None]:
        """Make the ops repeat their draws. With `rewind`, all users of a global generator repeat theirs."""
        remaining = iter(self.states)

        def repeating() -> Any:
            source: Any = np.random if rewind else np.random.RandomState(0)
            if (state := next(remaining, None)) is not None:
                source.set_state(state)
            return source

        with draws_undone() if rewind else contextlib.nullcontext(), drawing_from(repeating):
            if rewind and self.start:
                self.start.restore()
            yield
