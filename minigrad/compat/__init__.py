"""Other libraries' calls, with their argument names, order, defaults and box order, on minigrad's ops."""

from minigrad.compat import mmcv, mx_driving, paddle, torchvision

__all__ = ["mmcv", "mx_driving", "paddle", "torchvision"]
