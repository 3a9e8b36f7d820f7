"""Convolution in generated kernels: by Winograd's method where that pays, and else directly."""

import functools
import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.jit import channels_last, plain, swap_last_axes
from minigrad.backends.blas import run_products
from minigrad.backends.devices import Array
from minigrad.backends.layout import move_channels_first
from minigrad.backends.settings import current
from minigrad.backends.vector.program import planned
from minigrad.functions._windows import Window
from minigrad.functions.convolution import cpu, direct, methods, planar, winograd
from minigrad.functions.convolution.finish import Finish
from minigrad.functions.convolution.packing import Problem
from minigrad.functions.convolution.stencils import Stencil, phases_of, whole_phase


def convolve(window: Window, groups: int, x: Array, W: Array, finish: Finish) -> Array:
    if not x.size or _is_mostly_border(window):
        return cpu.convolve(window, groups, x, W, finish)
    return _map(window, groups, x, plain(W), finish, transposed=False).astype(x.dtype, copy=False)


def deconvolve(window: Window, groups: int, y: Array, W: Array, finish: Finish) -> Array:
    if not y.size or _is_mostly_border(window):
        return cpu.deconvolve(window, groups, y, W, finish)
    return _map(window, groups, y, plain(W), finish, transposed=True).astype(y.dtype, copy=False)


def weight_gradient(window: Window, groups: int, x: Array, y: Array) -> Array:
    if not x.size or _is_mostly_border(window):
        return cpu.weight_gradient(window, groups, x, y)
    problem = Problem(window, len(x), groups, x.shape[1] // groups, y.shape[1] // groups)
    gW = np.empty((y.shape[1], problem.inputs, *window.ksize), np.promote_types(x.dtype, "f"))
    if planar.applies(problem, x, y):
        planned(planar.plan_weight_gradient, gW.itemsize, problem).run(plain(x), plain(y), gW)
    else:
        arrays, method = (channels_last(x), channels_last(y), gW), _method(problem, False)
        if not (method and planned(winograd.plan_weight_gradient, gW.itemsize, problem, method).run(*arrays)):
            planned(direct.plan_weight_gradient, gW.itemsize, problem).run(*arrays)
    return gW.astype(x.dtype, copy=False)


def _map(window: Window, groups: int, x: Array, W: Array, finish: Finish, transposed: bool) -> Array:
    problem, size = Problem(window, len(x), groups, W.shape[1], len(W) // groups), W.itemsize
    channels, grid = (groups * W.shape[1], window.large) if transposed else (len(W), window.small)
    scale, bias, residual, slope = finish
    parts = scale, bias, None if residual is None else channels_last(residual), slope
    others = [None if part is None else np.ascontiguousarray(part, W.dtype) for part in parts]
    if scale is None and residual is None and slope is None and planar.applies(problem, x):
        result = np.empty((len(x), channels, *grid), W.dtype)
        planned(planar.plan_map, size, problem, transposed, bias is not None).run(
            plain(x), W, result, *others
        )
        return result
    result, kind = np.empty((len(x), *grid, channels), W.dtype), tuple([part is not None for part in parts])
    arrays, method = (channels_last(x), W, result, *others), _method(problem, transposed)
    if method:
        spoilt = np.zeros(result.shape[:-1], bool)
        is_finite = planned(winograd.plan_map, size, problem, method, transposed, kind).run(*arrays, spoilt)
        count = np.count_nonzero(spoilt)
        if is_finite and not count:
            return move_channels_first(result)
        # A position costs twice as much by itself, and getting ready costs as much as a few products.
        if is_finite and (spoilt.size - 2 * count - 32) * W.size > 8 * blocks.PRODUCT:
            _redo(window, arrays[0], W, result, Finish(others[0], others[1], others[2], slope), spoilt, transposed)
            return move_channels_first(result)
    planned(direct.plan_map, size, problem, transposed, kind).run(*arrays)
    return move_channels_first(result)


def _redo(
    window: Window, x: Array, W: Array, result: Array, finish: Finish, chosen: Array, transposed: bool
) -> None:
    """Compute the chosen positions of a result directly. The maps and the residual are channels-last."""
    cells, places = x.reshape(-1, 1, x.shape[-1]), np.arange(chosen.size).reshape(chosen.shape)
    by_tap = swap_last_axes(W.reshape(1 if transposed else len(W), -1, window.taps))
    tasks = []
    for phase in phases_of(window) if transposed else [whole_phase(window)]:
        rows = np.flatnonzero(chosen[:, *phase.cells])
        if rows.size:
            matrix = by_tap[0, phase.taps].reshape(-1, W.shape[1]) if transposed else by_tap.reshape(len(W), -1).T
            targets = places[:, *phase.cells].ravel()[rows]
            spans = cpu.row_blocks(len(rows), 2 * len(matrix))
            tasks += [(phase.stencil, matrix, rows[span.slice], targets[span.slice]) for span in spans]

    def compute(task: tuple[Stencil, Array, Array, Array]) -> None:
        stencil, matrix, rows, targets = task
        sums = cpu.lower(cells, stencil, rows).reshape(len(rows), -1) @ matrix
        residual = None if finish.residual is None else finish.residual.reshape(chosen.size, -1)[targets]
        result.reshape(chosen.size, -1)[targets] = finish._replace(residual=residual).apply(sums)

    with np.errstate(all="ignore"):  # As in the kernels.
        run_products(compute, tasks)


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
