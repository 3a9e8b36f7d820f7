"""What exists only for Chainer's programs: its module paths, older spellings, and errors for absent names."""

__all__ = ["install"]


def install() -> None:
    """Make `import chainer` give minigrad in this process, also where Chainer is installed.

    Call it before anything imports Chainer. `python -m minigrad.compat.chainer script.py` calls it and then
    runs the script.
    """
    from minigrad.compat.chainer.installing import install_as_chainer

    install_as_chainer()
