"""The detector's messages to its user: errors that need no traceback, and notes."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator

LISTED_PROBLEMS = 100

_captured: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


class UserError(ValueError):
    """An error that the user can fix: a bad file, folder, image or option."""


def note(text: str) -> None:
    """Print a note to standard error, or add it to the list of `captured_notes`."""
    if (notes := _captured.get()) is None:
        print(text, file=sys.stderr, flush=True)
    else:
        notes.append(text)


@contextlib.contextmanager
def captured_notes() -> Iterator[list[str]]:
    """A list that collects this thread's notes, which are then not printed."""
    notes: list[str] = []
    token = _captured.set(notes)
    try:
        yield notes
    finally:
        _captured.reset(token)


def problem_list(heading: str, problems: list[str]) -> str:
    more = [f"and {len(problems) - LISTED_PROBLEMS:,} more"] if len(problems) > LISTED_PROBLEMS else []
    return "\n  ".join([heading, *problems[:LISTED_PROBLEMS], *more])


def short_list(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message of one line."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
