"""Matrix products on minigrad's pool, with BLAS held to one thread meanwhile.

Two pools that take turns (ours and BLAS's) each spin while the other computes, which costs more than
either gains. So every matrix product of the Numba path is cut into blocks and run from here.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from minigrad.backends import threads

T = TypeVar("T")


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _one_thread() -> contextlib.AbstractContextManager[object]:
    return _libraries().limit(limits=1)


class _SharedLimit:
    """OpenBLAS has one limit for the process, and threadpoolctl lets only the thread that set it lift it.

    So the first caller in sets it. On its way out it stops admitting others, waits for those inside, and
    lifts it.
    """

    def __init__(self) -> None:
        self.limit = contextlib.ExitStack()
        self._changed = threading.Condition()
        self._callers = 0
        self._closing = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._closing)
            if first := self._callers == 0:
                self.limit.enter_context(_one_thread())
            self._callers += 1
        try:
            # Other libraries, MKL among them, have a limit for each thread.
            with contextlib.nullcontext() if first else _one_thread():
                yield
        finally:
            with self._changed:
                self._callers -= 1
                if first:
                    self._closing = True
                    try:
                        self._changed.wait_for(lambda: self._callers == 0)
                    finally:
                        self._closing = False
                        self._changed.notify_all()
                        self.limit.close()
                else:
                    self._changed.notify_all()


_shared = _SharedLimit()


def run_products(task: Callable[[T], object], items: Iterable[T]) -> None:
    """`threads.run`, for tasks that call BLAS. They must not call this in turn."""
    with _shared.held():
        threads.run(task, items, _one_thread)


def _restart_in_child() -> None:
    # Another thread of the parent may have held the limit.
    global _shared
    _shared.limit.close()
    _shared = _SharedLimit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
