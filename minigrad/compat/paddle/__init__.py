"""Functions and links with the signatures of `paddle.nn`. `name` is accepted, and does nothing."""

from minigrad.compat.paddle.convolution import conv2d_transpose
from minigrad.compat.paddle.normalization import (
    BatchNorm2D,
    BatchNorm3D,
    InstanceNorm2D,
    batch_norm,
    instance_norm,
)

__all__ = ["BatchNorm2D", "BatchNorm3D", "InstanceNorm2D", "batch_norm", "conv2d_transpose", "instance_norm"]
