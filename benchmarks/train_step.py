"""Time the reference recipe's training step beside torchvision's.

    python -m benchmarks.train_step --data DIR [--steps 20] [--rounds 3]

Every side starts from the same weights and sees the same crops, in a process of its own. The sides take
turns, and each reports the median over the rounds of its mean step after a warm-up.
"""

import argparse
import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
from pathlib import Path

import minigrad
from examples.mask_rcnn import run, training
from examples.mask_rcnn.recipes import RECIPES

SIDES = ("minigrad, Numba", "minigrad, NumPy only", "torchvision, contiguous", "torchvision, channels-last")
WARMUP = 3


@dataclasses.dataclass
class Result:
    seconds: float
    gigabytes: float
    first_loss: float


def measure(side: str, data: Path, steps: int) -> Result:
    dataset, _ = run.open_data(data)
    model = run.new_model(RECIPES["reference"], dataset.class_names, 0, None)
    if side.startswith("minigrad"):
        minigrad.config.cpu_kernels = "numba" if side.endswith("Numba") else "numpy"
        loop = training.train(model, dataset, 0)
    else:
        from . import torchvision_peer as peer

        loop = peer.train(peer.build(model, side.endswith("channels-last")), model.recipe, dataset, 0)
    del model
    first, *_ = [next(loop) for _ in range(WARMUP)]
    started = time.perf_counter()
    for _ in range(steps):
        next(loop)
    seconds = (time.perf_counter() - started) / steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(seconds, peak / 1e9, first["total"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a COCO-format folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    results: dict[str, list[Result]] = {side: [] for side in SIDES}
    for _ in range(args.rounds):
        for side in SIDES:
            with multiprocessing.get_context("spawn").Pool(1) as process:
                results[side].append(process.apply(measure, (side, args.data, args.steps)))

    seconds = {side: statistics.median(result.seconds for result in results[side]) for side in SIDES}
    best_peer = min(seconds[side] for side in SIDES if side.startswith("torchvision"))
    print("| Side | Seconds a step | Best torchvision time / this | Peak memory (GB) | First loss |")
    print("|---|---|---|---|---|")
    for side in SIDES:
        memory, loss = max(result.gigabytes for result in results[side]), results[side][0].first_loss
        print(
            f"| {side} | {seconds[side]:.2f} | {best_peer / seconds[side]:.2f} | {memory:.2f} | {loss:.2f} |"
        )


if __name__ == "__main__":
    main()
