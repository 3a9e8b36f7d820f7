"""Imports and compilations, which must not be left half done by Ctrl-C or copied half done by a fork."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_importing = threading.RLock()
# A fork waits for these, in the order in which a thread may take them.
fork_locks: list[Any] = [_importing]
_held: list[Any] = []


def run_uninterruptibly(work: Callable[[], T]) -> T:
    """`work()`, off the main thread, which alone gets signals. Ctrl-C ends the wait, and the work goes on."""
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    try:
        # Not a daemon: the interpreter must not be torn down under the compiler.
        threading.Thread(target=run, name="minigrad loading", daemon=False).start()
    except RuntimeError:  # No thread starts once the interpreter is exiting.
        return work()
    running.acquire()
    if errors:
        raise errors.pop()
    return results.pop()


def import_uninterruptibly(name: str) -> ModuleType:
    def load() -> ModuleType:
        with _importing:
            return importlib.import_module(name)

    return run_uninterruptibly(load)


def _before_fork() -> None:
    for lock in fork_locks:
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    held = _held[::-1]
    _held.clear()  # Before another thread's fork can begin.
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    # Numba needs the lock that logging's own hook takes. Ours must run first, and so be registered later.
    importlib.import_module("logging")
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
