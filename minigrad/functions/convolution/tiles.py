"""Winograd's transforms, between a channels-last map and planes of (side * side, tiles, channels).

The side is 6 or 7, and a tile is 2 cells shorter. Tiles are numbered by image, row and column. Each transform
mixes rows first, for a whole *strip* of neighbouring tiles at once, and then columns. Arrays are indexed
flat, as views would cost more than the sums.
"""

from typing import Any

import numpy as np

from minigrad.backends.blocks import Span
from minigrad.backends.compiler import kernel
from minigrad.backends.devices import Array, Shape

# The most tiles in a strip, whose mixed rows should stay in the first or second cache.
_STRIP = 8


def to_planes(x: Array, matrix: Array, grid: Shape, before: Shape, tiles: Span) -> Array:
    """`matrix @ patch @ matrix.T` for the patch at each tile. The map is 0 beyond its edges."""
    planes = np.empty((len(matrix) ** 2, tiles.size, x.shape[3]), x.dtype)
    _to_planes(x.reshape(-1), x.shape, matrix, grid, before, tiles.start, tiles.size, planes.reshape(-1))
    return planes


def from_planes(
    planes: Array, matrix: Array, bias: Array, grid: Shape, first: int, channel: int, y: Array
) -> bool:
    """Write `matrix @ patch @ matrix.T + bias` to `y`, from that tile and channel on. Is all finite?"""
    return _from_planes(
        planes.reshape(-1), planes.shape, matrix, bias, grid, first, channel, y.reshape(-1), y.shape
    )


@kernel
def _term(weight: float, index: int, count: int, start: int, step: int) -> Any:
    """The weight and place of line `index` of `count`. One that does not exist has a weight of 0."""
    exists = 0 <= index < count
    return weight * np.float32(exists), np.uint64(start + index * step if exists else start)


@kernel
def _mix(
    target: Array,
    at: int,
    size: int,
    matrix: Array,
    row: int,
    source: Array,
    lines: Shape,
    again: Shape = (1, 0, 0),
) -> None:
    """Six or seven lines of `source`, weighted by a row of `matrix`. Written out, so as to vectorise.

    `again` is how often to do so, and the steps in `target` and in `source` from one time to the next.
    """
    first, count, start, step = lines
    w0, s0 = _term(matrix[row, 0], first, count, start, step)
    w1, s1 = _term(matrix[row, 1], first + 1, count, start, step)
    w2, s2 = _term(matrix[row, 2], first + 2, count, start, step)
    w3, s3 = _term(matrix[row, 3], first + 3, count, start, step)
    w4, s4 = _term(matrix[row, 4], first + 4, count, start, step)
    w5, s5 = _term(matrix[row, 5], first + 5, count, start, step)
    w6, s6 = _term(matrix[row, -1], first + 6, count, start, step)
    seven = matrix.shape[1] == 7
    for time in range(again[0]):
        to, shift = np.uint64(at + time * again[1]), np.uint64(time * again[2])
        for i in range(np.uint64(size)):
            j = shift + i
            near = w0 * source[s0 + j] + w1 * source[s1 + j] + w2 * source[s2 + j]
            six = near + w3 * source[s3 + j] + w4 * source[s4 + j] + w5 * source[s5 + j]
            target[to + i] = six + w6 * source[s6 + j] if seven else six


@kernel
def _strip(index: int, left: int, grid: Shape, tile: int) -> tuple[int, int, int, int]:
    """The image, top and left cell of a tile, and how many of the `left` tiles from it on form a strip."""
    band, column = divmod(index, grid[1])
    return band // grid[0], band % grid[0] * tile, column * tile, min(grid[1] - column, left, _STRIP)


@kernel
def _to_planes(
    x: Array, shape: Shape, matrix: Array, grid: Shape, before: Shape, first: int, tiles: int, planes: Array
) -> None:
    (_, height, width, channels), side, tile = shape, len(matrix), len(matrix) - 2
    line, done = np.empty((_STRIP * tile + 2) * channels, x.dtype), 0
    while done < tiles:
        image, top, left, count = _strip(first + done, tiles - done, grid, tile)
        top, left = top - before[0], left - before[1]
        start = min(max(left, 0), width)
        cells = max(min(left + count * tile + 2, width) - start, 0)
        rows = (top, height, (image * height * width + start) * channels, width * channels)
        # The line is the strip's whole width, with zeros where that is off the map.
        padding = min(max(-left, 0), count * tile + 2) * channels
        line[:padding] = 0
        line[padding + cells * channels : (count * tile + 2) * channels] = 0
        for a in range(side):
            _mix(line, padding, cells * channels, matrix, a, x, rows)
            for b in range(side):
                at, each_tile = ((a * side + b) * tiles + done) * channels, (count, channels, tile * channels)
                _mix(planes, at, channels, matrix, b, line, (0, side, 0, channels), each_tile)
        done += count


@kernel
def _from_planes(
    planes: Array,
    sizes: Shape,
    matrix: Array,
    bias: Array,
    grid: Shape,
    first: int,
    channel: int,
    y: Array,
    shape: Shape,
) -> bool:
    (_, tiles, channels), (_, height, width, outputs) = sizes, shape
    (tile, side), plane, step = matrix.shape, tiles * channels, _STRIP * channels
    lines, done, zeros = np.empty(side * step, y.dtype), 0, np.zeros(channels, y.dtype)
    while done < tiles:
        image, top, left, count = _strip(first + done, tiles - done, grid, tile)
        for i in range(min(tile, height - top)):
            for b in range(side):
                rows = (0, side, b * plane + done * channels, side * plane)
                _mix(lines, b * step, count * channels, matrix, i, planes, rows)
            for j in range(min(count * tile, width - left)):
                at = ((image * height + top + i) * width + left + j) * outputs + channel
                _mix(y, at, channels, matrix, j % tile, lines, (0, side, j // tile * channels, step))
                for c in range(np.uint64(channels)):
                    zeros[c] += y[np.uint64(at) + c] * np.float32(0)
                    y[np.uint64(at) + c] += bias[np.uint64(channel) + c]
        done += count
    return zeros.sum() == 0
