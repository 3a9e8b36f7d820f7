"""The measurements of gpu_report.py. They have a process apart, as a CUDA error outlasts its call.

Each job prints one line that starts with RESULT. The first error ends the process.
"""

import argparse
import dataclasses
import importlib
import json
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad
from examples.mask_rcnn.model import MaskRCNN
from examples.mask_rcnn.recipes import RECIPES
from examples.mask_rcnn.shapes import Shapes
from examples.mask_rcnn.training import train

from .gpu_cases import CASES, Case

RESULT = "result: "
TRAINING = "training"
LAYOUTS = ("NCHW", "channels-last")

Step = Callable[[], list[Any]]


def import_torch(simulate: bool) -> Any:
    """None if it cannot serve as the peer. Our own times are worth having even so."""
    try:
        importlib.import_module("torchvision")
    except (ImportError, OSError, RuntimeError):  # The last for a torchvision built for another torch.
        return None
    torch = importlib.import_module("torch")
    if not (simulate or torch.cuda.is_available()):
        return None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch


def cotangent(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def our_step(case: Case, layout: str) -> Step:
    def send(array: Any) -> Any:
        if layout == "NCHW" or array.ndim != 4:
            return minigrad.cuda.to_gpu(array)
        return minigrad.cuda.to_gpu(np.ascontiguousarray(array.transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)

    inputs, constants = [minigrad.Variable(send(x)) for x in case.inputs], [send(x) for x in case.constants]
    if not case.backward:
        return lambda: [case.ours(*constants)]
    gy = send(cotangent(case.ours(*inputs, *constants).shape))

    def step() -> list[Any]:
        y = case.ours(*inputs, *constants)
        return [v.array for v in (y, *minigrad.grad([y], inputs, [gy]))]

    return step


def peer_step(case: Case, layout: str, torch: Any, device: str) -> Step:
    def send(array: Any) -> Any:
        tensor = torch.tensor(array, device=device)
        return tensor if layout == "NCHW" or array.ndim != 4 else tensor.to(memory_format=torch.channels_last)

    inputs, constants = [send(x).requires_grad_() for x in case.inputs], [send(x) for x in case.constants]
    if not case.backward:
        return lambda: [case.peer(*constants)]
    gy = send(cotangent(tuple(case.peer(*inputs, *constants).shape)))

    def step() -> list[Any]:
        y = case.peer(*inputs, *constants)
        return [y, *torch.autograd.grad([y], inputs, [gy], allow_unused=True, materialize_grads=True)]

    return step


def milliseconds(step: Callable[[], object], repeats: int) -> float:
    """Between two CUDA events. CuPy and torch both work on the default stream, so one clock serves both."""
    cuda = minigrad.get_device("cuda").xp.cuda
    start, end = cuda.Event(), cuda.Event()
    cuda.Device().synchronize()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return cuda.get_elapsed_time(start, end) / repeats


def time_case(name: str, simulate: bool) -> dict[str, Any]:
    case, torch = CASES[name](simulate), import_torch(simulate)
    layouts = LAYOUTS if case.backward else LAYOUTS[:1]
    ours = {layout: our_step(case, layout) for layout in layouts}
    peers = {}
    if torch is not None:
        peers = {
            f"peer {layout}": peer_step(case, layout, torch, "cpu" if simulate else "cuda")
            for layout in layouts
        }
        for our, peer in zip(ours.values(), peers.values()):
            for i, (actual, tensor) in enumerate(zip(minigrad.cuda.to_cpu(our()), peer(), strict=True)):
                expected = tensor.detach().cpu().numpy()
                if actual.shape != expected.shape or not np.linalg.norm(
                    actual - expected
                ) <= case.tolerance * np.linalg.norm(expected):
                    raise AssertionError(f"result {i} differs from the peer's")

    # The sides take turns. The first round compiles and warms up, and is dropped.
    steps, (rounds, repeats) = ours | peers, (2, 1) if simulate else (8, 10)
    times = [{side: milliseconds(step, repeats) for side, step in steps.items()} for _ in range(rounds)]
    median = {side: statistics.median(each[side] for each in times[1:]) for side in steps}
    peer_time = min((median[side] for side in peers), default=None)
    return {"ours": [median[layout] for layout in layouts], "peer": peer_time, "target": case.target}


def short_training(simulate: bool) -> dict[str, Any]:
    recipe = dataclasses.replace(RECIPES["small"], steps=100, warmup=10)
    if simulate:
        recipe = dataclasses.replace(
            recipe, widths=(8,) * 4, channels=8, box_hidden=8, steps=12, warmup=1, learning_rate=0.01
        )
    np.random.seed(0)
    shapes = Shapes(1000, stream=0)
    loop = train(MaskRCNN(recipe, shapes.class_names).to_gpu(), shapes, seed=0)
    losses = [next(loop)["total"] for _ in range(recipe.steps // 2)]  # These steps compile the kernels.
    step_time = milliseconds(lambda: losses.append(next(loop)["total"]), recipe.steps // 2)
    first, last = statistics.fmean(losses[:3]), statistics.fmean(losses[-3:])
    if not last < 0.9 * first:
        raise AssertionError(f"the loss went from {first:.2f} to {last:.2f}")
    return {"text": f"loss {first:.2f} to {last:.2f} in {recipe.steps} steps of {step_time:.0f} ms"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=[TRAINING, *CASES])
    parser.add_argument("--simulate", action="store_true")
    args = parser.parse_args()
    if args.simulate:
        importlib.import_module("tests.simulator").install()
    for job in args.jobs:
        result = short_training(args.simulate) if job == TRAINING else time_case(job, args.simulate)
        print(RESULT + json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
