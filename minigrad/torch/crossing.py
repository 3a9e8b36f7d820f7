"""Tensors as arrays and arrays as tensors, on the same memory and the same CUDA stream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from minigrad._errors import bad_value
from minigrad.backends.devices import Array, is_writable
from minigrad.backends.dispatch import kernels
from minigrad.backends.placement import CPU, Device, get_device
from minigrad.configuration import config, using_config


def common_device(op: str, tensors: Sequence[torch.Tensor]) -> Device:
    places = {tensor.device for tensor in tensors}
    if len(places) > 1 or any(place.type not in ("cpu", "cuda") for place in places):
        got = " and ".join(sorted(map(str, places)))
        raise bad_value(op, "all tensors", "be on the CPU, or all on one CUDA device", got)
    return get_device(str(places.pop())) if places and tensors[0].is_cuda else CPU


@contextlib.contextmanager
def following_torch(device: Device) -> Iterator[None]:
    """Work on torch's current stream of `device`, and without atomics if torch is told to."""
    if device == CPU:
        yield
        return
    cuda, stream = device.xp.cuda, torch.cuda.current_stream(device.id)
    deterministic = config.deterministic or torch.are_deterministic_algorithms_enabled()
    with torch.cuda.device(device.id), cuda.Device(device.id), using_config("deterministic", deterministic):
        # CuPy 14 deprecates ExternalStream for a protocol that older versions of both libraries lack.
        has_protocol = hasattr(cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__")
        with cuda.Stream.from_external(stream) if has_protocol else cuda.ExternalStream(stream.cuda_stream):
            yield


def as_array(tensor: torch.Tensor, device: Device) -> Array:
    library = device.xp
    return library.from_dlpack(tensor.detach().resolve_neg())


def exportable(array: Array, contiguous: bool) -> Array:
    """`array`, or a copy if torch cannot take it: torch has no negative strides and no read-only tensors."""
    if contiguous:
        array = kernels("minigrad.backends.arrays", array).channels_first(array)
    return array if is_writable(array) and min(array.strides, default=0) >= 0 else array.copy()


def owner(array: Any) -> int:
    """A number that all views of one array share."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return id(array)
