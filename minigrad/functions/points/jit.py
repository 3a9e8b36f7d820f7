"""Which points are in which voxel, in Numba."""

import itertools

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import exact_kernel
from minigrad.backends.devices import Array, Shape, widen
from minigrad.backends.threads import run


def find_members(frames: Array, ranges: Array, columns: Array, grid: Shape) -> tuple[Array, Array]:
    # A task tries all the boxes on a chunk of points that stays in the cache.
    chunks = blocks.split(columns.shape[1], -(-columns.shape[1] * 32 // blocks.STREAM))
    found: list[list[Array]] = [[] for _ in chunks]

    def task(i: int) -> None:
        box, scratch = 0, np.empty((2, 2 * chunks[i].size), np.int64)
        while box < len(frames):
            box, count = _find_until_full(frames, ranges, box, *chunks[i], columns, grid, scratch)
            found[i].append(scratch[:, :count].copy())

    run(task, range(len(chunks)))
    voxels, members = np.concatenate([np.empty((2, 0), np.int64), *itertools.chain(*found)], axis=1)
    return voxels, members


@exact_kernel
def _find_until_full(
    frames: Array, ranges: Array, box: int, start: int, stop: int, columns: Array, grid: Shape, out: Array
) -> tuple[int, int]:
    """From `box` on, while `out` has room for any box. Returns the next box and the count of members."""
    words, count = np.empty((stop - start) // 8 + 1, np.uint64), 0
    while box < len(frames) and count + stop - start <= out.shape[1]:
        first, end = max(ranges[0, box], start), min(ranges[1, box], stop)
        if first < end:
            count += _find(frames[box], box, first, end, columns, grid, words, out[:, count:])
        box += 1
    return box, count


@exact_kernel
def _find(
    frame: Array, box: int, first: int, end: int, columns: Array, grid: Shape, words: Array, out: Array
) -> int:
    cx, cy, floor, sx, sy, sz, cos, sin = frame
    xs, ys, zs = columns[0, first:end], columns[1, first:end], columns[2, first:end]
    # Few points are near. A loop that vectorises flags them, and the flags are then read eight at a time.
    near, reach, count = words.view(np.uint8), 0.501 * np.hypot(sx, sy), 0
    for p in range(len(xs)):
        near[p] = (abs(xs[p] - cx) < reach) & (abs(ys[p] - cy) < reach)
    for word in range((len(xs) + 7) // 8):
        if words[word] == 0:
            continue
        for p in range(8 * word, min(8 * word + 8, len(xs))):
            dx, dy = xs[p] - cx, ys[p] - cy
            u, v = dx * cos + dy * sin, dy * cos - dx * sin
            if near[p] and abs(u) < sx / 2 and abs(v) < sy / 2 and floor <= zs[p] <= floor + sz:
                voxel = box * grid[0] + _voxel_index(u + sx / 2, sx, grid[0])
                voxel = voxel * grid[1] + _voxel_index(v + sy / 2, sy, grid[1])
                voxel = voxel * grid[2] + _voxel_index(zs[p] - floor, sz, grid[2])
                out[0, count], out[1, count] = voxel, first + p
                count += 1
    return count


@exact_kernel
def _voxel_index(offset: float, side: float, count: int) -> int:
    place = np.floor(offset / side * count)
    place += (place + 1) * side - offset * count <= 0  # As in cpu.py.
    return int(min(place, count - 1.0)) if place > 0 else 0


def best_members(x: Array, starts: Array, points: Array) -> Array:
    x, winners = np.ascontiguousarray(widen(x)), np.empty((len(starts) - 1, x.shape[1]), np.int32)
    spans = blocks.stream(len(winners), len(points) * x.shape[1] // max(len(winners), 1))
    run(lambda span: _best(x, starts, points, winners, *span), spans)
    return winners


@exact_kernel
def _best(x: Array, starts: Array, points: Array, winners: Array, start: int, stop: int) -> None:
    best = np.empty(x.shape[1], x.dtype)
    for k in range(start, stop):
        winner = winners[k]
        for i in range(starts[k], starts[k + 1]):
            values, point, first = x[points[i]], np.int32(points[i]), i == starts[k]
            for c in range(len(best)):
                better = first | (values[c] > best[c]) | ((values[c] != values[c]) & (best[c] == best[c]))
                winner[c] = point if better else winner[c]
                best[c] = values[c] if better else best[c]
