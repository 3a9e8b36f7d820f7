"""Time `minigrad.torch.roi_align` beside torchvision's on the CPU: alone, and in torchvision's Mask R-CNN.

    python -m benchmarks.bridge [--rounds 5]

Both sides run in this process and take turns. Each time is a median of forward plus backward in float32.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torchvision
from torchvision.models import detection

import minigrad.torch

from . import cases
from .steps import LAYOUTS, Step, difference, on_host, peer_step, seconds

SIDES = (minigrad.torch.roi_align, torchvision.ops.roi_align)


def op_steps(bins: int, layout: str, small: bool) -> list[Step]:
    def side(roi_align: Callable[..., Any]) -> Step:
        case = dataclasses.replace(
            cases.align(bins, small), peer=lambda x, _, __, rois: roi_align(x, rois, bins, 1, 2)
        )
        return peer_step(case, layout, torch, "cpu")

    return list(map(side, SIDES))


@contextlib.contextmanager
def patched(roi_align: Callable[..., Any]) -> Iterator[None]:
    """Make torchvision use `roi_align` for the features of the boxes and for the targets of the masks."""
    with (
        mock.patch.object(torchvision.ops.poolers, "roi_align", roi_align),
        mock.patch.object(detection.roi_heads, "roi_align", roi_align),
    ):
        yield


def model_steps(small: bool, dtype: torch.dtype = torch.float32) -> list[Step]:
    """Each side's step. It gives the five losses and all gradients, for one image with ten objects."""
    torch.manual_seed(0)
    size, options = (64, {"box_batch_size_per_image": 8}) if small else (512, {})
    model = detection.maskrcnn_resnet50_fpn(weights_backbone=None, min_size=size, **options).to(dtype)
    image, starts = torch.rand(3, size, size, dtype=dtype), torch.rand(10, 2, dtype=dtype) * size / 2
    boxes = torch.cat([starts, starts + (0.05 + 0.45 * torch.rand(10, 2)) * size], 1)
    masks = (torch.rand(10, size, size) > 0.5).to(torch.uint8)
    target = {"boxes": boxes, "labels": torch.arange(1, 11), "masks": masks}

    def step(roi_align: Callable[..., Any]) -> list[Any]:
        torch.manual_seed(0)  # So that both sides sample the same boxes.
        with patched(roi_align):
            losses = list(model([image], [target]).values())
        return [*losses, *torch.autograd.grad(sum(losses), list(model.parameters()))]

    return [functools.partial(step, side) for side in SIDES]


def row(name: str, steps: list[Step], rounds: int) -> str:
    error = difference(*(on_host(step()) for step in steps))
    square = torch.ones(256, 256)

    def milliseconds(step: Step) -> float:
        square @ square  # Leaves torch's threads spinning, as the layer before would.
        return 1000 * seconds(step)

    ours, peer = map(statistics.median, zip(*(map(milliseconds, steps) for _ in range(rounds))))
    return f"| {name} | {peer:.0f} | {ours:.0f} | {peer / ours:.2f} | {error:.0e} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="toy sizes, to try this script")
    args = parser.parse_args(argv)
    print("| Work | torchvision (ms) | Ours (ms) | torchvision / ours | Difference |\n|---|---|---|---|---|")
    for bins in (7, 14):
        for layout in LAYOUTS:
            print(row(f"RoIAlign {bins}x{bins}, {layout}", op_steps(bins, layout, args.small), args.rounds))
    print(row("Mask R-CNN step", model_steps(args.small), args.rounds))


if __name__ == "__main__":
    main()
