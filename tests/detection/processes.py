"""The command in child processes, which can be made to wait at a step so that no test races them."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
TINY = {"widths": (8, 8, 16, 16), "channels": 8, "box_hidden": 16, "crop": 64, "warmup": 3, "steps": 2}
TIMEOUT = 600

# At the step given, the process leaves its id in the folder given, and waits for a file named "go".
_PROGRAM = f"""
import dataclasses, os, pathlib, sys, time
from minigrad.detection.command import main
from minigrad.detection.model import recipes
from minigrad.detection.training import trainer as training

recipes.RECIPES["small"] = dataclasses.replace(recipes.RECIPES["small"], **{TINY})
folder, pause, rate = pathlib.Path(sys.argv[1]), int(sys.argv[2]), training.learning_rate
if "PMI_RANK" in os.environ:
    os.chdir(folder / f"rank{{os.environ['PMI_RANK']}}")

def learning_rate(recipe, step):
    if step + 1 == pause:
        (folder / f"{{os.getpid()}}.pid").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
    return rate(recipe, step)

training.learning_rate = learning_rate
main.main(sys.argv[3:])
"""


@contextlib.contextmanager
def started(args, folder, pause=0, launcher=()):
    program = [*launcher, sys.executable, "-c", _PROGRAM, folder, pause, *args]
    environment = os.environ | {"MINIGRAD_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        list(map(str, program)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            yield child
        finally:
            (folder / "go").touch()
            child.terminate()


def waiting(child, folder, count=1):
    """The process ids, once `count` of them have reached the pause."""
    deadline = time.monotonic() + TIMEOUT
    while len(files := list(folder.glob("*.pid"))) < count:
        assert child.poll() is None, child.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return sorted(int(file.stem) for file in files)


def ended(child):
    """The exit status and the output."""
    output, _ = child.communicate(timeout=TIMEOUT)
    return child.returncode, output


def assert_same_run(first, second):
    for name in ("model.npz", "detections.json", "loss.png"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
    with np.load(first / "checkpoint.npz") as a, np.load(second / "checkpoint.npz") as b:
        assert a["optimizer.npz"] == b["optimizer.npz"]
