"""The one thread pool. BLAS is held to one thread while it works.

Two pools that take turns (ours and BLAS's) each spin while the other computes, which costs more
than either gains. So every large matrix product of the Numba path is cut into blocks and run here.
"""

import collections
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from minigrad._errors import bad_value

T = TypeVar("T")


def thread_count() -> int:
    """MINIGRAD_NUM_THREADS, else OMP_NUM_THREADS, else the number of CPUs this process may use."""
    if own := os.environ.get("MINIGRAD_NUM_THREADS"):
        if not own.strip().isdecimal() or int(own) < 1:
            raise bad_value("minigrad", "MINIGRAD_NUM_THREADS", "be a positive integer", repr(own))
        return int(own)
    # OpenMP allows a list, one count for each level of nesting.
    shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if shared.isdecimal() and int(shared) > 0:
        return int(shared)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class Pool:
    """`size` threads, of which the caller is one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="minigrad")
        self._lock = threading.Lock()
        self._callers = 0
        self._blas_limit: Any = None

    def run(self, task: Callable[[T], object], items: Iterable[T]) -> None:
        queue = collections.deque(items)

        def drain() -> None:
            try:
                while True:
                    try:
                        item = queue.popleft()
                    except IndexError:
                        return
                    task(item)
            finally:
                # After an error or Ctrl-C, the other threads stop at the end of their block.
                queue.clear()

        with self._serial_blas():
            helpers = []
            try:
                # The executor refuses work once the interpreter is exiting. The caller then does it all.
                with contextlib.suppress(RuntimeError):
                    for _ in range(min(self.size, len(queue)) - 1):
                        # The copied context carries the caller's numpy.errstate.
                        helpers.append(self._executor.submit(contextvars.copy_context().run, drain))
                drain()
            finally:
                queue.clear()
                started = [helper for helper in helpers if not helper.cancel()]
                if started:
                    wait(started)
            for helper in started:
                helper.result()

    @contextlib.contextmanager
    def _serial_blas(self) -> Iterator[None]:
        # The limit is process-wide: the first caller in sets it, and the last one out lifts it.
        with self._lock:
            if self._callers == 0:
                self._blas_limit = _blas().limit(limits=1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if self._callers == 0:
                    self.release_blas()

    def release_blas(self) -> None:
        if self._blas_limit is not None:
            self._blas_limit.restore_original_limits()
            self._blas_limit = None


pool = Pool(thread_count())


def run(task: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `task` on every item, in any order and on any thread, and wait for all."""
    pool.run(task, items)


def _restart_in_child() -> None:
    # A forked child inherits the pool's bookkeeping but none of its threads.
    global pool
    pool.release_blas()
    pool = Pool(thread_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
