"""Convolution by cuDNN 9, if it is installed. CuPy has no binding, so this calls it through ctypes.

It serves only where tensor cores may be used: in float16, and in float32 under CUPY_TF32=1. In plain float32,
im2col is faster. Only its implicit matrix products are used. They are deterministic, and unlike its FFT and
Winograd algorithms they let no output's rounding reach another.
"""

import ctypes
import functools
import importlib
import os
import threading
import weakref
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.transpose_cuda import channels_first, channels_last
from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import LARGE, address
from minigrad.backends.layout import move_channels_first
from minigrad.backends.settings import config
from minigrad.functions._windows import Window

TF32 = int(os.environ.get("CUPY_TF32") or 0) > 0

# The values of cuDNN's enums.
_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 2}
_FLOAT, _NHWC, _CROSS_CORRELATION, _IMPLICIT_GEMM, _TENSOR_OP_MATH = 0, 1, 1, 1, 1
_NOT_SUPPORTED = range(3000, 4000)

_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
# What its tensor-core kernels need of an address, in bytes.
_ALIGNMENT = 16
# For each call, which of x, W and y are its two inputs and its output.
_CALLS = {"Forward": "xWy", "BackwardData": "Wyx", "BackwardFilter": "xyW"}


class _UnsupportedError(RuntimeError):
    pass


@functools.cache
def library() -> Any:
    """The cuDNN library, or None if it is not installed."""
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudnn")
        return ctypes.CDLL(found.abs_path)
    except (ImportError, RuntimeError, ValueError):  # An old pathfinder raises ValueError.
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        kind = _UnsupportedError if status in _NOT_SUPPORTED else RuntimeError
        raise kind(f"{name} failed with status {status}. Setting use_cudnn to 'never' does without cuDNN")


def _create(owner: object, kind: str) -> c_void_p:
    """An object of cuDNN's, which lives as long as `owner`."""
    made = c_void_p()
    _call(f"cudnnCreate{kind}", byref(made))
    weakref.finalize(owner, getattr(library(), f"cudnnDestroy{kind}"), made).atexit = False
    return made


class _Handle:
    def __init__(self) -> None:
        self.pointer, self.stream = _create(self, ""), 0


_handles = threading.local()  # By device. Threads may not share one.


def _handle(device: int) -> c_void_p:
    """This thread's cuDNN handle, set to the current stream."""
    handles = vars(_handles)
    if (handle := handles.get(str(device))) is None:
        handle = handles[str(device)] = _Handle()
    if (stream := cupy.cuda.get_current_stream().ptr) != handle.stream:
        _call("cudnnSetStream", handle.pointer, c_void_p(stream))
        handle.stream = stream
    return handle.pointer


class Plan:
    """One convolution's descriptors. It is a `Method` of cuda.py, for that convolution alone."""

    def __init__(self, window: Window, groups: int, x: Shape, y: Shape, dtype: Any, device: int) -> None:
        def per_axis(values: Shape, *leading: int, neutral: int = 1) -> Any:
            # cuDNN wants at least two spatial axes.
            numbers = *leading, *[neutral] * (len(values) == 1), *values
            return (c_int * len(numbers))(*numbers)

        self.device, data_type, axes = device, _DATA_TYPES[dtype], max(len(window.ksize), 2)
        operands = {name: _create(self, "TensorDescriptor") for name in "xy"}
        for name, (n, *sides, channels) in zip("xy", (x, y)):
            shape = per_axis(tuple(sides), n, channels)
            _call("cudnnSetTensorNdDescriptorEx", operands[name], _NHWC, data_type, 2 + axes, shape)
        operands["W"] = _create(self, "FilterDescriptor")
        shape = per_axis(window.ksize, y[-1], x[-1] // groups)
        _call("cudnnSetFilterNdDescriptor", operands["W"], data_type, _NHWC, 2 + axes, shape)

        self.convolution = convolution = _create(self, "ConvolutionDescriptor")
        steps = per_axis(window.before, neutral=0), per_axis(window.stride), per_axis(window.dilate)
        _call("cudnnSetConvolutionNdDescriptor", convolution, axes, *steps, _CROSS_CORRELATION, _FLOAT)
        _call("cudnnSetConvolutionGroupCount", convolution, groups)
        _call("cudnnSetConvolutionMathType", convolution, _TENSOR_OP_MATH)

        self.calls = {}
        for call, names in _CALLS.items():
            (a, b, out), size = (operands[name] for name in names), c_size_t()
            arguments = _handle(device), a, b, convolution, out, _IMPLICIT_GEMM, byref(size)
            _call(f"cudnnGetConvolution{call}WorkspaceSize", *arguments)
            self.calls[call] = f"cudnnConvolution{call}", a, b, out, size
        self.workspace = max(size.value for *_, size in self.calls.values())

    def convolve(self, window: Window, groups: int, x: Array, W: Array, y: Array) -> None:
        self._run("Forward", x, _weights(W), y)

    def deconvolve(self, window: Window, groups: int, y: Array, W: Array, x: Array) -> None:
        self._run("BackwardData", _weights(W), y, x)

    def weight_gradient(self, window: Window, groups: int, x: Array, y: Array, shape: Shape) -> Array:
        gradient = cupy.empty((shape[0], *shape[2:], shape[1]), x.dtype)
        self._run("BackwardFilter", x, y, gradient)
        return channels_first(move_channels_first(gradient))

    def _run(self, call: str, a: Array, b: Array, out: Array) -> None:
        name, of_a, of_b, of_out, size = self.calls[call]
        workspace = cupy.empty(size.value, np.uint8)
        inputs = of_a, c_void_p(address(a)), of_b, c_void_p(address(b))
        method = self.convolution, _IMPLICIT_GEMM, c_void_p(address(workspace)), size
        _call(name, _handle(self.device), _ONE, *inputs, *method, _ZERO, of_out, c_void_p(address(out)))


def plan(window: Window, groups: int, x: Any, y: Array) -> Plan | None:
    """The plan for these NHWC maps, or None if cuDNN cannot do them within the workspace."""
    if not (x.dtype == np.float16 or (x.dtype == np.float32 and TF32)) or config.use_cudnn == "never":
        return None
    if library() is None or (address(x) | address(y)) % _ALIGNMENT or max(x.size, y.size) >= LARGE:
        return None
    found = _plan(window, groups, x.shape, y.shape, x.dtype, x.device.id)
    return found if found and found.workspace <= blocks.WORKSPACE else None


@functools.lru_cache(maxsize=1024)
def _plan(window: Window, groups: int, x: Shape, y: Shape, dtype: Any, device: int) -> Plan | None:
    if len(window.ksize) > 3:
        return None
    for large, small, ksize, stride, dilate, before in zip(*vars(window).values()):
        # It pads both ends alike, and holds coordinates in 32 bits.
        extent = (ksize - 1) * dilate + 1
        is_symmetric = 0 <= before < extent and small == (large + 2 * before - extent) // stride + 1
        if not is_symmetric or max(extent, stride, dilate) > 255:
            return None
    try:
        return Plan(window, groups, x, y, dtype, device)
    except _UnsupportedError:
        return None


def _weights(W: Array) -> Array:
    ordered = channels_last(W)
    return ordered.copy() if address(ordered) % _ALIGNMENT else ordered
