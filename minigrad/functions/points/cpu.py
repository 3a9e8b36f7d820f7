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
            # Most points are far away, and one test turns those down.
            near = first + np.flatnonzero(np.abs(columns[0, first:end] - cx) < sx + sy)
            dx, dy, z = columns[0, near] - cx, columns[1, near] - cy, columns[2, near]
            u, v = dx * cos + dy * sin, dy * cos - dx * sin
            inside = (np.abs(u) < sx / 2) & (np.abs(v) < sy / 2) & (np.abs(z - (floor + sz / 2)) <= sz / 2)
            voxel = np.full(inside.sum(), box)
            for offset, side, n in zip((u + sx / 2, v + sy / 2, z - floor), (sx, sy, sz), grid):
                voxel = voxel * n + np.fmin(np.fmax(offset[inside] / (side / n), 0), n - 1).astype(np.int64)
        voxels.append(voxel)
        members.append(near[inside])
    return np.concatenate(voxels), np.concatenate(members)


def best_members(x: Array, starts: Array, points: Array) -> Array:
    """For each run of `points` and each channel, the point of the first largest value, or the first NaN."""
    winners = np.empty((len(starts) - 1, x.shape[1]), np.int32)
    cuts = np.searchsorted(starts, np.arange(0, starts[-1], max(blocks.SCRATCH // max(x.shape[1], 1), 1)))
    for first, end in itertools.pairwise(np.unique([*cuts, len(winners)])):
        some, runs = points[starts[first] : starts[end]], starts[first:end] - starts[first]
        values = x[some]
        with np.errstate(invalid="ignore"):
            best = np.repeat(np.maximum.reduceat(values, runs), np.diff(runs, append=len(some)), axis=0)
        ranks = np.where((values == best) | np.isnan(values), np.arange(len(some))[:, None], len(some))
        winners[first:end] = some[np.minimum.reduceat(ranks, runs)]
    return winners
