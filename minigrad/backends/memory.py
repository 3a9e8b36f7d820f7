"""A pool of memory for large arrays on the CPU.

malloc gives large blocks back to the system, and the next step pays a page fault for every 4 kB of them. Its
settings govern the whole process, so the kernels take their results from mappings of their own instead.
"""

import bisect
import collections
import contextlib
import math
import mmap
import os
import threading
import tracemalloc
import weakref
from typing import Any

import numpy as np

from minigrad.backends.devices import Array, Shape

# The most bytes that the pool ever has, in use or not. It maps them a segment at a time.
LIMIT, SEGMENT = 256 << 20, 64 << 20
# malloc reuses smaller blocks well.
SMALLEST = 128 << 10
LINE = 64  # of the cache


class _Segment(mmap.mmap):
    """A private mapping, with the (start, stop) of each free range in order."""

    holes: list[tuple[int, int]]

    def take(self, size: int) -> int | None:
        """The start of the first free range that is long enough, which is then in use."""
        for i, (start, stop) in enumerate(self.holes):
            if start + size <= stop:
                self.holes[i : i + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        holes = self.holes
        first = end = bisect.bisect(holes, (start, stop))
        if first and holes[first - 1][1] == start:
            first, start = first - 1, holes[first - 1][0]
        if end < len(holes) and holes[end][0] == stop:
            end, stop = end + 1, holes[end][1]
        holes[first:end] = [(start, stop)]


class Pool:
    """Lends ranges of its segments as arrays. Ctrl-C can lose a range, but never lend one twice."""

    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self._lent: dict[int, tuple[weakref.ref[Array], _Segment, int, int]] = {}
        # A dying array only appends to this. A callback written in Python would swallow Ctrl-C.
        self._dead: collections.deque[weakref.ref[Array]] = collections.deque()
        self._lock = threading.Lock()

    def lend(self, count: int, dtype: np.dtype[Any]) -> Array | None:
        """A flat array, or None if there is no room."""
        if self._lock.locked():  # Perhaps by this very thread, under a signal's handler.
            return None
        size = odd_lines(count * dtype.itemsize)
        with self._lock:
            while self._dead:
                if loan := self._lent.pop(id(self._dead.popleft()), None):
                    loan[1].give_back(*loan[2:])
            for i in range(LIMIT // SEGMENT):
                if i == len(self.segments) and not self._grow():
                    break
                if (start := self.segments[i].take(size)) is not None:
                    flat: Array = np.ndarray(count, dtype, self.segments[i], start)
                    reference = weakref.ref(flat, self._dead.append)
                    self._lent[id(reference)] = reference, self.segments[i], start, start + size
                    return flat
        return None

    def _grow(self) -> bool:
        try:
            segment = _Segment(-1, SEGMENT, access=mmap.ACCESS_COPY)
        except OSError:  # The process is near a limit, under which the array alone may still fit.
            return False
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them. NumPy asks for them too.
            segment.madvise(mmap.MADV_HUGEPAGE)
        segment.holes = [(0, SEGMENT)]
        self.segments.append(segment)
        return True


pool = Pool()


def empty(shape: Shape, dtype: Any) -> Array:
    """As `numpy.empty`. The `base` of a pooled array and of all its views is a flat array of its size."""
    flat = _pooled(shape, np.dtype(dtype))
    return np.empty(shape, dtype) if flat is None else flat.reshape(shape)


def zeros(shape: Shape, dtype: Any) -> Array:
    """As `numpy.zeros`."""
    if (flat := _pooled(shape, np.dtype(dtype))) is None:
        return np.zeros(shape, dtype)
    flat.view(np.uint8).fill(0)
    return flat.reshape(shape)


def is_pooled(base: object) -> bool:
    """Whether this is the `base` of a pooled array. Like one that owns its data, it shares with no other."""
    return type(base) is np.ndarray and type(base.base) is _Segment


def _pooled(shape: Shape, dtype: np.dtype[Any]) -> Array | None:
    count = math.prod(shape)
    # tracemalloc sees only the arrays that NumPy allocates.
    fits = SMALLEST <= count * dtype.itemsize < SEGMENT - LINE and not tracemalloc.is_tracing()
    return pool.lend(count, dtype) if fits else None


def odd_lines(size: int) -> int:
    """Rounded up to an odd number of cache lines. Rows that far apart do not evict one another."""
    return (-(-size // LINE) | 1) * LINE


def _restart_in_child() -> None:
    # Another thread of the parent may have held the lock. Inherited arrays keep their segments alive.
    global pool
    pool = Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
