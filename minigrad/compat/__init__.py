"""Ops with other libraries' argument names, order, defaults and box order."""

from minigrad.compat import mmcv, mx_driving, paddle, torchvision

__all__ = ["mmcv", "mx_driving", "paddle", "torchvision"]
