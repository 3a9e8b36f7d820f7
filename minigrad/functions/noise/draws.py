"""Where random ops get their numbers, and how a second call of a function gets the same ones."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from minigrad.backends.generators import GlobalState, draws_undone

_source: ContextVar[Callable[[], Any]] = ContextVar("minigrad.noise", default=lambda: np.random)


def generator() -> Any:
    """NumPy's global generator, or what stands for it. An op asks once for each draw."""
    return _source.get()()


@contextlib.contextmanager
def drawing_from(source: Callable[[], Any]) -> Iterator[None]:
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


class Draws:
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
        """The values of `rewind` to try. Other threads would repeat their draws, so then it comes last."""
        if self.start is None:
            return (False,)
        others = [thread for thread in threading.enumerate() if not thread.name.startswith("minigrad")]
        return (False, True) if len(others) > 1 else (True,)

    @contextlib.contextmanager
    def repeated(self, rewind: bool) -> Iterator[None]:
        """Ops draw as they did. With `rewind`, so does all that uses a global generator."""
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
