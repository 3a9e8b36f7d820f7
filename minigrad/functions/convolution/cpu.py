"""Convolution in NumPy."""

import math

import numpy as np

from minigrad.backends.arrays import cpu
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array
from minigrad.functions.convolution.lowered import Lowered
from minigrad.functions.convolution.stencils import Stencil


def _lower(cells: Array, stencil: Stencil, rows: Span) -> Array:
    _, groups, channels = cells.shape
    image, position = np.divmod(np.arange(*rows), math.prod(stencil.grid))
    index = image[:, None]
    outside = np.zeros((rows.size, len(stencil.offsets)), bool)
    for axis, along in enumerate(np.unravel_index(position, stencil.grid)):
        place = along[:, None] * stencil.step[axis] + stencil.offsets[:, axis]
        outside |= (place < 0) | (place >= stencil.size[axis])
        index = index * stencil.size[axis] + place
    index = index[:, None, :] * groups + np.arange(groups)[:, None]
    lowered = cells.reshape(-1, channels).take(index, axis=0, mode="clip")
    lowered.transpose(0, 2, 1, 3)[outside] = 0
    return lowered


_lowered = Lowered(cpu, _lower)
convolve, deconvolve, weight_gradient = _lowered.convolve, _lowered.deconvolve, _lowered.weight_gradient
