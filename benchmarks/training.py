"""The time of a whole `minigrad train` with default settings, against torchvision's `reference` steps.

    python -m benchmarks.training --data DIR --out DIR [--seed 0]

Our side is the whole command, with reading, checkpoints and scoring. torchvision's is its steps alone, in
whichever memory layout was faster in a trial. It needs an idle machine.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

from minigrad.detection.command import preparing
from minigrad.detection.model.recipes import RECIPES

from . import torchvision_peer

WARMUP, TRIAL = 2, 10
REFERENCE = RECIPES["reference"]


def ours(data: Path, out: Path, seed: int) -> float:
    arguments = ["train", "--data", str(data), "--out", str(out), "--seed", str(seed)]
    started = time.perf_counter()
    if status := subprocess.run([sys.executable, "-m", "minigrad", *arguments]).returncode:
        sys.exit(status)
    return time.perf_counter() - started


def theirs(data: Path, seed: int, channels_last: bool, skipped: int, timed: int) -> float:
    dataset, _ = preparing.open_data(data)
    peer = torchvision_peer.build(
        preparing.new_model(REFERENCE, dataset.class_names, seed, None), channels_last
    )
    steps = torchvision_peer.train(peer, REFERENCE, dataset, seed)
    list(itertools.islice(steps, skipped))
    started = time.perf_counter()
    list(itertools.islice(steps, timed))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="labelled images")
    parser.add_argument("--out", type=Path, required=True, help="where our run goes")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    own = ours(args.data, args.out, args.seed)
    channels_last = min((False, True), key=lambda last: theirs(args.data, args.seed, last, WARMUP, TRIAL))
    peer = theirs(args.data, args.seed, channels_last, 0, REFERENCE.steps)
    layout = "channels-last" if channels_last else "contiguous"
    print(f"minigrad {own:.0f} s, torchvision {peer:.0f} s ({layout}): {own / peer:.2f} of its time")


if __name__ == "__main__":
    main()
