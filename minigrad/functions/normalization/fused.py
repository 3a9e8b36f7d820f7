"""Fused Numba kernels for `Normalize` and its first backward.

Each is a pass of sums, a little arithmetic on tables, and a pass that combines. Where a sample has its own
statistics and fits the cache, one task does all three for it, so that its memory is read once.
"""

from collections.abc import Callable

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.compiler import exact_kernel
from minigrad.backends.devices import Array
from minigrad.backends.threads import run
from minigrad.functions.normalization.passes import Passes
from minigrad.functions.normalization.statistics import Grouping, Statistics


def normalize(x: Array, gamma: Array, beta: Array, grouping: Grouping) -> tuple[Array, Statistics]:
    width, across_batch, eps = grouping
    passes, statistics = Passes(x), np.zeros((2, *x.shape[:2]))
    if not x.size:
        return np.empty_like(x), Statistics(passes.tables[0], *statistics)
    # The sums are measured from one of the values. If that is an outlier, the variance loses digits, which
    # float64 sums can spare for float32 but not for float64. So that is summed again, from the mean.
    passes.centres[...] = np.repeat(x[: 1 if across_batch else len(x), ::width, 0], width, axis=1)
    affine, x = np.concatenate([gamma, beta], dtype=np.float64), passes.arranged(x)

    def tables(first: int, end: int) -> None:
        given = passes.parts, passes.centres, affine, passes.length
        _forward_tables(*given, width, across_batch, eps, passes.tables, statistics, first, end)

    y = _run_passes(passes, x, x, None, tables, across_batch, rounds=2 if x.dtype == np.float64 else 1)
    return y, Statistics(passes.tables[0], *statistics)


def normalize_backward(
    x: Array, gamma: Array, gy: Array, statistics: Statistics, grouping: Grouping, wanted: tuple[int, ...]
) -> dict[int, Array]:
    width, across_batch, eps = grouping
    passes, found, (centre, offset, variance) = Passes(x), np.zeros((2, *x.shape[:2])), statistics
    if not x.size:
        return {0: np.empty_like(x), 1: found[0], 2: found[1]}
    passes.centres[1] = passes.tables[0] = centre
    given = gamma[0].astype(np.float64), offset, (variance + eps) ** -0.5, passes.length

    def tables(first: int, end: int) -> None:
        _backward_tables(passes.parts, *given, width, across_batch, passes.tables, found, first, end)

    x, gy = passes.arranged(x), passes.arranged(gy)
    return {0: _run_passes(passes, gy, x, gy, tables, across_batch), 1: found[0], 2: found[1]}


def _run_passes(
    passes: Passes,
    a: Array,
    x: Array,
    b: Array | None,
    tables: Callable[[int, int], None],
    across_batch: bool,
    rounds: int = 1,
) -> Array:
    """Take the moments of `a` and `x`, call `tables` on a range of samples, and combine `x` and `b`."""
    out, batch = np.empty(x.shape, x.dtype), len(x)
    if across_batch or x[0].size > blocks.SCRATCH or batch < 4:
        for _ in range(rounds):
            run(lambda span: passes.moments(a, x, *span), passes.spans())
            tables(0, batch)
        run(lambda span: passes.combine(x, b, out, *span), passes.spans())
        return passes.restored(out)

    def whole(samples: blocks.Span) -> None:
        items = [n * passes.items_each for n in samples]
        for _ in range(rounds):
            passes.moments(a, x, *items)
            tables(*samples)
        passes.combine(x, b, out, *items)

    run(whole, blocks.split(batch, blocks.even(x.size // blocks.STREAM)))
    return passes.restored(out)


@exact_kernel
def _forward_tables(
    parts: Array,
    centres: Array,
    affine: Array,
    length: int,
    width: int,
    across_batch: bool,
    eps: float,
    tables: Array,
    statistics: Array,
    first: int,
    end: int,
) -> None:
    samples = end - first if across_batch else 1
    for start in range(first, end, samples):
        for low in range(0, parts.shape[3], width):
            total = squares = 0.0
            for n in range(start, start + samples):
                for chunk in range(parts.shape[2]):
                    for c in range(low, low + width):
                        total += parts[0, n, chunk, c]
                        squares += parts[1, n, chunk, c]
            pivot, distance = np.float64(centres[0, start, low]), total / (samples * width * length)
            variance = squares / (samples * width * length) - distance * distance
            variance = 0.0 if variance < 0 else variance
            centre = tables.dtype.type(pivot + distance)
            offset, inverse = (pivot - centre) + distance, 1 / np.sqrt(variance + eps)
            for n in range(start, start + samples):
                for c in range(low, low + width):
                    scale = affine[0, c] * inverse
                    centres[0, n, c] = centres[1, n, c] = tables[0, n, c] = centre
                    tables[1, n, c], tables[2, n, c] = scale, affine[1, c] - offset * scale
                    statistics[0, n, c], statistics[1, n, c] = offset, variance


@exact_kernel
def _backward_tables(
    parts: Array,
    gamma: Array,
    offset: Array,
    inverse: Array,
    length: int,
    width: int,
    across_batch: bool,
    tables: Array,
    found: Array,
    first: int,
    end: int,
) -> None:
    samples = end - first if across_batch else 1
    for start in range(first, end, samples):
        for low in range(0, parts.shape[3], width):
            of_gamma = of_beta = 0.0
            for n in range(start, start + samples):
                for c in range(low, low + width):
                    total = products = 0.0
                    for chunk in range(parts.shape[2]):
                        total += parts[0, n, chunk, c]
                        products += parts[1, n, chunk, c]
                    found[0, n, c], found[1, n, c] = (products - total * offset[n, c]) * inverse[n, c], total
                    of_gamma += gamma[c] * found[0, n, c]
                    of_beta += gamma[c] * total
            count, scale = samples * width * length, inverse[start, low]
            slope = -of_gamma / count * scale * scale
            shift = -(of_beta / count * scale + slope * offset[start, low])
            for n in range(start, start + samples):
                for c in range(low, low + width):
                    tables[1, n, c], tables[2, n, c], tables[3, n, c] = slope, shift, gamma[c] * scale
