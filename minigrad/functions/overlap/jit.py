"""Overlaps of rotated boxes in Numba, by the method of geometry.py."""

import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import exact_kernel
from minigrad.backends.devices import Array
from minigrad.backends.threads import run


def shared_areas(a: Array, b: Array, paired: bool) -> Array:
    out = np.empty((len(a), 1 if paired else len(b)))
    run(lambda span: _shared_areas(a, b, paired, out, *span), blocks.stream(len(a), 32 * out.shape[1]))
    return out[:, 0] if paired else out


@exact_kernel
def _shared_areas(a: Array, b: Array, paired: bool, out: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        for k in range(out.shape[1]):
            j = i if paired else k
            out[i, k] = _shared(a, i, b, j) if _near(a, i, b, j) else 0


@exact_kernel
def suppress(boxes: Array, run_ends: Array, threshold: float) -> Array:
    kept = np.ones(len(boxes), np.bool_)
    for i in range(len(boxes)):
        for j in range(i + 1, run_ends[i] if kept[i] else 0):
            if kept[j] & _near(boxes, i, boxes, j):
                shared = _shared(boxes, i, boxes, j)
                both = boxes[i, 2] * boxes[i, 3] + boxes[j, 2] * boxes[j, 3]
                kept[j] = not shared / (both - shared) > threshold
    return kept


@exact_kernel
def _near(a: Array, i: int, b: Array, j: int) -> bool:
    reach = (a[i, 2] + a[i, 3] + (b[j, 2] + b[j, 3])) / 2
    return (abs(a[i, 0] - b[j, 0]) < reach) & (abs(a[i, 1] - b[j, 1]) < reach)


@exact_kernel
def _shared(a: Array, i: int, b: Array, j: int) -> float:
    ah, aw, bh, bw = a[i, 2], a[i, 3], b[j, 2], b[j, 3]
    dy, dx, c, s = a[i, 0] - b[j, 0], a[i, 1] - b[j, 1], math.cos(b[j, 4]), math.sin(b[j, 4])
    cy, cx, c, s = dy * c - dx * s, dy * s + dx * c, math.cos(a[i, 4] - b[j, 4]), math.sin(a[i, 4] - b[j, 4])
    # Boxes that an axis of either one separates get exactly 0, and not a sum of rounding errors.
    if not (
        min(ah, aw, bh, bw) > 0
        and 2 * abs(cy) < bh + ah * abs(c) + aw * abs(s)
        and 2 * abs(cx) < bw + ah * abs(s) + aw * abs(c)
        and 2 * abs(cy * c - cx * s) < ah + bh * abs(c) + bw * abs(s)
        and 2 * abs(cy * s + cx * c) < aw + bh * abs(s) + bw * abs(c)
    ):
        return 0.0
    total, v, u = 0.0, -ah / 2, -aw / 2
    y, x = cy + (v * c + u * s), cx + (u * c - v * s)
    for edge in range(4):
        v, u = (-v, u) if edge % 2 else (v, -u)
        next_y, next_x = cy + (v * c + u * s), cx + (u * c - v * s)
        y1, y2, before, after = _clamped(y, next_y, bh / 2)
        x1, x2, before, after = _clamped(x + before * (next_x - x), next_x - after * (next_x - x), bw / 2)
        total += (y2 - y1) * (x1 + x2 + (x1 - x2) * (before - after))
        y, x = next_y, next_x
    return min(max(total / 2, 0.0), ah * aw, bh * bw)


@exact_kernel
def _clamped(start: float, end: float, half: float) -> tuple[float, float, float, float]:
    first, last = min(max(start, -half), half), min(max(end, -half), half)
    if first == last:
        return first, last, 0.0, 0.0
    return first, last, (first - start) / (end - start), (end - last) / (end - start)
