"""Which points are in which voxel, on a GPU: one launch counts them, and another lists them."""

import cupy
import numpy as np

from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import WARP, Source, address, parts, record

MEMBERS = Source("functions/points/members.cu", exact=True)

# Points that one warp tries.
CHUNK = 2048


def find_members(frames: Array, ranges: Array, columns: Array, grid: Shape) -> tuple[Array, Array]:
    boxes, points = len(frames), columns.shape[1]
    counts = cupy.empty((boxes, parts(points, CHUNK)), np.int64)
    members = cupy.empty((2, 0), np.int64)

    def launch(counts: Array, members: Array | None) -> None:
        sizes = boxes, points, *grid, parts(points, CHUNK), CHUNK
        cloud = record((*map(address, (frames, ranges, columns)), *sizes))
        total = 0 if members is None else members.shape[1]
        MEMBERS.launch("find_members", np.float64, counts.size * WARP, cloud, counts, total, members)

    if counts.size:
        launch(counts, None)
        totals = cupy.cumsum(counts)
        if total := int(totals[-1]):
            members = cupy.empty((2, total), np.int64)
            launch(totals, members)
    return members[0], members[1]


def best_members(x: Array, starts: Array, points: Array) -> Array:
    x, winners = cupy.ascontiguousarray(x), cupy.empty((len(starts) - 1, x.shape[1]), np.int32)
    MEMBERS.launch("best_members", x.dtype, winners.size, x, starts, points, *winners.shape, winners)
    return winners
