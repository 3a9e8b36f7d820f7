"""What the detector tells its user: errors, without a traceback, and notes."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator

LISTED_PROBLEMS = 100

_gathered: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


class UserError(ValueError):
    """Something that the user can put right: a file, a folder, an image or an option."""


def note(text: str) -> None:
    """Say what was decided for the user."""
    if (notes := _gathered.get()) is None:
        print(text, file=sys.stderr, flush=True)
    else:
        notes.append(text)


@contextlib.contextmanager
def gathered_notes() -> Iterator[list[str]]:
    """This thread's notes go into the list, and are not printed."""
    notes: list[str] = []
    token = _gathered.set(notes)
    try:
        yield notes
    finally:
        _gathered.reset(token)


def report(heading: str, problems: list[str]) -> str:
    more = [f"and {len(problems) - LISTED_PROBLEMS:,} more"] if len(problems) > LISTED_PROBLEMS else []
    return "\n  ".join([heading, *problems[:LISTED_PROBLEMS], *more])


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message of one line."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
