"""One side of a comparison, in a process of its own, which works only when it is its turn."""

import concurrent.futures
import importlib
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any

import minigrad
from minigrad.backends import threads

from .cases import Case, mask_head
from .steps import Step, on_host, our_step, peer_step
from .suite import ROWS

# A turn repeats a fast step for about this long.
TURN_SECONDS = 0.5
# Lets the threads of the side before stop spinning.
PAUSE_SECONDS = 0.1

_steps: list[Step] = []
_start_bytes = [0.0]


class Side:
    """`library` is "numba", "numpy" or "torch"."""

    def __init__(self, library: str, layout: str, row: str, small: bool, data: Path | None) -> None:
        self._process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._first = self._process.submit(_set_up, library, layout, row, small, data)

    def first_results(self) -> list[Any]:
        return self._first.result()

    def warm_up(self) -> None:
        self._process.submit(_warm_up).result()

    def seconds(self, least_steps: int) -> float:
        time.sleep(PAUSE_SECONDS)
        return self._process.submit(_turn, least_steps).result()

    def peak_bytes(self) -> float:
        """The most memory that the process has had beyond its libraries. NaN but on Linux."""
        return self._process.submit(_peak).result()

    def close(self) -> None:
        self._process.shutdown()


def _set_up(library: str, layout: str, row: str, small: bool, data: Path | None) -> list[Any]:
    if library == "torch":
        torch = importlib.import_module("torch")
        torch.set_num_threads(threads.thread_count())
    else:
        minigrad.config.cpu_kernels = library

    def step_of(case: Case) -> Step:
        return peer_step(case, layout, torch, "cpu") if library == "torch" else our_step(case, layout, "cpu")

    step_of(mask_head(small=True))()  # Loads the side's libraries, whose size is no part of the work's.
    _start_bytes[0] = _memory("VmRSS")
    _steps.append(step_of(ROWS[row].build(small, data)))
    results = on_host(_steps[0]())
    return results


def _warm_up() -> None:
    # Compiling, and sending the first results, are no part of the work's memory.
    if (file := Path("/proc/self/clear_refs")).exists():
        file.write_text("5")
    _steps[0]()


def _turn(least_steps: int) -> float:
    started, count = time.perf_counter(), 0
    while count < least_steps or time.perf_counter() - started < TURN_SECONDS:
        _steps[0]()
        count += 1
    return (time.perf_counter() - started) / count


def _peak() -> float:
    return _memory("VmHWM") - _start_bytes[0]


def _memory(field: str) -> float:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * float(found[1]) if found else float("nan")
