"""Elementwise functions on a GPU, each in one launch."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from minigrad.backends import formulas
from minigrad.backends.devices import Array, Shape
from minigrad.backends.layout import inverse_permutation
from minigrad.backends.placement import device_of, device_scope
from minigrad.backends.pointwise import leaked, where_positive

# A preamble and a first statement for an ElementwiseKernel, which make S float32 or, if T is that, float64.
WIDER = "template <class V> struct Wider { float of; }; template <> struct Wider<double> { double of; };"
COMPUTE_IN_S = "typedef decltype(Wider<T>::of) S;"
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
# generator on the GPU that would have to be seeded apart from NumPy's.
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


def _formula(inputs: str, expression: str, name: str, setup: str = "") -> Any:
    body = f"{COMPUTE_IN_S} {setup} y = T({expression})"
    return cupy.ElementwiseKernel(inputs, "T y", body, f"minigrad_{name}", preamble=WIDER)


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
_times_sech_squared = _formula(
    "float64 rate, float64 height, T values, T x",
    "power * S(4 * height) / ((power + 1) * (power + 1)) * S(values)",
    "times_sech_squared",
    setup="S power = exp(fabs(S(x)) * S(-2 * rate));",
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


def elementwise(function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """`function(*arrays)`, in the memory order of the largest array.

    CuPy iterates in C order. On NHWC maps its reads would be scattered, and the next convolution would have
    to transpose the result back.
    """
    if function is operator.iadd and device_of(arrays[0]).id != cupy.cuda.runtime.getDevice():
        with device_scope(arrays[0]):  # The backward walk adds gradients outside any node.
            return elementwise(function, arrays)
    if isinstance(function, functools.partial) and function.func in _FUSED:
        function = functools.partial(_FUSED[function.func], *function.args)
    function = _FUSED.get(function, function)
    orders = _iteration_order(*[(array.shape, array.strides) for array in arrays])
    if orders is None:
        return function(*arrays)
    order, back = orders
    views = [a if a.ndim == len(order) else a[(None,) * (len(order) - a.ndim)] for a in arrays]
    return function(*[view.transpose(order) for view in views]).transpose(back)


@functools.lru_cache(maxsize=1024)
def _iteration_order(*layouts: tuple[Shape, Shape]) -> tuple[Shape, Shape] | None:
    """The largest array's axis order and its inverse, or None for C order. A layout is (shape, strides)."""
    shape, strides = max(layouts, key=lambda pair: (len(pair[0]), math.prod(pair[0]), 0 not in pair[1]))
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    long = [axis for axis in order if shape[axis] > 1]
    return None if 0 in strides or long == sorted(long) else (tuple(order), inverse_permutation(order))


def floor_divide(a: Array, b: Array) -> Array:
    return _divmod(a, b)[0] if a.dtype.kind == "f" else a // b


def remainder(a: Array, b: Array) -> Array:
    return _divmod(a, b)[1] if a.dtype.kind == "f" else a % b


def at_least(generator: Any, ratio: float, shape: Shape) -> Array:
    return _at_least(generator.randint(2**64, dtype=np.uint64), np.float64(ratio), cupy.empty(shape, bool))
