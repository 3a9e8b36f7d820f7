"""Sizes of convolutions, along one axis."""

from typing import Any

from minigrad._errors import check_flags, integers

__all__ = ["as_tuple", "get_conv_outsize", "get_deconv_outsize"]


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """The output size of a convolution with kernel `k`, stride `s`, padding `p` and dilation `d`."""
    check_flags("get_conv_outsize", cover_all=cover_all)
    return (size + 2 * p - d * (k - 1) - 1 + (s - 1 if cover_all else 0)) // s + 1


def get_deconv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """The smallest size that `get_conv_outsize` takes to `size`."""
    check_flags("get_deconv_outsize", cover_all=cover_all)
    return s * (size - 1) + d * (k - 1) + 1 - 2 * p - (s - 1 if cover_all else 0)


def as_tuple(x: Any, n: int) -> tuple[int, ...]:
    """`n` integers, from one or from a sequence of `n`."""
    return integers("as_tuple", "x", x, n, least=0)
