"""A sliding window as one pair of strided views for each tap, with no padded copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.functions._windows import Window


def tap_slices(window: Window) -> Iterator[tuple[int, Any, Any]]:
    """For each tap that meets the map: its number, and an index into the small and into the large map."""
    for number, tap in enumerate(np.ndindex(window.ksize)):
        small, large = [], []
        for axis, t in enumerate(tap):
            stride, offset = window.stride[axis], t * window.dilate[axis] - window.before[axis]
            start = max(-(offset // stride), 0)
            stop = min((window.large[axis] - 1 - offset) // stride + 1, window.small[axis])
            if start >= stop:
                break
            small.append(slice(start, stop))
            large.append(slice(start * stride + offset, (stop - 1) * stride + offset + 1, stride))
        else:
            yield number, (..., *small), (..., *large)
