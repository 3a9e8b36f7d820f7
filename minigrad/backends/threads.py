"""The one thread pool."""

import collections
import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from minigrad._errors import bad_value

T = TypeVar("T")
Scope = Callable[[], contextlib.AbstractContextManager[object]]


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


class Pool:
    """`size` threads, of which the caller is one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="minigrad")

    def run(self, task: Callable[[T], object], items: Iterable[T], helper_scope: Scope) -> None:
        # Only the queue refers to the task. A helper can linger in the executor after this call, and
        # must not keep the task's arrays alive.
        queue = collections.deque(functools.partial(task, item) for item in items)

        def drain() -> None:
            try:
                while True:
                    try:
                        job = queue.popleft()
                    except IndexError:
                        return
                    job()
            finally:
                # After an error or Ctrl-C, the other threads stop at the end of their block.
                queue.clear()

        def help_out() -> None:
            with helper_scope():
                drain()

        helpers = []
        try:
            # The executor refuses work once the interpreter is exiting. The caller then does it all.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(self.size, len(queue)) - 1):
                    # The copied context carries the caller's numpy.errstate.
                    helpers.append(self._executor.submit(contextvars.copy_context().run, help_out))
            drain()
        finally:
            queue.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            if started:
                wait(started)
        for helper in started:
            helper.result()


pool = Pool(thread_count())


def run(
    task: Callable[[T], object], items: Iterable[T], helper_scope: Scope = contextlib.nullcontext
) -> None:
    """Call `task` on every item, in any order and on any thread, and wait for all.

    Threads other than the caller's work inside `helper_scope()`.
    """
    pool.run(task, items, helper_scope)


def _restart_in_child() -> None:
    # A forked child inherits the pool's bookkeeping but none of its threads.
    global pool
    pool = Pool(thread_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
