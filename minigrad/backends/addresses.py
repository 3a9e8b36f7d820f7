"""Which arrays may share memory. An array's `base` does not tell, as it may be a buffer or another view."""

import itertools
from typing import Any

import numpy as np

from minigrad.backends.devices import Array, is_writable
from minigrad.backends.layout import is_dense

_ON_HOST = {np.ndarray}
_PAIRS = [list(itertools.combinations(range(count), 2)) for count in range(5)]


def overlapping(arrays: list[Any]) -> set[int]:
    """The indexes of the arrays whose range of addresses meets that of another. None meets nothing."""
    found: set[int] = set()
    if len(arrays) <= 4 and set(map(type, arrays)) == _ON_HOST:  # Most calls. Asking for an address is slow.
        for i, j in _PAIRS[len(arrays)]:
            if arrays[i] is arrays[j] or np.may_share_memory(arrays[i], arrays[j]):
                found.update((i, j))
        return found
    furthest, end = 0, 0
    spans = [(*_addresses(array), i) for i, array in enumerate(arrays) if array is not None and array.size]
    for low, high, i in sorted(spans):
        if low < end:
            found.update((furthest, i))
        if high > end:
            furthest, end = i, high
    return found


def _addresses(array: Array) -> tuple[int, int]:
    """The address of the lowest byte, and the address past the highest."""
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    first, reaches = array.data.ptr, [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    return first + sum(r for r in reaches if r < 0), first + sum(r for r in reaches if r > 0) + array.itemsize


def is_whole(array: Array) -> bool:
    """Whether an array is writable and covers its whole buffer once, so it keeps no other memory alive."""
    is_all = array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
    return is_all and is_writable(array) and is_dense(array)
