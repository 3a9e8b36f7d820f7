"""Sums on a GPU. CuPy's own give a sum with few results too few threads, and read across strides."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import BLOCK, WARP, Source, parts
from minigrad.backends.layout import inverse_permutation, memory_order

SUMS = Source("backends/arrays/sums.cu")

# The values that a thread adds up, unless there are enough results to keep a GPU busy with this many threads.
WALK, BUSY = 32, 1 << 17


class _Pass(NamedTuple):
    """The arguments of sums.cu."""

    outer: int
    length: int
    inner: int
    chunks: int
    depth: int
    lanes: int

    @property
    def threads(self) -> int:
        return self.outer * self.chunks * parts(self.inner, self.lanes) * self.depth * self.lanes


def total(x: Array, axes: tuple[int, ...], dtype: Any) -> Array:
    if not axes:
        return x.astype(dtype, order="C")
    order = memory_order(x)
    ordered = x.transpose(order)
    if not (x.size and x.dtype.kind == "f" and ordered.flags.c_contiguous):
        return x.sum(axes, "float64", cupy.empty([n for a, n in enumerate(x.shape) if a not in axes], dtype))

    passes, sums = _passes(ordered.shape, tuple([a in axes for a in order]), WALK), ordered
    for step in passes:
        narrow = step is passes[-1] and dtype == x.dtype
        out = cupy.empty(step.outer * step.chunks * step.inner, x.dtype if narrow else np.float64)
        inputs = (sums, None) if sums is ordered else (None, sums)
        outputs = (out, None) if narrow else (None, out)
        SUMS.launch("sum_middle_axis", x.dtype, step.threads, *inputs, *outputs, *step)
        sums = out
    kept = [a for a in order if a not in axes]
    if kept != sorted(kept):
        sums = sums.reshape([x.shape[a] for a in kept]).transpose(inverse_permutation(kept))
    return sums.astype(dtype, order="C", copy=False)


@functools.lru_cache(maxsize=1024)
def _passes(shape: Shape, is_summed: tuple[bool, ...], walk: int) -> list[_Pass]:
    """One or more for each run of summed axes, the innermost run first."""
    axes = [(summed, n) for summed, n in zip(is_summed, shape) if n > 1]
    runs = [(summed, math.prod(n for _, n in run)) for summed, run in itertools.groupby(axes, lambda a: a[0])]
    passes, outer, inner = [], math.prod(shape), 1
    for summed, length in reversed(runs):
        outer //= length
        if not summed:
            inner *= length
        while summed and length > 1:
            lanes = min(_power_of_two(inner), WARP)
            depth = min(_power_of_two(parts(length, 4)), BLOCK // lanes)
            chunks = min(parts(length, depth * walk), parts(BUSY, outer * inner * depth))
            chunks = chunks if chunks > 4 else 1  # A second launch costs more than a few times the walk.
            passes.append(_Pass(outer, length, inner, chunks, depth, lanes))
            length = chunks
    return passes or [_Pass(1, 1, inner, 1, 1, 1)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
