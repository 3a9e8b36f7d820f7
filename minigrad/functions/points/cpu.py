"""Which points are in which voxel, in NumPy."""

import itertools

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.devices import Array, Shape


def find_members(frames: Array, ranges: Array, columns: Array, grid: Shape) -> tuple[Array, Array]:
    """The flat voxel and the point of each member. Those of one voxel come in order.

    `columns` is (3, P), of which box r tries those from `ranges[0, r]` to `ranges[1, r]`.
    """
    voxels, members = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for box, ((cx, cy, floor, sx, sy, sz, cos, sin), (first, end)) in enumerate(zip(frames, ranges.T)):
        with np.errstate(invalid="ignore", over="ignore"):
            # Most points are far away, and one test rejects those.
            near = first + np.flatnonzero(np.abs(columns[0, first:end] - cx) < sx + sy)
            dx, dy, z = columns[0, near] - cx, columns[1, near] - cy, columns[2, near]
            u, v = dx * cos + dy * sin, dy * cos - dx * sin
            inside = (np.abs(u) < sx / 2) & (np.abs(v) < sy / 2) & (z >= floor) & (z <= floor + sz)
            voxel = np.full(inside.sum(), box)
            for offset, side, n in zip((u + sx / 2, v + sy / 2, z - floor), (sx, sy, sz), grid):
                voxel = voxel * n + _voxel_indices(offset[inside], side, n)
        voxels.append(voxel)
        members.append(near[inside])
    return np.concatenate(voxels), np.concatenate(members)


def _voxel_indices(offsets: Array, side: float, count: int) -> Array:
    slots = np.floor(offsets / side * count)
    # A quotient that is whole may have been rounded down. The two products are then equal.
    slots += (slots + 1) * side - offsets * count <= 0
    return np.fmin(np.fmax(slots, 0), count - 1).astype(np.int64)


def best_members(x: Array, starts: Array, points: Array) -> Array:
    """For each run of `points` and each channel, the point of the first largest value, or the first NaN."""
    winners = np.empty((len(starts) - 1, x.shape[1]), np.int32)
    most = max(blocks.SCRATCH // max(x.shape[1], 1), 1)
    cuts = np.searchsorted(starts, np.arange(0, starts[-1], most))
    long = np.flatnonzero(np.diff(starts) > most)
    for first, end in itertools.pairwise(np.unique([*cuts, *long, *(long + 1), len(winners)])):
        some, runs = points[starts[first] : starts[end]], starts[first:end] - starts[first]
        # A long run is alone, and takes a few channels at a time.
        for span in blocks.split(x.shape[1], len(some) // most):
            values = x[some, span.slice]
            with np.errstate(invalid="ignore"):
                best = np.repeat(np.maximum.reduceat(values, runs), np.diff(runs, append=len(some)), axis=0)
            ranks = np.where((values == best) | np.isnan(values), np.arange(len(some))[:, None], len(some))
            winners[first:end, span.slice] = some[np.minimum.reduceat(ranks, runs)]
    return winners
