"""The `minigrad` command. With arguments it runs the detector, and with none it checks the install."""

import sys

from minigrad._self_check import check_install
from minigrad.detection.command import main as detector


def main(argv: list[str] | None = None) -> int:
    if arguments := sys.argv[1:] if argv is None else argv:
        detector.main(arguments)
        return 0
    return 0 if check_install() else 1


if __name__ == "__main__":
    sys.exit(main())
