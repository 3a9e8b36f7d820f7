"""Chainer's checks of the first and of the second derivative."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_value, check_flags, positive
from minigrad.backends.devices import Array
from minigrad.backends.placement import CPU
from minigrad.backends.settings import force_backprop_mode
from minigrad.engine import Variable, grad
from minigrad.functions import cast
from minigrad.functions.tracing.audit import unaudited
from minigrad.gradient_check.differences import check_smooth, compare, dot, weighted_change
from minigrad.gradient_check.values import Function, as_tuple, input_arrays, like, on_host, output_variables


def check_backward(
    func: Function,
    x_data: Any,
    y_grad: Any,
    params: Any = (),
    eps: float = 1e-3,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """Check the backward of `func(*x_data)` along one unit direction that spans all inputs and `params`.

    `y_grad` has an array for each output, or is None for a scalar loss. Inputs marked in `no_grads` must
    get no gradient. `dtype` is the precision of the numerical side: give float64 to check float32.
    """
    check_flags("check_backward", detect_nondifferentiable=detect_nondifferentiable)
    op, eps = "check_backward", positive("check_backward", "eps", eps)
    params = tuple(dict.fromkeys(as_tuple(params)))  # A tied parameter moves once.
    for i, param in enumerate(params):
        if not param.requires_grad:
            raise bad_value(op, f"params[{i}]", "require a gradient", f"a frozen one, {param.name}")
    xs = [Variable(x) for x in input_arrays(op, "x_data", x_data)]
    skipped = [x.dtype.kind != "f" for x in xs] if no_grads is None else list(no_grads)
    if len(skipped) != len(xs):
        raise bad_value(op, "no_grads", f"have an entry for each of the {len(xs)} inputs", len(skipped))
    with force_backprop_mode(), unaudited():
        ys = output_variables(func(*xs))
    gys = _cotangents(op, ys, y_grad)
    used = [i for i, gy in enumerate(gys) if gy is not None]
    leaves = [*xs, *params]
    gradients = grad([ys[i] for i in used], leaves, [gys[i] for i in used])
    for i, skip in enumerate(skipped):
        if skip and gradients[i] is not None:
            raise RuntimeError(f"{op}: input {i} is marked in no_grads, but it got a gradient")

    moving = [i for i, x in enumerate(leaves) if x.dtype.kind == "f" and not (i < len(xs) and skipped[i])]
    if not moving:
        raise bad_value(op, "x_data or params", "hold a floating array to check", "none")
    rng = np.random.default_rng(0)
    draws = {i: rng.standard_normal(leaves[i].shape) for i in moving}
    length = math.sqrt(sum(dot(draw, draw) for draw in draws.values())) or 1
    directions = {i: draw / length for i, draw in draws.items()}

    def at(step: float) -> list[Array]:
        arrays = [
            like(CPU.send(x.array) + step * directions.get(i, 0), x.array, dtype)
            if x.dtype.kind == "f"
            else x.array
            for i, x in enumerate(leaves)
        ]
        with _substituted(params, arrays[len(xs) :]), force_backprop_mode():
            return on_host(func(*map(Variable, arrays[: len(xs)])))

    before, after = at(-eps), at(eps)
    if detect_nondifferentiable:
        check_smooth([before, at(-eps / 2), at(0), at(eps / 2), after], 0, 1e-2)
    numerical = weighted_change(before, after, gys) / (2 * eps)
    analytic = sum(dot(gradients[i].array, directions[i]) for i in moving if gradients[i] is not None)
    compare(op, analytic, numerical, atol + rtol * abs(numerical), eps)


def check_double_backward(
    func: Function,
    x_data: Any,
    y_grad: Any,
    x_grad_grad: Any,
    params: Any = (),
    params_grad_grad: Any = (),
    eps: float = 1e-3,
    atol: float = 1e-4,
    rtol: float = 1e-3,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """`check_backward` of the map from inputs and `y_grad` to the gradients of inputs and `params`.

    `x_grad_grad` has an array for each input that gets a gradient, and `params_grad_grad` for each parameter.
    """
    check_flags("check_double_backward", detect_nondifferentiable=detect_nondifferentiable)
    op, params = "check_double_backward", as_tuple(params)
    xs = input_arrays(op, "x_data", x_data)
    gys = () if y_grad is None else input_arrays(op, "y_grad", y_grad)
    skipped = [x.dtype.kind != "f" for x in xs] if no_grads is None else list(no_grads[: len(xs)])

    def first_gradients(*inputs: Variable) -> list[Variable]:
        ys = output_variables(func(*inputs[: len(xs)]))
        _check_y_grad(op, ys, gys or None)
        # On the numerical side, an output may be wider or narrower than its cotangent.
        seeds = [cast(gy, y.dtype) for gy, y in zip(inputs[len(xs) :], ys)]
        wanted = [x for x, skip in zip(inputs, skipped) if not skip] + list(params)
        return grad(ys, wanted, seeds or None, enable_double_backprop=True, unused="zeros")

    cotangents = as_tuple(x_grad_grad) + as_tuple(params_grad_grad)
    if len(as_tuple(x_grad_grad)) == len(xs):
        cotangents = tuple(g for g, skip in zip(cotangents, skipped + [False] * len(params)) if not skip)
    no_grads, settings = skipped + [False] * len(gys), (dtype, detect_nondifferentiable)
    try:
        check_backward(first_gradients, xs + gys, cotangents, params, eps, atol, rtol, no_grads, *settings)
    except AssertionError as error:
        raise AssertionError(str(error).replace("check_backward", op, 1)) from None


def _check_y_grad(op: str, ys: list[Variable], y_grad: Any) -> None:
    if y_grad is None:
        if len(ys) != 1 or ys[0].size != 1:
            raise bad_value(op, "y_grad", "be given unless the output is one scalar", [y.shape for y in ys])
    elif (count := len(as_tuple(y_grad))) != len(ys):
        raise bad_value(op, "y_grad", f"have an array for each of the {len(ys)} outputs", count)


def _cotangents(op: str, ys: list[Variable], y_grad: Any) -> list[Array | None]:
    _check_y_grad(op, ys, y_grad)
    if y_grad is None:
        return [like(np.ones(ys[0].shape), ys[0].array)]
    return [None if gy is None else cast(gy, y.dtype).array for y, gy in zip(ys, as_tuple(y_grad))]


@contextlib.contextmanager
def _substituted(params: Sequence[Variable], arrays: Sequence[Array]) -> Iterator[None]:
    originals = [param.array for param in params]
    try:
        for param, array in zip(params, arrays):
            param.array = array
        yield
    finally:
        for param, array in zip(params, originals):
            param.array = array
