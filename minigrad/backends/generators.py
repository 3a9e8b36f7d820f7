"""The global random generators of NumPy and Python."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class GlobalState(NamedTuple):
    """The state of both generators. NumPy's is pickled, so that states can be compared."""

    numpy: bytes
    python: Any

    @staticmethod
    def now() -> "GlobalState":
        return GlobalState(pickle.dumps(np.random.get_state(legacy=False)), random.getstate())

    def restore(self) -> None:
        np.random.set_state(pickle.loads(self.numpy))
        random.setstate(self.python)


@contextlib.contextmanager
def draws_undone() -> Iterator[None]:
    """A `with` block that restores the global generators when it ends."""
    before = GlobalState.now()
    try:
        yield
    finally:
        if GlobalState.now() != before:
            before.restore()
