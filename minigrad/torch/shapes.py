"""The shape of each named op's result, for tensors that have no values. The op checks the rest as it runs."""

import math
from typing import Any

from torch import Tensor

from minigrad._errors import grid_size
from minigrad.backends.devices import Shape


def pooled(op: str, x: Tensor, rois: Tensor, size: Any, *_: Any) -> Shape:
    return rois.shape[0], x.shape[1], *grid_size(op, "output_size", size, x.ndim - 2)


def deformable_pooled(op: str, x: Tensor, rois: Tensor, offset: Any, size: Any, *_: Any) -> Shape:
    return pooled(op, x, rois, size)


def position_sensitive(op: str, x: Tensor, rois: Tensor, size: Any, *_: Any) -> Shape:
    count, channels, *bins = pooled(op, x, rois, size)
    return count, channels // math.prod(bins), *bins


def voxels(op: str, features: Tensor, points: Tensor, rois: Tensor, size: Any, *_: Any) -> Shape:
    return rois.shape[0], *grid_size(op, "out_size", size, 3), features.shape[1]


def deformable_convolved(op: str, x: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> Shape:
    return x.shape[0], weight.shape[0], *offset.shape[2:]


def overlaps(op: str, a: Tensor, b: Tensor, mode: Any, aligned: Any, *_: Any) -> Shape:
    return (a.shape[0],) if aligned else (a.shape[0], b.shape[0])
