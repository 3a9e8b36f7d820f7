"""Digests that show whether two calls of a function computed the same, without keeping their arrays."""

import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.devices import Array, array_module, is_array, is_cuda
from minigrad.backends.layout import memory_order
from minigrad.backends.placement import device_of, device_scope
from minigrad.backends.settings import config

# Bytes. The number of words is odd, so that the same change to all of them does not cancel.
_ROW = 509 * 8


class MutableDigest(NamedTuple):
    """The digest of an object that ops may update. It is compared only if the objects differ."""

    reference: weakref.ref[Any]
    digest: Any


def digest(value: Any) -> Any:
    """A small summary of a plain value or an array. For an array on a GPU, it stays on the GPU."""
    if is_cuda(value):
        return _device_digest(value) if config.check_values else None
    if is_array(value) and value.dtype.kind in "biufc":
        return value.shape, value.dtype, _checksum(np.ascontiguousarray(value.transpose(memory_order(value))))
    is_plain = isinstance(value, int | float | str | slice | np.generic | np.dtype)
    return repr(value) if is_plain else type(value)


def _checksum(array: Array) -> int:
    """A CRC. For a large array it is of the row and column sums of its bits, which is ten times as fast."""
    if array.nbytes < 16 * _ROW:
        return zlib.crc32(array.data)
    data, whole = array.reshape(-1).view(np.uint8), array.nbytes // _ROW * _ROW
    words = data[:whole].view(np.uint64).reshape(-1, _ROW // 8)
    return zlib.crc32(words.sum(0).tobytes() + words.sum(1).tobytes() + data[whole:].tobytes())


def _device_digest(array: Array) -> Array:
    """A sum with a weight for each element. Its order is fixed, so equal arrays give equal bits."""
    xp = array_module(array)
    with device_scope(array):
        values = array.astype(np.float64, order="C").reshape(-1)
        values = xp.where(xp.isfinite(values), values, (values > 0) - 0.375 * (values < 0) + 0.625)
        return (values * xp.sin(xp.arange(values.size, dtype=np.float64) + 1)).sum()


def are_equal(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether two lists of digests are equal. It reads one number from each GPU that they are on."""
    first, second, agreed = list(first), list(second), dict[Any, Any]()
    if len(first) != len(second):
        return False
    for a, b in zip(first, second):
        if isinstance(a, MutableDigest) and isinstance(b, MutableDigest):
            if a.reference() is b.reference() is not None:
                continue
            a, b = a.digest, b.digest
        if not (is_cuda(a) or is_cuda(b)):
            if a != b:
                return False
        elif device_of(a) != device_of(b):
            return False
        else:
            with device_scope(a):
                agreed[device_of(a)] = (a == b) & agreed.get(device_of(a), True)
    return all(agreed.values())
