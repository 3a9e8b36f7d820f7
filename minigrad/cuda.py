"""Arrays on GPUs, under Chainer's names. Importing this module does not import CuPy."""

from typing import Any

import numpy as np

from minigrad._errors import integer
from minigrad.backends import blocks
from minigrad.backends.devices import array_module, is_cuda
from minigrad.backends.placement import CPU, get_gpu, gpu_count
from minigrad.variable import Variable

__all__ = [
    "available",
    "get_array_module",
    "get_max_workspace_size",
    "set_max_workspace_size",
    "to_cpu",
    "to_gpu",
]

# Whether CuPy, a driver and a card are all there. It is found out when it is read.
available: bool


def __getattr__(name: str) -> bool:
    if name != "available":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return gpu_count() > 0
    except RuntimeError:
        return False


def to_gpu(array: Any, device: Any = None) -> Any:
    """An array, None, or a list or tuple of those, on the current GPU or on `device`."""
    return get_gpu("to_gpu", device).send(array)


def to_cpu(array: Any) -> Any:
    """An array, None, or a list or tuple of those, as NumPy arrays."""
    return CPU.send(array)


def get_array_module(*args: Any) -> Any:
    """cupy if any of these arrays or Variables is on a GPU, and otherwise numpy."""
    arrays = (arg.array if isinstance(arg, Variable) else arg for arg in args)
    return next((array_module(array) for array in arrays if is_cuda(array)), np)


def get_max_workspace_size() -> int:
    """The bytes of scratch memory that a convolution or `nms` may take on a GPU."""
    return blocks.WORKSPACE


def set_max_workspace_size(size: int) -> None:
    """Set that limit for all threads. Larger work is done in chunks."""
    blocks.WORKSPACE = integer("set_max_workspace_size", "size", size, least=1)
