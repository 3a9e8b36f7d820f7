"""The maxima of bins on a GPU, in one launch."""

import math

import cupy
import numpy as np

from minigrad.backends.arrays.transpose_cuda import channels_last
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.launch import Source
from minigrad.backends.layout import move_channels_first
from minigrad.functions.roi.cuda import launch
from minigrad.functions.roi.geometry import Regions
from minigrad.functions.roi.rules import Sampling

MAXIMA = Source(
    "functions/roi/regions.cuh", "functions/roi/rules.cuh", "functions/roi/maxima/maxima.cu", exact=True
)


def bin_maxima(x: Array, regions: Regions, empty: float) -> tuple[Array, Array, Array | None]:
    shape = (len(regions.boxes), *regions.outsize, x.shape[1])
    y, cells = cupy.empty(shape, x.dtype), cupy.empty(shape, np.int32)
    fractions = cupy.empty((2, *shape), sum_dtype(x.dtype)) if isinstance(regions.rule, Sampling) else None
    if y.size:
        inputs = regions.boxes, regions.images, regions.levels, channels_last(x), empty
        launch(MAXIMA, "bin_maxima", x.dtype, math.prod(shape[:-1]), regions, *inputs, y, cells, fractions)
    return move_channels_first(y), cells, fractions
