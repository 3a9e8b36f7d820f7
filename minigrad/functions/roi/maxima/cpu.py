"""The maxima of bins in NumPy, at most a row of bins at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.arrays.cpu import channels_last
from minigrad.backends.devices import Array
from minigrad.backends.layout import move_channels_first
from minigrad.functions.roi.geometry import Regions
from minigrad.functions.roi.rules import Candidates, Integration, Sampling

# The cells and the fractions of some Candidates, along one axis.
_Along = tuple[Array, Array | None]


def bin_maxima(x: Array, regions: Regions, empty: float) -> tuple[Array, Array, Array | None]:
    """The maxima, and the `cells` and `fractions` of their Winners."""
    source = channels_last(x)
    y, cells, fractions = empty_results(source, regions, empty)
    for rows, down, across in candidates_of(regions, source.dtype):
        for box, row in enumerate(rows.tolist()):
            valid = np.flatnonzero(across.counts[box])
            most = down.counts[box].max() * across.counts[box].max()
            for span in blocks.split(len(valid), len(valid) * most * source.shape[3] // blocks.SCRATCH):
                columns = valid[span.slice]
                for i in np.flatnonzero(down.counts[box]):
                    candidates = _of_bins(down, box, i), _of_bins(across, box, columns)
                    y[row, i, columns], *winners = _best_in_strips(source[regions.images[row]], *candidates)
                    cells[row, i, columns] = winners[0]
                    if fractions is not None:
                        fractions[0, row, i, columns], fractions[1, row, i, columns] = winners[1:]
    return move_channels_first(y).astype(x.dtype, copy=False), cells, fractions


def empty_results(source: Array, regions: Regions, empty: float) -> tuple[Array, Array, Array | None]:
    """The results of boxes that are all off the map."""
    shape = (len(regions.boxes), *regions.outsize, source.shape[-1])
    fractions = np.zeros((2, *shape), source.dtype) if isinstance(regions.rule, Sampling) else None
    return np.full(shape, empty, source.dtype), np.full(shape, -1, np.int32), fractions


def candidates_of(regions: Regions, dtype: Any) -> Iterator[tuple[Array, Candidates, Candidates]]:
    assert not isinstance(regions.rule, Integration)
    for rows, sides in regions.size_groups(0):
        down, across = map(regions.rule.candidates, sides)
        yield rows, down.astype(dtype), across.astype(dtype)


def _of_bins(candidates: Candidates, box: int, bins: Any) -> _Along:
    used = (box, bins, slice(candidates.counts[box, bins].max()))
    return candidates.cells[used], None if candidates.fractions is None else candidates.fractions[used]


def _best_in_strips(image: Array, down: _Along, across: _Along) -> list[Array]:
    """`_best`, computed for a few rows of candidates at a time."""
    (rows, fy), best = down, list[Array]()
    for span in blocks.split(len(rows), len(rows) * across[0].size * image.shape[2] // blocks.SCRATCH):
        found = _best(image, (rows[span.slice], None if fy is None else fy[span.slice]), across)
        if best:
            better = (found[0] > best[0]) | (np.isnan(found[0]) & ~np.isnan(best[0]))
            found = [np.where(better, new, old) for new, old in zip(found, best)]
        best = found
    return best


def _best(image: Array, down: _Along, across: _Along) -> list[Array]:
    """For one row of bins: the maxima, their cells, and their two fractions if there are any."""
    (rows, fy), (columns, fx) = down, across
    # Axes: bin, candidate's row, candidate's column, channel.
    top, left = rows[:, None], columns[:, None, :]
    values = image[top, left]
    if fy is not None and fx is not None:
        bottom, right = top + (fy[:, None] > 0), left + (fx[:, None, :] > 0)
        upper = _lerp(values, image[top, right], fx[:, None, :, None])
        lower = _lerp(image[bottom, left], image[bottom, right], fx[:, None, :, None])
        values = _lerp(upper, lower, fy[:, None, None])
    values = values.reshape(len(columns), len(rows) * columns.shape[1], image.shape[2])
    winners = values.argmax(axis=1)  # The first of equals, or the first NaN.
    i, j = np.divmod(winners, columns.shape[1])
    found = [np.take_along_axis(values, winners[:, None], 1)[:, 0]]
    found.append(rows[i] * image.shape[1] + np.take_along_axis(columns, j, 1))
    return found if fy is None or fx is None else [*found, fy[i], np.take_along_axis(fx, j, 1)]


def _lerp(a: Array, b: Array, fraction: Array) -> Array:
    """Linear interpolation. Equal ends give exactly their value, so that rounding breaks no ties."""
    with np.errstate(invalid="ignore"):
        return np.where(a == b, a, a * (1 - fraction) + b * fraction)
