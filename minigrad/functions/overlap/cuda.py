"""Overlaps of rotated boxes on a GPU. Suppression is that of upright boxes, with another Box."""

import cupy
import numpy as np

from minigrad.backends.devices import Array
from minigrad.backends.launch import Source
from minigrad.functions.roi import cuda as upright

ROTATED = Source("functions/overlap/rotated.cuh", "functions/roi/suppression.cu", exact=True)


def shared_areas(a: Array, b: Array, paired: bool) -> Array:
    out = cupy.empty((len(a), 1 if paired else len(b)), np.float64)
    ROTATED.launch("shared_areas", np.float64, out.size, a, b, int(paired), *out.shape, out)
    return out[:, 0] if paired else out


def suppress(boxes: Array, run_ends: Array, threshold: float) -> Array:
    return upright.suppress(boxes, run_ends, threshold, ROTATED)
