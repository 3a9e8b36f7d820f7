"""The command line."""

import argparse
import contextlib
import dataclasses
import io
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import minigrad

from ..errors import UserError
from ..model.network import MaskRCNN, load_model
from ..model.recipes import RECIPES
from ..training.ranks import ALONE, Ranks
from ..training.scaling import MAX_IMAGE_SIZE
from .options import FLAGS, Options

SCORES = "mask AP {mask_ap:.1f}, mask AP50 {mask_ap50:.1f}, box AP {box_ap:.1f}"


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, got {text!r}")
        return int(text)

    return parse


def number(above: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if above < float(text) <= most and math.isfinite(float(text)):
                return float(text)
        rule = f"above {above:g}" + (f" and at most {most:g}" if math.isfinite(most) else "")
        raise argparse.ArgumentTypeError(f"must be a number {rule}, got {text!r}")

    return parse


def image_size(text: str) -> int:
    return 0 if text == "0" else whole_number(32, MAX_IMAGE_SIZE)(text)


class AnchorSizes(argparse.Action):
    """Five sizes, with commas or spaces between them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        texts = " ".join(values).replace(",", " ").split()
        sizes = tuple(int(text) if text.isdecimal() else 0 for text in texts)
        if len(sizes) != 5 or sorted(sizes) != list(sizes) or not 2 <= sizes[0] <= sizes[-1] <= 4096:
            rule = "must be five rising whole numbers from 2 to 4096, one for each level of the pyramid"
            raise argparse.ArgumentError(self, f"{rule}, got {' '.join(values)!r}")
        setattr(namespace, self.dest, sizes)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "minigrad",
        description="Find, outline and count objects in images, with a Mask R-CNN trained on your labels.",
        epilog="With no command, minigrad checks its install.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train, evaluate, predict = (
        commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        for name, purpose in [
            ("train", "train a model, score it and draw its predictions"),
            ("evaluate", "score a model on labelled images"),
            ("predict", "write overlays and COCO results for any images"),
        ]
    )
    fitted = "(default: fitted to the data)"
    add = train.add_argument
    add("--data", type=Path, metavar="DIR", help="labelled images (default: generated shapes)")
    add("--out", type=Path, metavar="DIR", required=True, help="where the model, pictures and scores go")
    add("--recipe", choices=RECIPES, help="model and schedule (default: aligned with --data, else small)")
    add("--steps", type=whole_number(1, 10**9), metavar="N", help=f"training steps {fitted}")
    add(
        "--batch-size", type=whole_number(1, 1024), metavar="N", help="crops a step on each rank (default: 2)"
    )
    add("--lr", type=number(0, math.inf), dest="learning_rate", metavar="RATE", help="default: the recipe's")
    add("--image-size", type=image_size, metavar="N", help=f"longer side, or 0 not to resize {fitted}")
    add("--crop-size", type=whole_number(64, 2048), dest="crop", metavar="N", help=f"side of a crop {fitted}")
    add("--anchor-sizes", nargs="+", action=AnchorSizes, metavar="N", help=f"five, after resizing {fitted}")
    add("--seed", type=whole_number(0, 2**32 - 1), metavar="S", help="default: 0")
    add("--backbone-weights", type=Path, metavar="FILE", help="ResNet-18 as safetensors (default: download)")
    add("--checkpoint-every", type=whole_number(1, 10**9), metavar="N", help="default: 50 steps")
    add = train.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--overwrite", action="store_true", help="replace a run that --out already holds")

    for add in (evaluate.add_argument, predict.add_argument):
        add("--model", type=Path, metavar="M", required=True, help="a model file, or the folder of its run")
        add("--image-size", type=image_size, metavar="N", help="longer side, or 0 (default: the model's)")
    evaluate.add_argument("--data", type=Path, metavar="DIR", required=True, help="labelled images")
    add = predict.add_argument
    add("images", type=Path, metavar="IMAGE_OR_FOLDER")
    add("--out", type=Path, metavar="DIR", required=True, help="where the overlays and results go")
    add("--min-score", type=number(0, 1), metavar="S", default=0.5, help="of what is drawn (default: 0.5)")
    add("--overwrite", action="store_true", help="replace results that --out already holds")

    for add in (train.add_argument, evaluate.add_argument):
        add("--skip-bad", action="store_true", help="leave out images with problems, and list them")
    for add in (train.add_argument, evaluate.add_argument, predict.add_argument):
        add("--device", metavar="D", default="cpu", help="cpu (the default), cuda or cuda:N")
    return parser


def train(args: argparse.Namespace, device: Any, ranks: Ranks) -> None:
    from .run import Stopped, run

    args.chosen = {name: getattr(args, name) for name in FLAGS if getattr(args, name) is not None}
    options = Options(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Options)})
    try:
        metrics = run(options, device, ranks)
    except Stopped as stopped:
        sys.exit(128 + stopped.args[0])
    if metrics:
        print(f"{SCORES}, final loss {{final_loss:.3f}}, {{seconds_per_step:.2f}} s a step".format(**metrics))
        print(f"The model, scores and pictures are in {args.out}")


def evaluate(args: argparse.Namespace, device: Any) -> None:
    from ..data.splits import for_scoring
    from .applying import validate

    model = _model(args, device)
    dataset = for_scoring(args.data, model.class_names, model.trained_on, args.skip_bad)
    print(f"{SCORES}, on {len(dataset):,} images".format(**validate(model, dataset)))


def predict(args: argparse.Namespace, device: Any) -> None:
    from . import applying

    applying.predict(_model(args, device), args.images, args.out, args.min_score, args.overwrite)
    print(f"The overlays and detections.json are in {args.out}")


def _model(args: argparse.Namespace, device: Any) -> MaskRCNN:
    model = load_model(args.model / "model.npz" if os.path.isdir(args.model) else args.model)
    if args.image_size is not None:
        model.recipe = dataclasses.replace(model.recipe, image_size=args.image_size)
    return model.to_device(device)


def _dispatch(args: argparse.Namespace, ranks: Ranks) -> None:
    with ranks.together():
        try:
            # The ranks of one machine take a GPU each.
            own_gpu = args.device == "cuda" and ranks.size > 1
            device = minigrad.get_device(f"cuda:{ranks.intra_rank}" if own_gpu else args.device)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"--device {args.device}: {error}") from None
    try:
        if args.command == "train":
            train(args, device, ranks)
        elif ranks.rank == 0:
            (evaluate if args.command == "evaluate" else predict)(args, device)
    except ModuleNotFoundError as error:
        raise UserError(
            f'the detector needs {error.name}. In the minigrad checkout, run: pip install ".[detection]"'
        ) from None


class _Silence(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names of files and classes may hold letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    args, ranks = make_parser().parse_args(argv), ALONE
    try:
        ranks = Ranks.launched()
        # The first rank speaks for all. A traceback is printed after this block, and so is still seen.
        with contextlib.redirect_stderr(_Silence() if ranks.rank else sys.stderr):
            _dispatch(args, ranks)
    except UserError as error:
        sys.exit(1 if ranks.rank else f"error: {error}")
    except KeyboardInterrupt:
        if ranks.size > 1:
            raise  # That ends the other ranks, which may be waiting for this one.
        sys.exit(128 + signal.SIGINT)
