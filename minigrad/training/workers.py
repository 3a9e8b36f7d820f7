"""Threads or processes that read examples. Whatever goes wrong with one ends in the future of its task."""

import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from minigrad import dataset as reading
from minigrad.backends import threads
from minigrad.training.seeding import Seeder, find_generators

# The seed of an example, whose low 32 bits count the examples before it, and its index.
Request = tuple[int, int]
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class Workers:
    """Each is a thread that lets Python exit. It reads, or has a process of its own do so."""

    def __init__(self, dataset: Any, count: int, in_processes: bool) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._count, self._processes = count, list[Any]()
        self.dataset, self._pid = dataset, os.getpid()
        # Whether the first example since the iterator's reset drew random numbers in a process.
        self.first_has_drawn = False
        # Found here, as the search writes to every object, which a forked process would then have to copy.
        is_inherited = in_processes and START_METHOD == "fork" and not gc.get_freeze_count()
        self._generators = find_generators() if is_inherited else None
        read_here = functools.partial(_read, dataset)
        # Every process is forked before any of the threads is there.
        for read in [self._start_process(dataset) if in_processes else read_here for _ in range(count)]:
            threading.Thread(target=_work, args=(self._tasks, read), daemon=True).start()

    def submit(self, requests: list[Request]) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        self._tasks.put((future, requests))
        return future

    def are_ours(self) -> bool:
        """False in a forked copy, which has none of the threads."""
        return self._pid == os.getpid()

    def close(self) -> None:
        if not self.are_ours():
            return
        for _ in range(self._count):
            self._tasks.put(None)
        for process in self._processes:
            process.kill()
            process.join()

    def _start_process(self, dataset: Any) -> Callable[[list[Request]], list[Any]]:
        context: Any = multiprocessing.get_context(START_METHOD)
        ours, theirs = context.Pipe()
        # Not as an argument of a spawned process: if that died while starting, `start` would wait for ever.
        inherited, unsent = (dataset, []) if START_METHOD == "fork" else (None, [dataset])
        process = context.Process(
            target=_serve, args=(inherited, self._generators, threads.pool.size, theirs, ours), daemon=True
        )
        with theirs:  # Each end is open in one process, so the other learns of that one's death.
            process.start()
        self._processes.append(process)

        def read(requests: list[Request]) -> list[Any]:
            try:
                if unsent:
                    ours.send(dataset)
                    unsent.clear()
                ours.send(requests)
                examples, pickled, report = ours.recv()
            except (EOFError, OSError):
                indexes = [index for _, index in requests]
                raise RuntimeError(f"MultiprocessIterator: a worker died while it read {indexes}") from None
            if report is None:
                for (seed, _), (_, has_drawn) in zip(requests, examples):
                    if _is_first(seed):
                        self.first_has_drawn = has_drawn
                return [example for example, _ in examples]
            error = RuntimeError("MultiprocessIterator: a worker raised an error that cannot be pickled")
            with contextlib.suppress(Exception):
                error = pickle.loads(pickled)
            error.add_note(f"In the worker:\n{report}")
            raise error

        return read


def _read(dataset: Any, requests: list[Request]) -> list[Any]:
    return [reading.read(dataset, index) for _, index in requests]


def _is_first(seed: int) -> bool:
    return seed % 2**32 == 0


def _work(tasks: queue.SimpleQueue[Any], read: Callable[[list[Request]], list[Any]]) -> None:
    for future, requests in iter(tasks.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(read(requests))
            except BaseException as error:
                future.set_exception(error)


def _serve(dataset: Any, generators: list[Any] | None, cores: int, connection: Any, other_end: Any) -> None:
    other_end.close()
    threads.pool = threads.Pool(cores)  # Under MPI, this rank's share.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which ends the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Not the handler of the program that forked.
    with contextlib.suppress(EOFError, OSError):
        seeder = Seeder(connection.recv() if dataset is None else dataset, generators)
        while requests := connection.recv():
            try:
                examples = [seeder.read(seed, index, _is_first(seed)) for seed, index in requests]
                connection.send((examples, None, None))
            except Exception as error:
                pickled = None
                with contextlib.suppress(Exception):
                    pickled = pickle.dumps(error)
                connection.send((None, pickled, traceback.format_exc()))
