"""The check of every order, in every input."""

import math
from typing import Any

import numpy as np

from minigrad._errors import bad_value, integer, positive
from minigrad.backends.placement import CPU
from minigrad.backends.settings import force_backprop_mode
from minigrad.engine import Variable, grad
from minigrad.functions.tracing.audit import unaudited
from minigrad.gradient_check.differences import compare, dot, weighted_change
from minigrad.gradient_check.values import Function, input_arrays, like, on_host, output_variables


def check_gradients(
    func: Function,
    inputs: Any,
    order: int = 2,
    *,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-5,
    seed: int = 0,
) -> None:
    """Check the derivatives of `func(*inputs)` of every order up to `order`, in each input in turn.

    Floating inputs are converted to float64, and others are passed as they are. Each order is checked as
    the first derivative of the order below, also in the cotangents that this brings in. `rtol` is relative
    to the norm of the gradient under test.
    """
    op, eps = "check_gradients", positive("check_gradients", "eps", eps)
    given = input_arrays(op, "inputs", inputs)
    arrays = [like(CPU.send(x), x, np.float64) if x.dtype.kind == "f" else x for x in given]
    if not any(x.dtype.kind == "f" for x in arrays):
        raise bad_value(op, "inputs", "hold a floating array", [str(x.dtype) for x in arrays])
    names = [f"input {i}" for i in range(len(arrays))]
    rng = np.random.default_rng(seed)

    with force_backprop_mode(), unaudited():
        for k in range(1, integer(op, "order", order, least=1) + 1):
            xs = [Variable(x) for x in arrays]
            ys = output_variables(func(*xs))
            gys = [like(rng.standard_normal(y.shape), y.array) for y in ys]
            # The error of a difference from the rounding of the outputs, which matters if they are large.
            terms = [(y * gy)[np.isfinite(y)] for y, gy in zip(on_host(ys), on_host(gys))]
            rounding = 4 * math.ulp(1) * math.sqrt(sum(dot(term, term) for term in terms)) / eps
            for i, x in enumerate(xs):
                if x.dtype.kind != "f":
                    continue
                # One input at a time, which also tries each backward with its other inputs left out.
                (gradient,) = grad(ys, [x], gys, unused="zeros")
                direction, (start,) = rng.standard_normal(x.shape), on_host(x)
                before, after = (
                    on_host(func(*map(Variable, [*arrays[:i], moved, *arrays[i + 1 :]])))
                    for moved in (like(start + step * direction, x.array) for step in (-eps, eps))
                )
                tolerance = atol + rounding + rtol * math.sqrt(dot(gradient.array, gradient.array))
                numerical = weighted_change(before, after, gys) / (2 * eps)
                analytic = dot(gradient.array, direction)
                compare(f"{op}: order {k}, {names[i]}", analytic, numerical, tolerance, eps)
            func = _gradients_of(func, len(arrays))
            arrays += gys
            names += [f"cotangent {j} of order {k}" for j in range(len(gys))]


def _gradients_of(func: Function, count: int) -> Function:
    """The function from the `count` inputs of `func`, and its cotangents, to the inputs' gradients."""

    def gradients(*inputs: Variable) -> list[Variable]:
        xs, gys = inputs[:count], inputs[count:]
        wanted = [x for x in xs if x.dtype.kind == "f"]
        return grad(output_variables(func(*xs)), wanted, gys, enable_double_backprop=True, unused="zeros")

    return gradients
