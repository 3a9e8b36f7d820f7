"""Which points are in which voxel, in Numba."""

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import exact_kernel
from minigrad.backends.devices import Array, Shape
from minigrad.backends.threads import run


def find_members(frames: Array, ranges: Array, columns: Array, grid: Shape) -> tuple[Array, Array]:
    found = [np.empty((2, 0), np.int64)] * (len(frames) + 1)

    def task(span: blocks.Span) -> None:
        scratch = np.empty((2, columns.shape[1]), np.int64)
        for box in range(*span):
            found[box] = scratch[:, : _find(frames[box], box, *ranges[:, box], columns, grid, scratch)].copy()

    run(task, blocks.stream(len(frames), columns.shape[1]))
    voxels, members = np.concatenate(found, axis=1)
    return voxels, members


@exact_kernel
def _find(frame: Array, box: int, first: int, end: int, columns: Array, grid: Shape, out: Array) -> int:
    cx, cy, floor, sx, sy, sz, cos, sin = frame
    xs, ys, zs = columns[0], columns[1], columns[2]
    # First a pass with no branch, as few points are near and nothing predicts which.
    near, tries, reach = out[1], 0, (sx + sy) * 0.501
    for p in range(np.uint64(first), np.uint64(end)):
        near[np.uint64(tries)] = p
        tries += (abs(xs[p] - cx) < reach) & (abs(ys[p] - cy) < reach)
    count = 0
    for p in near[:tries]:
        dx, dy = xs[p] - cx, ys[p] - cy
        u, v = dx * cos + dy * sin, dy * cos - dx * sin
        if abs(u) < sx / 2 and abs(v) < sy / 2 and abs(zs[p] - (floor + sz / 2)) <= sz / 2:
            voxel = box * grid[0] + _slot(u + sx / 2, sx, grid[0])
            voxel = voxel * grid[1] + _slot(v + sy / 2, sy, grid[1])
            out[0, count], out[1, count] = voxel * grid[2] + _slot(zs[p] - floor, sz, grid[2]), p
            count += 1
    return count


@exact_kernel
def _slot(offset: float, side: float, count: int) -> int:
    place = offset / (side / count)
    return int(min(place, count - 1.0)) if place > 0 else 0
