"""The command line."""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import minigrad

from .errors import UserError
from .recipes import RECIPES


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, got {text!r}")
        return int(text)

    return parse


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description="Mask R-CNN on minigrad.")
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train", help="train a model, score it and draw its predictions", allow_abbrev=False
    )
    add = train.add_argument
    add("--data", type=Path, metavar="DIR", help="a COCO-format folder (default: generated shapes)")
    add("--out", type=Path, metavar="DIR", required=True, help="where the model, pictures and scores go")
    add("--recipe", choices=RECIPES, help="model and schedule (default: reference with --data, else small)")
    add("--steps", type=whole_number(1, 10**9), metavar="N", help="training steps (default: the recipe's)")
    add("--seed", type=whole_number(0, 2**32 - 1), metavar="S", default=0, help="default: 0")
    add("--device", metavar="D", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--backbone-weights", type=Path, metavar="FILE", help="ResNet-18 as safetensors (default: download)")
    add("--overwrite", action="store_true", help="replace a run that --out already holds")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    try:
        device = minigrad.get_device(args.device)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"error: --device {args.device}: {error}")
    try:
        from .run import run
    except ModuleNotFoundError as error:
        sys.exit(
            f'error: the example needs {error.name}. In the minigrad checkout, run: pip install ".[examples]"'
        )

    recipe = RECIPES[args.recipe or ("reference" if args.data else "small")]
    recipe = dataclasses.replace(recipe, steps=args.steps or recipe.steps)
    try:
        metrics = run(recipe, args.data, args.out, args.seed, args.backbone_weights, args.overwrite, device)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(
        "mask AP {mask_ap:.1f}, mask AP50 {mask_ap50:.1f}, box AP {box_ap:.1f}, "
        "final loss {final_loss:.3f}, {seconds_per_step:.2f} s a step".format(**metrics)
    )
    print(f"The model, scores and pictures are in {args.out}")


if __name__ == "__main__":
    main()
