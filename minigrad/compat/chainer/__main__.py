"""Runs a Chainer program on minigrad."""

import os
import runpy
import sys

from minigrad.compat.chainer import install

USAGE = "usage: python -m minigrad.compat.chainer (script.py | -m module) [arguments]"


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if sys.argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
    elif not sys.argv or not (is_module or os.path.exists(sys.argv[0])):
        sys.exit(f"{USAGE}\nThere is no file {sys.argv[0]}" if sys.argv else USAGE)
    elif is_module:
        install()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        install()
        if not sys.flags.safe_path:  # Python puts a script's folder in this place.
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
