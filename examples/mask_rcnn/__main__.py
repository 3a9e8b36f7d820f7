"""`python -m examples.mask_rcnn` is another name for the `minigrad` command."""

from minigrad.detection.command.arguments import AnchorSizes, image_size, make_parser, number, whole_number
from minigrad.detection.command.main import SCORES, evaluate, main, predict, train

__all__ = [
    "SCORES",
    "AnchorSizes",
    "evaluate",
    "image_size",
    "main",
    "make_parser",
    "number",
    "predict",
    "train",
    "whole_number",
]

if __name__ == "__main__":
    main()
