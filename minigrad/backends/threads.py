"""The one thread pool."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, TypeVar

from minigrad._errors import bad_value

T = TypeVar("T")
Call = Callable[[], object]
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


class Board:
    """Words that are shared with compiled code, in which a helper watches for work before it sleeps."""

    JOB, TAKEN, INSIDE, WATCHING, RECALLS, YIELD, WORDS = range(7)

    def __init__(self) -> None:
        self.words = array.array("q", [0] * self.WORDS)
        self.address = self.words.buffer_info()[0]
        # It returns when no job has come for a while, or when the count of recalls is no longer its argument.
        self.watch: Callable[[Board, int], None] | None = None


class Pool:
    """`size` threads, of which the caller is one.

    Not a ThreadPoolExecutor: Ctrl-C inside its Conditions, which are written in Python, can leave them
    locked for good. A plain lock in a `with` statement and a SimpleQueue have no such moment.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._board = Board()
        self._helpers = 0
        self._hiring = threading.Lock()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def run(self, task: Callable[[T], object], items: Iterable[T], helper_scope: Scope) -> None:
        # Only `jobs` refers to the task. A call for help can linger in the queue after this returns, and
        # must not keep the task's arrays alive.
        jobs = collections.deque(functools.partial(task, item) for item in items)
        locks = [threading.Lock() for _ in range(min(self.size, len(jobs)) - 1)]
        errors: list[BaseException] = []

        def help_out(working: threading.Lock) -> None:
            with working:
                try:
                    if jobs:
                        with helper_scope():
                            _drain(jobs)
                except BaseException as error:
                    jobs.clear()
                    errors.append(error)

        try:
            for lock in locks[: self._hire(len(locks))]:
                # The copied context carries the caller's numpy.errstate.
                self._calls.put(functools.partial(contextvars.copy_context().run, help_out, lock))
                self._board.words[Board.RECALLS] += 1
            _drain(jobs)
        finally:
            # After an error or Ctrl-C, the other threads stop at the end of their block.
            jobs.clear()
            try:
                wait_for(locks)
            except BaseException:
                wait_for(locks)  # Even then, no helper outlives the op.
                raise
        if errors:
            del errors[1:]
            raise errors.pop()

    def summon(self, helpers: int, watch: Callable[[Board, int], None]) -> Board:
        """Have that many threads watch the board."""
        board = self._board
        board.watch = watch
        for _ in range(self._hire(helpers) and helpers - board.words[Board.WATCHING] - self._calls.qsize()):
            self._calls.put(bool)  # Any call will wake one.
        return board

    def _hire(self, wanted: int) -> int:
        """Start threads until there are that many. Returns how many there are."""
        # No thread starts once the interpreter is exiting. The caller then does it all.
        if self._helpers < wanted and not sys.is_finalizing():
            with self._hiring, contextlib.suppress(RuntimeError):
                while self._helpers < wanted:
                    shared = self._calls, self._board
                    threading.Thread(target=_serve, args=shared, name="minigrad", daemon=True).start()
                    self._helpers += 1
        return self._helpers


def _serve(calls: SimpleQueue[Call | None], board: Board) -> None:
    while (call := calls.get()) is not None:
        call()
        recalls = board.words[Board.RECALLS]
        if board.watch and calls.empty():
            board.watch(board, recalls)
    calls.put(None)  # The pool is gone. Tell the next thread.


def _drain(jobs: collections.deque[Any]) -> None:
    while True:
        try:
            job = jobs.popleft()
        except IndexError:
            return
        job()


def wait_for(locks: Iterable[threading.Lock]) -> None:
    for lock in locks:
        with lock:
            pass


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
