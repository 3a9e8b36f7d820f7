"""Chainer's `backend` module: devices, and copies between them."""

from typing import Any

from minigrad._errors import bad_type
from minigrad.backends.devices import is_array
from minigrad.backends.placement import CPU, Device, device_of, fill, get_device, using_device
from minigrad.compat.chainer.cuda import get_array_module

__all__ = ["Device", "copyto", "get_array_module", "get_device", "get_device_from_array", "using_device"]


def get_device_from_array(*arrays: Any) -> Device:
    """The device of the first of these that is on a GPU, or else the CPU."""
    return next((device for device in map(device_of, arrays) if device != CPU), CPU)


def copyto(dst: Any, src: Any) -> None:
    """`dst[...] = src`, between any two devices."""
    if not is_array(dst):
        raise bad_type("copyto", "dst", "be an array", type(dst).__name__)
    fill(dst, src)
