"""Convolution in generated kernels: by Winograd's method where that pays, and else directly."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.backends.arrays.jit import channels_last, plain
from minigrad.backends.devices import Array
from minigrad.backends.layout import move_channels_first
from minigrad.backends.settings import current
from minigrad.backends.vector.program import planned
from minigrad.functions._windows import Window
from minigrad.functions.convolution import cpu, depthwise, direct, methods, positions, winograd
from minigrad.functions.convolution.epilogue import Epilogue
from minigrad.functions.convolution.operands import Problem


def convolve(window: Window, groups: int, x: Array, W: Array, finish: Epilogue) -> Array:
    if not x.size or _is_mostly_border(window):
        return cpu.convolve(window, groups, x, W, finish)
    return _map(window, groups, x, plain(W), finish, transposed=False).astype(x.dtype, copy=False)


def deconvolve(window: Window, groups: int, y: Array, W: Array, finish: Epilogue) -> Array:
    if not y.size or _is_mostly_border(window):
        return cpu.deconvolve(window, groups, y, W, finish)
    return _map(window, groups, y, plain(W), finish, transposed=True).astype(y.dtype, copy=False)


def weight_gradient(window: Window, groups: int, x: Array, y: Array) -> Array:
    if not x.size or _is_mostly_border(window):
        return cpu.weight_gradient(window, groups, x, y)
    problem = Problem(window, len(x), groups, x.shape[1] // groups, y.shape[1] // groups)
    gW = np.empty((y.shape[1], problem.inputs, *window.ksize), np.promote_types(x.dtype, "f"))
    if depthwise.applies(problem, x, y):
        planned(depthwise.plan_weight_gradient, gW.itemsize, problem).run(plain(x), plain(y), gW)
    else:
        arrays, method = (channels_last(x), channels_last(y), gW), _method(problem, False)
        if not (method and planned(winograd.plan_weight_gradient, gW.itemsize, problem, method).run(*arrays)):
            planned(direct.plan_weight_gradient, gW.itemsize, problem).run(*arrays)
    return gW.astype(x.dtype, copy=False)


def _map(window: Window, groups: int, x: Array, W: Array, finish: Epilogue, transposed: bool) -> Array:
    problem, size = Problem(window, len(x), groups, W.shape[1], len(W) // groups), W.itemsize
    channels, grid = (groups * W.shape[1], window.large) if transposed else (len(W), window.small)
    scale, bias, residual, slope = finish
    parts = scale, bias, None if residual is None else channels_last(residual), slope
    others = [None if part is None else np.ascontiguousarray(part, W.dtype) for part in parts]
    if scale is None and residual is None and slope is None and depthwise.applies(problem, x):
        result = np.empty((len(x), channels, *grid), W.dtype)
        planned(depthwise.plan_map, size, problem, transposed, bias is not None).run(
            plain(x), W, result, *others
        )
        return result
    result, kind = np.empty((len(x), *grid, channels), W.dtype), tuple([part is not None for part in parts])
    arrays, method = (channels_last(x), W, result, *others), _method(problem, transposed)
    if not (method and _by_winograd(problem, method, transposed, kind, arrays)):
        planned(direct.plan_map, size, problem, transposed, kind).run(*arrays)
    return move_channels_first(result)


def _by_winograd(
    problem: Problem, method: methods.Method, transposed: bool, kind: tuple[bool, ...], arrays: Sequence[Any]
) -> bool:
    """Fill the result, unless so much of it is spoilt that the direct method must do it all."""
    _, W, result, *_ = arrays
    spoilt = np.zeros(result.shape[:-1], bool)
    if not planned(winograd.plan_map, W.itemsize, problem, method, transposed, kind).run(*arrays, spoilt):
        return False
    if count := int(np.count_nonzero(spoilt)):
        if not positions.pays(problem, count):
            return False
        positions.compute(problem, transposed, kind, np.flatnonzero(spoilt), *arrays)
    return True


def _method(problem: Problem, transposed: bool) -> methods.Method | None:
    return methods.choose(problem, transposed) if current().winograd else None


@functools.lru_cache(maxsize=256)
def _is_mostly_border(window: Window) -> bool:
    """With a huge padding or dilation, the padded map would be far larger than all that is read of it."""
    axes = zip(window.large, window.small, window.ksize, window.stride, window.dilate, window.before)
    padded = math.prod(
        max(large + before, (small - 1) * s + (k - 1) * d + 1) for large, small, k, s, d, before in axes
    )
    return padded > 64 * (math.prod(window.large) + math.prod(window.small) * window.taps)
