"""Helpers for ops and links of your own, under Chainer's names."""

from collections import abc as collections_abc  # noqa: F401  (Not public, but ChainerCV reads it here.)
from typing import Any

import numpy as np

from minigrad.compat.chainer.utils import argument, conv, type_check
from minigrad.compat.chainer.utils.conv import get_conv_outsize, get_deconv_outsize

__all__ = ["argument", "conv", "force_array", "get_conv_outsize", "get_deconv_outsize", "type_check"]


def force_array(x: Any, dtype: Any = None) -> Any:
    """`x` as an array, also where NumPy gave a scalar for a 0-d result."""
    array: Any = np.asarray(x) if np.isscalar(x) else x
    return array if dtype is None else array.astype(dtype, copy=False)
