"""RoI kernels on a GPU. One launch serves all the levels of a pyramid, and none reads back to the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.cuda import channels_last
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.launch import BLOCK, WARP, Source, address, parts, record
from minigrad.backends.layout import move_channels_first
from minigrad.configuration import config
from minigrad.functions.roi.geometry import FAR, Regions

WEIGHTS = Source("functions/roi/tables.cuh", "functions/roi/weights.cu", exact=True)
SEPARABLE = Source("functions/roi/tables.cuh", "functions/roi/separable.cu")
SUPPRESSION = Source("functions/roi/suppression.cu", exact=True)

# Warps that keep a large GPU busy.
_BUSY = 1 << 14
# Boxes to a word of suppression.cu.
_BITS = 64

indices_within = cupy.ElementwiseKernel(
    "T index, int64 limit",
    "int64 checked",
    """
    double value = index;
    checked = value >= 0 && value < limit && value == floor(value) ? (long long)value : -1;
    """,
    "minigrad_indices_within",
)
_levels = cupy.ElementwiseKernel(
    "float64 y1, float64 x1, float64 y2, float64 x2, float64 far, int64 shift, int64 count",
    "int64 level",
    """
    double height = max(min(y2, far) - max(y1, -far), 0.0), width = max(min(x2, far) - max(x1, -far), 0.0);
    double side = max(sqrt(height * width), 1 / far);
    level = (long long)min(max(floor(4 + log2(side / 224) + 1e-6) + shift, 0.0), count - 1.0);
    """,
    "minigrad_levels",
)


def levels_by_size(boxes: Array, shift: int, count: int) -> Array:
    return _levels(*boxes.T, FAR, shift, count)


class _Tables:
    """The weights of tables.cuh, and launches of the kernels that read them."""

    def __init__(self, regions: Regions, dtype: Any) -> None:
        count, axes, (batch, channels) = len(regions.boxes), len(regions.outsize), regions.shapes[0][:2]
        sizes = [shape[2:] for shape in regions.shapes]
        most_bins = max(regions.outsize)
        slots = max(map(max, sizes)) + 3 * most_bins
        numbers = count, batch, channels, regions.aligned, most_bins, slots, *regions.outsize
        ratios = [ratio or 0 for ratio in regions.ratios]
        self.regions = record((*numbers, *ratios, *itertools.chain(*sizes), *regions.scales))
        self.dtype, self.constants = dtype, {"AXES": axes, "LEVELS": len(sizes)}
        self.cells = [batch * math.prod(size) for size in sizes]
        self.width = 8 if channels > 4 * WARP else 4 if channels > WARP else 1
        self.runs = parts(channels, WARP * self.width)

        spans = cupy.empty((count, axes, most_bins + 1, 4), np.int32)
        self.arrays = spans, cupy.empty((count, axes, slots), sum_dtype(dtype))
        arguments = self.regions, regions.boxes, regions.images, regions.levels, *self.arrays
        WEIGHTS.launch("build_weights", sum_dtype(dtype), count * axes * WARP, *arguments, **self.constants)

    def launch(self, name: str, warps: int, indices: tuple[Array, Array], *arguments: Any) -> None:
        """`warps` for each run of channels."""
        threads, shared = warps * self.runs * WARP, (self.regions, *indices, *self.arrays)
        constants = {"reach": sum(self.cells), "WIDTH": self.width, **self.constants}
        SEPARABLE.launch(name, self.dtype, threads, *shared, *arguments, **constants)


def _tables(regions: Regions, dtype: Any) -> _Tables:
    if dtype not in regions.gpu_tables:
        regions.gpu_tables[dtype] = _Tables(regions, dtype)
    return regions.gpu_tables[dtype]


def pool(xs: Sequence[Array], regions: Regions) -> Array:
    y = cupy.empty((len(regions.boxes), *regions.outsize, xs[0].shape[1]), xs[0].dtype)
    if y.size:
        maps, warps = [channels_last(x) for x in xs], math.prod(y.shape[:-1])
        _tables(regions, y.dtype).launch("pool", warps, (regions.images, regions.levels), _pointers(maps), y)
    return move_channels_first(y)


def spread(y: Array, regions: Regions) -> list[Array]:
    # Atomics on float16 would round at every step.
    allocate = cupy.empty if config.deterministic and y.size else cupy.zeros
    maps = [allocate((n, *size, channels), sum_dtype(y.dtype)) for n, channels, *size in regions.shapes]
    if y.size:
        tables, arguments = _tables(regions, y.dtype), (channels_last(y), _pointers(maps))
        if config.deterministic:
            tables.launch("spread_by_cell", sum(tables.cells), _sorted_by_map(regions), *arguments)
        else:
            # A few large boxes need more warps each, but no more than they have cells to share.
            crew = min(max(_BUSY // len(y), 8), parts(max(tables.cells), 16))
            tables.launch("spread_by_box", len(y) * crew, (regions.images, regions.levels), *arguments, crew)
    return [move_channels_first(x.astype(y.dtype, copy=False)) for x in maps]


def _sorted_by_map(regions: Regions) -> tuple[Array, Array]:
    # A bad row sorts before all the maps or into some map. Its footprint is empty, so either is harmless.
    batch = regions.shapes[0][0]
    keys = regions.levels * batch + regions.images
    order = cupy.argsort(keys)  # CuPy's sort is stable.
    return order, cupy.searchsorted(keys[order], cupy.arange(len(regions.shapes) * batch + 1))


def _pointers(maps: list[Array]) -> Array:
    return record(map(address, maps))


def suppress(columns: Array, run_ends: Array, threshold: float) -> Array:
    count, words = len(run_ends), parts(len(run_ends), _BITS)
    kept, removed = cupy.empty(count, bool), cupy.zeros(words, np.uint64)
    for chunk in blocks.within_workspace(words, _BITS * words * 8):
        first = chunk.start * _BITS
        rows = min(chunk.stop * _BITS, count) - first
        overlaps = cupy.empty((rows, words), np.uint64)
        arguments = columns, run_ends, threshold, count, first, rows, words, overlaps
        SUPPRESSION.launch("find_overlaps", np.float64, overlaps.size, *arguments)
        SUPPRESSION.launch("keep_in_order", np.float64, BLOCK, overlaps, first, rows, words, removed, kept)
        del overlaps, arguments  # Before the next chunk's is allocated.
    return kept
