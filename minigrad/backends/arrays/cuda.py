"""Matrix products, sums and changes of layout on a GPU. float16 stays float16: cuBLAS sums it in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from minigrad.backends.devices import Array, Shape
from minigrad.backends.launch import BLOCK, WARP, Source, parts
from minigrad.backends.layout import inverse_permutation, is_channels_last, memory_order, move_channels_last
from minigrad.backends.settings import config

TRANSPOSE = Source("backends/arrays/transpose.cu")

# Outputs that a sum needs to keep a GPU busy.
WIDE = 1 << 16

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
    lead = max(arrays, key=lambda array: (array.ndim, array.size, 0 not in array.strides))
    if lead.flags.c_contiguous or 0 in lead.strides:
        return function(*arrays)
    order = memory_order(lead)
    views = [array[(None,) * (lead.ndim - array.ndim)].transpose(order) for array in arrays]
    return function(*views).transpose(inverse_permutation(order))


def floor_divide(a: Array, b: Array) -> Array:
    return _divmod(a, b)[0] if a.dtype.kind == "f" else a // b


def remainder(a: Array, b: Array) -> Array:
    return _divmod(a, b)[1] if a.dtype.kind == "f" else a % b


def at_least(generator: Any, ratio: float, shape: Shape) -> Array:
    return _at_least(generator.randint(2**64, dtype=np.uint64), np.float64(ratio), cupy.empty(shape, bool))


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """The float64 sums over `axes`, in C order but in any shape."""
    if not axes:
        return x.astype("float64", order="C")
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    columns = math.prod(x.shape[axis] for axis in kept)
    matrix = x.transpose([axis for axis in memory_order(x) if axis in axes] + kept)
    if not (1 < columns < WIDE < x.size and matrix.flags.c_contiguous):
        return x.sum(axes, "float64")
    # A bias's gradient. CuPy would give these few columns a few blocks, so lay rows side by side first.
    flat, width = matrix.reshape(-1), WIDE // columns * columns
    whole = x.size // width * width
    sums = flat[:whole].reshape(-1, width).sum(0, "float64")
    sums[: x.size - whole] += flat[whole:]
    return sums.reshape(-1, columns).sum(0)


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
