"""Central differences."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_type, bad_value, check_flags, positive
from minigrad.backends.devices import Array, is_array
from minigrad.backends.placement import CPU, device_scope
from minigrad.gradient_check.values import like, on_host


class NondifferentiableError(Exception):
    """The function has a kink or a jump within `eps` of the point that was checked."""


def numerical_grad(
    f: Callable[[], Any],
    inputs: Sequence[Array],
    grad_outputs: Sequence[Array | None],
    eps: float = 1e-3,
    detect_nondifferentiable: bool = False,
    diff_atol: float = 0,
    diff_rtol: float = 1e-2,
    center_outputs: Sequence[Array] | None = None,
) -> list[Array]:
    """The gradient of `sum(f()[i] * grad_outputs[i])` in each of `inputs`, by central differences.

    `f` takes no arguments and reads `inputs`, whose elements are moved in place and put back.
    `detect_nondifferentiable` raises if five points along an element miss their parabola by more than
    `diff_atol + diff_rtol * their range`. `center_outputs` saves the call at the middle one.
    """
    op = "numerical_grad"
    check_flags(op, detect_nondifferentiable=detect_nondifferentiable)
    eps = positive(op, "eps", eps)
    for i, x in enumerate(inputs):
        if not is_array(x) or x.dtype.kind != "f":
            raise bad_type(op, f"inputs[{i}]", "be a floating array", getattr(x, "dtype", type(x)))

    def slope(x: Array, index: tuple[int, ...]) -> float:
        original = np.asarray(CPU.send(x[index]))[()]

        def at(step: float) -> tuple[float, list[Array]]:
            with device_scope(x):
                x[index] = original + step
            # The step that the dtype really took, and copies, as an output may be a view of x.
            return float(x[index]), on_host(f())

        try:
            (low, before), (high, after) = at(-eps), at(eps)
            if high == low:
                raise bad_value(op, "eps", f"be large enough to change {x.dtype} {original}", eps)
            if detect_nondifferentiable:
                middle = at(0)[1] if center_outputs is None else on_host(center_outputs)
                check_smooth([before, at(-eps / 2)[1], middle, at(eps / 2)[1], after], diff_atol, diff_rtol)
        finally:
            with device_scope(x):
                x[index] = original
        return weighted_change(before, after, grad_outputs) / (high - low)

    slopes = [[slope(x, index) for index in np.ndindex(x.shape)] for x in inputs]
    return [like(np.reshape(values, x.shape), x) for x, values in zip(inputs, slopes)]


def weighted_change(before: list[Array], after: list[Array], gys: Sequence[Array | None]) -> float:
    if len(gys) != len(after):
        raise bad_value("gradient_check", "the output gradients", f"number {len(after)}", len(gys))
    total = 0.0
    for low, high, gy in zip(before, after, gys):
        if gy is not None:
            moved = low != high  # For an output that stays at -inf, the difference would be NaN.
            total += dot(high[moved] - low[moved], np.broadcast_to(CPU.send(gy), low.shape)[moved])
    return total


def check_smooth(points: list[list[Array]], atol: float, rtol: float) -> None:
    """Raise unless five evenly spaced evaluations lie close to a parabola, as a smooth function's do."""
    powers = np.vander(np.arange(-2, 3), 3)
    off_parabola = np.eye(5) - powers @ np.linalg.pinv(powers)
    for i, outputs in enumerate(zip(*points)):
        values = np.stack(outputs).reshape(5, -1)
        finite = np.isfinite(values)
        kept = values[:, finite.all(axis=0)]
        kept = kept - kept[2]
        miss = np.sqrt(((off_parabola @ kept) ** 2).sum(axis=0))
        if (finite != finite[2]).any() or (miss > atol + rtol * (kept.max(axis=0) - kept.min(axis=0))).any():
            raise NondifferentiableError(f"output {i} has a kink or a jump within eps of this input")


def compare(what: str, analytic: float, numerical: float, tolerance: float, eps: float) -> None:
    if not (math.isfinite(tolerance) and abs(analytic - numerical) <= tolerance):
        raise AssertionError(
            f"{what}: backward gives a slope of {analytic:.9g} and central differences give {numerical:.9g} "
            f"(tolerance {tolerance:.3g}, eps {eps:g})"
        )


def dot(a: Array, b: Array) -> float:
    return float((CPU.send(a).astype(np.float64) * CPU.send(b)).sum())
