"""Measures that have no peer: the machine's own rates, scaling, threads, and start-up time."""

import functools
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minigrad.functions as F
from minigrad.backends import threads

from . import cases
from .steps import Step, median_seconds, our_step

ROOT = Path(__file__).parents[1]
Cells = tuple[str, str, str]


class Rates(NamedTuple):
    sgemm: float  # operations a second
    copy: float  # bytes read and written a second


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba", "torch", "torchvision")
    ]
    processor = found[1] if found else platform.machine()
    # OPENBLAS_CORETYPE can hold NumPy to an older kernel, at half the rate, while torch keeps its own.
    pools = importlib.import_module("threadpoolctl").threadpool_info()
    versions += [f"BLAS kernel {pool['architecture']}" for pool in pools if pool.get("architecture")]
    return f"{processor}, {threads.thread_count()} threads. {', '.join(versions)}"


def machine_rates() -> Rates:
    square, source = np.ones((2048, 2048), np.float32), np.ones((threads.thread_count(), 1 << 25), np.float32)
    target, rows = np.zeros_like(source), range(len(source))
    [copying] = median_seconds([lambda: threads.run(lambda i: np.copyto(target[i], source[i]), rows)])
    [multiplying] = median_seconds([lambda: square @ square])
    return Rates(2 * 2048**3 / multiplying, 2 * source.nbytes / copying)


def measures(small: bool) -> Iterator[Cells]:
    for part in (point_pooling, scaling, threading_speed, startup):
        yield from part(small)


def _point_cloud(points: int) -> tuple[Any, Any, Any]:
    """Features, points and 128 boxes of a car's size, in a street scene."""
    rng = np.random.default_rng(0)
    centres = rng.uniform([0, -40, -2], [70, 40, -1], (128, 3))
    rois = np.column_stack([centres, np.tile([4.5, 2, 1.8], (128, 1)), rng.uniform(-3, 3, 128)])
    places = rng.uniform([0, -40, -3], [70, 40, 1], (points, 3))
    return rng.standard_normal((points, 16), np.float32), places.astype(np.float32), rois


def point_pooling(small: bool) -> Iterator[Cells]:
    features, points, rois = _point_cloud(500 if small else 120_000)

    def fill_and_read() -> None:
        np.full((len(rois), 14, 14, 14, 16), 1, np.float32)
        for _ in rois:
            points.max()

    for mode in ("max", "avg"):
        pool = functools.partial(F.roi_aware_pooling_3d, features, points, rois, 14, mode=mode)
        ours, least = median_seconds([pool, fill_and_read])
        name = f"RoI-aware pooling ({mode}), over filling its output and reading its points once a box"
        yield name, f"{ours / least:.2f} ({1e3 * ours:.1f} ms)", "3"


def scaling(small: bool) -> Iterator[Cells]:
    def pooling(points: int) -> Step:
        features, *constants = _point_cloud(points)
        case = cases.Case(
            lambda x, at, rois: F.roi_aware_pooling_3d(x, at, rois, 14), print, [features], constants
        )
        return our_step(case, "NCHW", "cpu")

    def step(make: Callable[..., cases.Case], name: str) -> Callable[[int], Step]:
        return lambda n: our_step(make(small, **{name: n}), "channels-last", "cpu")

    convolution = step(cases.convolution, "batch")
    for name, make, size in [
        ("boxes in RoIAlign", step(functools.partial(cases.align, 7), "count"), 512),
        ("batch in convolution", convolution, 32),
        ("batch in batch norm", step(functools.partial(cases.norm, "batch"), "batch"), 32),
        ("points in RoI-aware pooling", pooling, 120_000),
    ]:
        size = 2 if small else size
        few, many = median_seconds([make(size), make(10 * size)], 5)
        yield f"Time for ten times the {name} ({size:,} to {10 * size:,})", f"{many / few:.1f}", "12"

    scratch, program = [], importlib.import_module("minigrad.backends.vector.program")
    for batch in (2, 20) if small else (32, 320):
        run = convolution(batch)
        vars(program._local).clear()  # The scratch memory that earlier ops have left.
        tracemalloc.start()
        results = run()
        scratch.append((tracemalloc.get_traced_memory()[1] - sum(y.array.nbytes for y in results)) / 1e6)
        tracemalloc.stop()
    yield (
        "Scratch memory of convolution at those two batches",
        "{:.0f} and {:.0f} MB".format(*scratch),
        "bounded",
    )


def threading_speed(small: bool) -> Iterator[Cells]:
    step, pool = our_step(cases.convolution(small), "channels-last", "cpu"), threads.pool

    def on(size: int) -> Callable[[], object]:
        sized_pool = threads.Pool(size)

        def run() -> None:
            threads.pool = sized_pool
            step()
            threads.pool = pool

        return run

    one, two = median_seconds([on(1), on(2)])
    yield "Speed of convolution on two threads over one", f"{one / two:.2f}", "at least 1.6"

    step = our_step(cases.mask_head(small), "channels-last", "cpu")
    [alone] = median_seconds([step])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            [shared] = median_seconds([step])
        finally:
            busy.kill()
    yield "Time of the mask head's step beside a busy process, over alone", f"{shared / alone:.2f}", "2.5"


_IMPORT = "import time, numpy; t = time.perf_counter(); import minigrad; print(time.perf_counter() - t)"
# Importing Numba is counted, as is all the time inside its compiler, which also loads from the cache.
_COMPILE = """if True:
    import dataclasses, time
    from minigrad.detection.model import inference
    from minigrad.detection.command import preparing
    from minigrad.detection.training import trainer as training
    from minigrad.detection.model.recipes import RECIPES
    started = time.perf_counter()
    from numba.core import event
    seconds = [time.perf_counter() - started]
    with event.install_timer("numba:compiler_lock", seconds.append):
        shapes, _ = preparing.open_data(None)
        recipe = dataclasses.replace(RECIPES["small"], steps=5)
        model = preparing.new_model(recipe, shapes.class_names, 0, None)
        list(training.train(model, shapes, 0))
        inference.detect(model, shapes[0].image)
    print(sum(seconds))
"""


def _run_python(code: str, **environment: str) -> float:
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment)
    )


def startup(small: bool) -> Iterator[Cells]:
    with tempfile.TemporaryDirectory() as cache:
        # With bytecode, as an installed package has, whatever this shell says of writing it.
        runs = [_run_python(_IMPORT, PYTHONPYCACHEPREFIX=cache, PYTHONDONTWRITEBYTECODE="") for _ in range(8)]
    seconds = statistics.median(runs[1:])
    yield "`import minigrad`, after NumPy", f"{1e3 * seconds:.0f} ms", "100 ms"
    if not small:
        with tempfile.TemporaryDirectory() as cache:
            first, second = (_run_python(_COMPILE, NUMBA_CACHE_DIR=cache) for _ in range(2))
        yield "Numba's compilation for the demo, the first time", f"{first:.1f} s", "30 s"
        yield "The same from its cache", f"{second:.1f} s", "2 s"
