"""What the command line tells its user: errors, without a traceback, and notes."""

import sys
from collections.abc import Iterable

LISTED_PROBLEMS = 100


class UserError(Exception):
    """Something that the user can put right: a file, a folder or an option."""


def note(text: str) -> None:
    """Say what was decided for the user."""
    print(text, file=sys.stderr, flush=True)


def report(heading: str, problems: list[str]) -> str:
    more = [f"and {len(problems) - LISTED_PROBLEMS:,} more"] if len(problems) > LISTED_PROBLEMS else []
    return "\n  ".join([heading, *problems[:LISTED_PROBLEMS], *more])


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message of one line."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
