"""NumPy's padding. A mode makes the two borders of one axis from ops, so each has its true gradient."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad._errors import MOST_CELLS, bad_type, bad_value, check_result_size, one_of
from minigrad.backends.devices import sum_dtype
from minigrad.backends.pointwise import ascending
from minigrad.engine import Tensor, Variable
from minigrad.functions import extrema
from minigrad.functions._arguments import floats, on_device
from minigrad.functions.averages import mean
from minigrad.functions.indexing import along
from minigrad.functions.joining import resized
from minigrad.functions.masking import zero_outside
from minigrad.functions.shape import cast, concat, expand_dims, reshape
from minigrad.functions.sums import broadcast_to

# The keyword that each mode takes, and its default.
_KEYWORDS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
    **{mode: {} for mode in ("edge", "wrap", "empty")},
    **{mode: {"reflect_type": "even"} for mode in ("reflect", "symmetric")},
    **{mode: {"stat_length": None} for mode in ("maximum", "minimum", "mean", "median")},
}


@on_device("x")
def pad(x: Tensor, pad_width: Any, mode: str, **keywords: Any) -> Variable:
    """`numpy.pad`. `pad_width` is an integer, a (before, after) pair, or such a pair for each axis.

    | `mode` | Keyword |
    |---|---|
    | "constant" | `constant_values` |
    | "edge", "wrap", "empty" (zeros) | |
    | "reflect", "symmetric" | `reflect_type` |
    | "linear_ramp" | `end_values` |
    | "maximum", "minimum", "mean", "median" | `stat_length` |
    """
    x, defaults = floats("pad", "x", x), _KEYWORDS[one_of("pad", "mode", mode, tuple(_KEYWORDS))]
    if not keywords.keys() <= defaults.keys():
        raise bad_type("pad", f"the keywords of mode {mode!r}", f"be among {list(defaults)}", list(keywords))
    keywords, widths = defaults | keywords, _pairs("pad_width", pad_width, x.ndim, least=0)
    check_result_size("pad", "pad_width", math.prod((widths.sum(axis=1) + x.shape).tolist()))
    odd = one_of("pad", "reflect_type", keywords.pop("reflect_type", "even"), ("even", "odd")) == "odd"
    settings = np.zeros((x.ndim, 2))
    for name, value in keywords.items():
        least = 1 if name == "stat_length" else None
        settings = _pairs(name, max(x.size, 1) if least and value is None else value, x.ndim, least)

    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        if x.shape[axis] == 0 and mode not in ("constant", "empty"):
            rule = f"have values along axis {axis} for mode {mode!r}"
            raise bad_value("pad", "x", rule, f"shape {x.shape}")
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            borders = (_odd_reflection if odd else _copied_borders)(x, axis, widths[axis], mode)
        else:
            borders = [_border(x, axis, s, widths[axis, s], mode, settings[axis, s].item()) for s in (0, 1)]
        x = concat([borders[0], x, borders[1]], axis)
    return x


def _pairs(name: str, value: Any, ndim: int, least: int | None) -> Any:
    """A (before, after) row for each axis: of any numbers, or of integers from `least` up."""
    try:
        pairs = np.broadcast_to(np.asarray(value), (ndim, 2))
    except ValueError:
        raise bad_value("pad", name, f"be a number, a pair or {ndim} pairs", repr(value)) from None
    if pairs.dtype.kind not in ("biuf" if least is None else "iu"):
        raise bad_type("pad", name, "hold numbers" if least is None else "hold integers", repr(value))
    if least is not None and (pairs < least).any():
        raise bad_value("pad", name, f"be at least {least}", repr(value))
    if name == "pad_width" and (pairs > MOST_CELLS).any():
        raise bad_value("pad", name, f"be at most {MOST_CELLS}", repr(value))
    return pairs if least is None else pairs.astype(np.int64)


def _copied_borders(x: Variable, axis: int, widths: Any, mode: Any) -> list[Variable]:
    size = x.shape[axis]
    sources = np.pad(np.arange(size), widths, mode)
    return [x[along(axis, part)] for part in (sources[: widths[0]], sources[widths[0] + size :])]


def _odd_reflection(x: Variable, axis: int, widths: Any, mode: Any) -> list[Variable]:
    """The borders of an odd reflection: the even ones with a sign, plus whole multiples of the two ends."""
    size, borders = x.shape[axis], _copied_borders(x, axis, widths, mode)
    period = size - (mode == "reflect")  # The cells from one mirror to the next.
    if not period:
        return borders
    wide, shape = sum_dtype(x.dtype), resized((1,) * x.ndim, axis, -1)
    ends = [cast(x[along(axis, part)], wide) for part in (slice(1), slice(-1, None))]
    for side, border in enumerate(borders):
        distances = np.arange(widths[side])[:: 1 if side else -1].reshape(shape)
        mirrors = distances // period + 1
        odd = mirrors % 2
        signs, near, far = x.device.send([1 - 2 * odd, mirrors + odd, mirrors - odd])
        # The far end may be infinite, and most borders do not reach it.
        total = cast(border, wide) * signs + ends[side] * near
        if widths[side] > period:
            total = total - zero_outside(far != 0, ends[1 - side]) * far
        borders[side] = cast(total, x.dtype)
    return borders


def _border(x: Variable, axis: int, side: int, width: int, mode: str, setting: Any) -> Variable:
    """The border before (side 0) or after (side 1), for the modes that compute it."""

    def nearest(count: int) -> Variable:
        return x[along(axis, slice(-count, None) if side else slice(count))]

    if mode == "linear_ramp":
        fractions = (np.arange(width) / max(width, 1))[:: -1 if side else 1].copy()
        fractions = x.device.send(fractions.reshape(resized((1,) * x.ndim, axis, width)))
        return (nearest(1) - setting) * fractions + setting
    if mode in _STATISTICS:
        value = expand_dims(_STATISTICS[mode](nearest(setting), axis), axis)
    else:
        value = x.xp.full((), setting, x.dtype)
    return broadcast_to(value, resized(x.shape, axis, width))


def _median(x: Variable, axis: int) -> Variable:
    size, others = x.shape[axis], [a for a in range(x.ndim) if a != axis]
    rows = reshape(x.transpose([*others, axis]), (x.size // size, size))
    order = ascending(rows.array)
    has_nan = x.xp.isnan(rows.array).any(1, keepdims=True)
    middle = x.xp.where(has_nan, order[:, -1:], order[:, (size - 1) // 2 : size // 2 + 1])
    return reshape(mean(rows[np.arange(len(rows))[:, None], middle], 1), [x.shape[a] for a in others])


_STATISTICS: dict[str, Callable[[Variable, int], Variable]] = {
    "maximum": extrema.max,
    "minimum": extrema.min,
    "mean": mean,
    "median": _median,
}
