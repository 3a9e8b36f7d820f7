"""The commands. Each imports its own modules, so that `--help` and the check of an install need no extra."""

import argparse
import contextlib
import dataclasses
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minigrad

from ..errors import UserError, some
from ..model.network import MODEL, MaskRCNN, load_model, model_file
from ..model.pixels import BY_PERCENTILES
from ..training.ranks import ALONE, Ranks
from .arguments import make_parser
from .options import DATA_FLAGS, FLAGS, Options

SCORES = "mask AP {mask_ap:.1f}, mask AP50 {mask_ap50:.1f}, box AP {box_ap:.1f}"
COUNTS = (
    "At a score of {min_score:g}: {found:,} objects found for {labelled:,} labelled, "
    "precision {precision:.1f}, recall {recall:.1f}, F1 {f1:.1f}, count error {count_error:.1f}%"
)


def inspect(args: argparse.Namespace) -> None:
    from ..data.listing import Reading
    from . import inspecting

    reading = Reading.of(_said(args), BY_PERCENTILES)
    inspecting.inspect(_data(args), reading, args.out, args.json, args.skip_bad, args.overwrite)


def train(args: argparse.Namespace, device: Any, ranks: Ranks) -> None:
    from .run import Stopped, run

    args.chosen = {name: getattr(args, name) for name in FLAGS if getattr(args, name) is not None}
    args.said = _said(args)
    args.data = _data(args) if args.data or args.images or args.labels else None
    options = Options(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Options)})
    try:
        metrics = run(options, device, ranks)
    except Stopped as stopped:
        sys.exit(128 + stopped.args[0])
    if not metrics:
        return
    scores = "not scored" if metrics["mask_ap"] is None else SCORES
    print(f"{scores}, final loss {{final_loss:.3f}}, {{seconds_per_step:.2f}} s a step".format(**metrics))
    if metrics["mask_ap"] is not None:
        print(COUNTS.format(**metrics), metrics["note"], sep="\n")
    print(f"The model, scores and pictures are in {args.out}")


def evaluate(args: argparse.Namespace, device: Any) -> None:
    from ..data.listing import Reading
    from ..data.splits import for_scoring
    from .evaluating import FLATTERY, validate

    data, model = _data(args), _model(args, device)
    reading = Reading.of(_said(args), model.pixel_rule)
    dataset = for_scoring(data, model.class_names, model.trained_on, args.skip_bad, reading, args.test)
    scores = validate(model, dataset, scale=args.scale)
    print(f"{SCORES}, on {len(dataset):,} images".format(**scores))
    for name, own in scores["classes"].items():
        print(f"  {name}: " + ("no labelled object" if own is None else SCORES.format(**own)))
    print(COUNTS.format(**scores))
    if args.min_score is None and set(model.validated_on) & {entry.digest for entry in dataset.entries}:
        print(FLATTERY)


def predict(args: argparse.Namespace, device: Any) -> None:
    from . import predicting

    model = _model(args, device)
    predicting.predict(model, args.images, args.out, model.min_score, args.overwrite, args.scale)
    print(f"counts.csv, objects.csv and the pictures are in {args.out}")


def convert(args: argparse.Namespace) -> None:
    from ..model import converting
    from . import outputs

    file = args.out / MODEL if os.path.isdir(args.out) or not args.out.suffix else args.out
    if file.resolve() == args.weights.resolve():
        raise UserError(f"--out must be another file than the weights, got {file}")
    if not args.overwrite:
        outputs.refuse_existing(file.parent, [file.name], "--overwrite")
    model = converting.convert(args.weights, args.classes, args.min_size, args.max_size, args.eps)
    outputs.write_model(file, model)
    print(f"The model is {file}, with the classes {some(model.class_names)}")


def _model(args: argparse.Namespace, device: Any) -> MaskRCNN:
    model = load_model(model_file(args.model))
    if args.image_size is not None:
        # The user has seen to the size, and needs no hint on it.
        model.trained_sides = ()
        model.recipe = dataclasses.replace(model.recipe, image_size=args.image_size, shorter_side=0)
    model.min_score = args.min_score or model.min_score
    model.pixel_rule = model.pixel_rule._replace(channels=args.channels or model.pixel_rule.channels)
    return model.to_device(device)


def _data(args: argparse.Namespace) -> Path:
    if not args.data and not (args.images and args.labels):
        raise UserError(f"{args.command} needs --data, or both --images and --labels")
    return args.data or args.labels


def _said(args: argparse.Namespace) -> dict[str, Any]:
    """The options about the data that were given."""
    said = {name: getattr(args, name, None) for name in DATA_FLAGS}
    for name in ("images", "labels"):
        # A folder may be named from here, or from --data.
        if (path := said[name]) and args.data and not path.exists() and (args.data / path).exists():
            said[name] = args.data / path
    return {name: value for name, value in said.items() if value or (name == "validation" and value == 0)}


def _device(name: str, ranks: Ranks) -> Any:
    with ranks.together():
        try:
            # The ranks of one machine take a GPU each.
            device = minigrad.get_device(
                f"cuda:{ranks.intra_rank}" if name == "cuda" and ranks.size > 1 else name
            )
        except (ValueError, RuntimeError) as error:
            raise UserError(f"--device {name}: {error}") from None
    return device


def _dispatch(args: argparse.Namespace, ranks: Ranks) -> None:
    device = _device(getattr(args, "device", "cpu"), ranks)
    try:
        if args.command == "train":
            train(args, device, ranks)
        elif ranks.rank == 0 and args.command in ("inspect", "convert"):
            (inspect if args.command == "inspect" else convert)(args)
        elif ranks.rank == 0:
            (evaluate if args.command == "evaluate" else predict)(args, device)
    except ModuleNotFoundError as error:
        raise UserError(
            f'the detector needs {error.name}. In the minigrad checkout, run: pip install ".[detection]"'
        ) from None


class _Silence(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@contextlib.contextmanager
def _quiet_readers() -> Iterator[None]:
    """Cameras write damaged EXIF blocks around sound pictures, and microscopes damaged tags."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*EXIF", UserWarning, "PIL")
        for logger in map(logging.getLogger, ("imagecodecs", "tifffile")):
            logger.addHandler(handler := logging.NullHandler())
            stack.callback(logger.removeHandler, handler)
        yield


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names of files and classes may hold letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    args, ranks = make_parser().parse_args(argv), ALONE
    try:
        ranks = Ranks.launched()
        # The first rank speaks for all. A traceback is printed after this block, and so is still seen.
        with contextlib.redirect_stderr(_Silence() if ranks.rank else sys.stderr), _quiet_readers():
            _dispatch(args, ranks)
    except UserError as error:
        sys.exit(1 if ranks.rank else f"error: {error}")
    except KeyboardInterrupt:
        if ranks.size > 1:
            raise  # That ends the other ranks, which may be waiting for this one.
        sys.exit(128 + signal.SIGINT)
