"""Images a second of two one-thread ranks against one, on the Mask R-CNN example's training step.

    python -m benchmarks.ranks --data DIR [--steps 10] [--rounds 2]

The model and its settings are those that `train` would choose, and every rank takes a whole batch. The two
jobs take turns, and each reports the median over the rounds of its rate after a warm-up. It needs two idle
cores.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import minigrad
from minigrad.detection.command import preparing
from minigrad.detection.command.arguments import whole_number
from minigrad.detection.command.options import Options
from minigrad.detection.errors import UserError
from minigrad.detection.model.recipes import RECIPES
from minigrad.detection.training.ranks import Ranks

WARMUP = 2
THREADS = ("MINIGRAD_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def work(args: argparse.Namespace) -> None:
    """One rank's part in a job. The first prints the job's images a second."""
    ranks = Ranks.from_environment()
    if ranks.size != args.ranks:
        raise UserError(f"mpiexec must start a job of {args.ranks} ranks, got {ranks.size}")
    options = Options(
        out=Path(),  # Nothing is written.
        data=args.data,
        recipe=args.recipe,
        seed=0,
        overrides={},
        backbone_weights=args.backbone_weights,
        checkpoint_every=None,
        skip_bad=False,
        resume=False,
        overwrite=False,
    )
    with ranks.shared_errors():
        trainer, _, _ = preparing.prepare(options, None, minigrad.get_device("cpu"), ranks)
    for _ in range(WARMUP):
        trainer.step()
    started = time.perf_counter()
    for _ in range(args.steps):
        trainer.step()
    seconds = max(ranks.all_gather(time.perf_counter() - started))
    if ranks.rank == 0:
        print(args.steps * ranks.size * trainer.model.recipe.batch_size / seconds)


def measure(size: int, argv: list[str]) -> float:
    # The mpich wheel puts it beside the interpreter, which need not be on the PATH.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise UserError("the benchmark needs mpiexec. Run pip install mpi4py mpich")
    job = subprocess.run(
        [mpiexec, "-n", str(size), sys.executable, "-m", "benchmarks.ranks", *argv, "--ranks", str(size)],
        env=os.environ | dict.fromkeys(THREADS, "1"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if job.returncode:
        raise UserError(f"the job of {size} failed:\n{job.stdout}{job.stderr}".rstrip())
    return float(job.stdout.split()[-1])


def compare(argv: list[str], rounds: int) -> None:
    rates: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(rounds):
        for size, measured in rates.items():
            measured.append(measure(size, argv))
    print("| Ranks of one thread | Images a second | Range over the rounds | Against one rank |")
    print("|---|---|---|---|")
    for size, measured in rates.items():
        rate, alone = statistics.median(measured), statistics.median(rates[1])
        print(f"| {size} | {rate:.3f} | {min(measured):.3f} to {max(measured):.3f} | {rate / alone:.2f} |")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="labelled images (default: generated shapes)")
    parser.add_argument("--recipe", choices=RECIPES, help="default: adaptive with --data, else small")
    parser.add_argument("--backbone-weights", type=Path, help="ResNet-18 as safetensors (default: download)")
    parser.add_argument("--steps", type=whole_number(1, 10**6), default=10, help="timed in each job")
    parser.add_argument("--rounds", type=whole_number(1, 1000), default=2)
    parser.add_argument("--ranks", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    try:
        if args.ranks:
            work(args)
        else:
            compare(argv, args.rounds)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
