"""Matrix products on minigrad's thread pool, with BLAS limited to one thread while they run.

If our pool and BLAS's both ran, each would spin while the other computes, which costs more than either gains.
So every matrix product of the Numba path is cut into blocks and run from here.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from minigrad.backends import threads
from minigrad.backends.interrupts import fork_locks

T = TypeVar("T")

# threadpoolctl takes a lock to set or remove a limit, which a child forked meanwhile would never get.
_limiting = threading.RLock()
fork_locks.append(_limiting)


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _OneThread:
    def __enter__(self) -> None:
        with _limiting:
            self._limit = _libraries().limit(limits=1)

    def __exit__(self, *error: object) -> None:
        with _limiting:
            self._limit.__exit__(*error)


class _SharedLimit:
    """One limit on BLAS's threads, shared by all callers.

    OpenBLAS has one limit for the process, and threadpoolctl lets only the thread that set it remove it. So
    the first caller sets it. When it is done, it blocks new callers, waits for the others, and removes it.
    """

    def __init__(self) -> None:
        self.limit = contextlib.ExitStack()
        # Plain locks, for the reason given at threads.Pool.
        self._lock = threading.Lock()
        self._callers: list[threading.Lock] = []  # each held while its caller computes

    def run(self, task: Callable[[T], object], items: Iterable[T]) -> None:
        working = threading.Lock()
        try:
            with working:
                with self._lock:
                    self._callers.append(working)
                    if first := self._callers[0] is working:
                        self.limit.enter_context(_OneThread())
                # Other libraries, MKL among them, have a limit for each thread.
                with contextlib.nullcontext() if first else _OneThread():
                    threads.run(task, items, _OneThread)
        finally:
            try:
                self._leave(working)
            except BaseException:
                self._leave(working)  # After Ctrl-C in the first attempt.
                raise

    def _leave(self, working: threading.Lock) -> None:
        if self._callers[:1] == [working]:
            with self._lock:
                threads.wait_for(self._callers)
                self.limit.close()
                self._callers.clear()


_shared = _SharedLimit()


def run_products(task: Callable[[T], object], items: Iterable[T]) -> None:
    """`threads.run`, for tasks that call BLAS. The tasks must not call this function."""
    _shared.run(task, items)


def _restart_in_child() -> None:
    # Another thread of the parent may have held the limit.
    global _shared
    _shared.limit.close()
    _shared = _SharedLimit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
