"""`python -m examples.mask_rcnn` is another name for the `minigrad` command."""

from minigrad.detection.command.arguments import make_parser, whole_number
from minigrad.detection.command.main import main

__all__ = ["main", "make_parser", "whole_number"]

if __name__ == "__main__":
    main()
