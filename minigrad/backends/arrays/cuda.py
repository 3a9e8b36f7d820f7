"""Matrix products and changes of layout on a GPU. float16 stays float16: cuBLAS sums it in float32."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from minigrad.backends import formulas
from minigrad.backends.arrays.sums_cuda import total as total
from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import BLOCK, WARP, Source, parts
from minigrad.backends.layout import inverse_permutation, is_channels_last, move_channels_last
from minigrad.backends.placement import device_of, device_scope
from minigrad.backends.pointwise import leaked, where_positive
from minigrad.backends.settings import config

TRANSPOSE = Source("backends/arrays/transpose.cu")

# A preamble and a first statement for an ElementwiseKernel, which make S float32 or, if T is that, float64.
WIDER = "template <class V> struct Wider { float of; }; template <> struct Wider<double> { double of; };"
COMPUTE_IN_S = "typedef decltype(Wider<T>::of) S;"

# The first thread of each run of equal places adds up that run.
_add_runs = cupy.ElementwiseKernel(
    "raw int64 places, raw T values, int64 count",
    "raw T out",
    """
    if (places[i] >= 0 && (i == 0 || places[i - 1] != places[i])) {
        T total = out[places[i]];
        for (long long j = i; j < count && places[j] == places[i]; ++j) total += values[j];
        out[places[i]] = total;
    }
    """,
    "minigrad_add_runs",
)
# As Python divides. CuPy's own takes the floor of a rounded quotient, so that 1 // 0.1 is 10 and not 9.
_divmod = cupy.ElementwiseKernel(
    "T a, T b",
    "T quotient, T remainder",
    """
    double x = a, y = b, rest = fmod(x, y), times = y == 0 ? x / y : round((x - rest) / y);
    bool opposite = rest != 0 && y != 0 && (rest < 0) != (y < 0);
    quotient = T(opposite ? times - 1 : times);
    remainder = T(opposite ? rest + y : rest);
    """,
    "minigrad_divmod",
)
# Draw i of SplitMix64 depends only on the seed and i. So a mask needs one number from the host, and no
# generator on the card that would have to be seeded apart from NumPy's.
_at_least = cupy.ElementwiseKernel(
    "uint64 seed, float64 ratio",
    "bool kept",
    """
    unsigned long long z = seed + (i + 1ULL) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    kept = double((z ^ (z >> 31)) >> 11) / double(1ULL << 53) >= ratio;
    """,
    "minigrad_at_least",
)


def _formula(inputs: str, expression: str, name: str) -> Any:
    return cupy.ElementwiseKernel(
        inputs, "T y", f"{COMPUTE_IN_S} y = T({expression})", f"minigrad_{name}", preamble=WIDER
    )


_where_positive = _formula("T x, T signs", "S(signs) > 0 ? S(x) : S(0)", "where_positive")
_leaked = _formula("float64 slope, T x, T signs", "S(signs) > 0 ? S(x) : S(x) * S(slope)", "leaked")
_logistic = _formula("T x", "exp(min(S(x), S(0))) / (1 + exp(-fabs(S(x))))", "logistic")
_cross_entropy = _formula(
    "T x, T t",
    "(S(t) == (S(x) > 0) ? S(0) : S(x) * ((S(x) > 0) - S(t))) + log1p(exp(-fabs(S(x))))",
    "cross_entropy",
)
_huber = _formula(
    "float64 delta, T x",
    "fabs(S(x)) <= S(delta) ? S(x) * S(x) / 2 : S(delta) * (fabs(S(x)) - S(delta) / 2)",
    "huber",
)
_times_sech_squared = cupy.ElementwiseKernel(
    "float64 rate, float64 height, T values, T x",
    "T y",
    COMPUTE_IN_S
    + """
    S power = exp(fabs(S(x)) * S(-2 * rate));
    y = T(power * S(4 * height) / ((power + 1) * (power + 1)) * S(values));
    """,
    "minigrad_times_sech_squared",
    preamble=WIDER,
)
_logistic_error = _formula(
    "T x, T t", "((S(x) > 0) - S(t)) + (S(x) > 0 ? -1 : 1) / (1 + exp(fabs(S(x))))", "logistic_error"
)
# The same functions in one launch each.
_FUSED: dict[Any, Any] = {
    where_positive: _where_positive,
    leaked: _leaked,
    formulas.logistic: _logistic,
    formulas.binary_cross_entropy: _cross_entropy,
    formulas.huber: _huber,
    formulas.times_sech_squared: _times_sech_squared,
    formulas.logistic_error: _logistic_error,
}


def matmul(a: Array, b: Array) -> Array:
    return cupy.matmul(a, b)


def swap_last_axes(a: Array) -> Array:
    """(B, R, S) to a contiguous (B, S, R)."""
    batch, rows, columns = a.shape
    if 1 in (rows, columns) or not a.flags.c_contiguous:
        return cupy.ascontiguousarray(a.transpose(0, 2, 1))
    out = cupy.empty((batch, columns, rows), a.dtype)
    tiles = batch * parts(rows, WARP) * parts(columns, WARP)
    TRANSPOSE.launch("swap_last_axes", a.dtype, tiles * BLOCK, a, out, rows, columns)
    return out


def channels_last(x: Array) -> Array:
    """(N, C, ...) to a contiguous (N, ..., C). Free if memory is in that order."""
    if not x.flags.c_contiguous:
        return cupy.ascontiguousarray(move_channels_last(x))
    n, channels, *size = x.shape
    return swap_last_axes(x.reshape(n, channels, math.prod(size))).reshape(n, *size, channels)


def channels_first(x: Array) -> Array:
    """Any array as a contiguous one. Free if it is that already."""
    if x.flags.c_contiguous:
        return x
    if not is_channels_last(x):
        return x.copy()
    n, channels, *size = x.shape
    return swap_last_axes(move_channels_last(x).reshape(n, math.prod(size), channels)).reshape(x.shape)


def streamed(function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """CuPy walks and writes in C order. On channels-last maps its reads would be scattered, and the next
    convolution would have to transpose the result back.
    """
    if function is operator.iadd and device_of(arrays[0]).id != cupy.cuda.runtime.getDevice():
        with device_scope(arrays[0]):  # The backward walk adds gradients outside any node.
            return streamed(function, arrays)
    if isinstance(function, functools.partial) and function.func in _FUSED:
        function = functools.partial(_FUSED[function.func], *function.args)
    function = _FUSED.get(function, function)
    orders = _walking_order(*[(array.shape, array.strides) for array in arrays])
    if orders is None:
        return function(*arrays)
    order, back = orders
    views = [
        array if array.ndim == len(order) else array[(None,) * (len(order) - array.ndim)] for array in arrays
    ]
    return function(*[view.transpose(order) for view in views]).transpose(back)


@functools.lru_cache(maxsize=1024)
def _walking_order(*layouts: tuple[Shape, Shape]) -> tuple[Shape, Shape] | None:
    """From shapes and strides: the largest array's order in memory and its inverse, or None for C order."""
    shape, strides = max(
        layouts, key=lambda layout: (len(layout[0]), math.prod(layout[0]), 0 not in layout[1])
    )
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    long = [axis for axis in order if shape[axis] > 1]
    return None if 0 in strides or long == sorted(long) else (tuple(order), inverse_permutation(order))


def floor_divide(a: Array, b: Array) -> Array:
    return _divmod(a, b)[0] if a.dtype.kind == "f" else a // b


def remainder(a: Array, b: Array) -> Array:
    return _divmod(a, b)[1] if a.dtype.kind == "f" else a % b


def at_least(generator: Any, ratio: float, shape: Shape) -> Array:
    return _at_least(generator.randint(2**64, dtype=np.uint64), np.float64(ratio), cupy.empty(shape, bool))


def add_at(out: Array, index: Any, values: Array) -> None:
    """`numpy.add.at` for a contiguous `out`."""
    if not config.deterministic:
        cupy.add.at(out, index, values)
        return
    places = cupy.arange(out.size, dtype="int64").reshape(out.shape)[index].reshape(-1)
    add_in_order(out, places, values.reshape(-1).astype(out.dtype, copy=False))


def add_in_order(out: Array, places: Array, values: Array) -> None:
    """Add values at flat places of a contiguous array, with no atomics. A place of -1 is nowhere."""
    order = cupy.argsort(places)  # CuPy's sort is stable.
    _add_runs(places[order], values[order], places.size, out.reshape(-1), size=places.size)
