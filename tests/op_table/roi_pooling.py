"""RoI pooling against slices of the map, and precise pooling against quadrature."""

import decimal
import itertools
import math
from fractions import Fraction

import numpy as np

import minigrad.functions as F

from .roi import BAD, BAD_FIVE, BOXES, EMPTY, FIVE, SMOOTH, box_input, five_columns, four, large_map, on_map
from .row import Bad, Row, distinct, normal


def rounded(value):
    return int(decimal.Decimal(float(value)).to_integral_value(decimal.ROUND_HALF_UP))


def cells(start, end, bins, inclusive):
    start, width = rounded(start), Fraction(max(rounded(end) - rounded(start) + inclusive, 1), bins)
    edges = [(start + math.floor(i * width), start + math.ceil((i + 1) * width)) for i in range(bins)]
    return [slice(max(first, 0), max(stop, 0)) for first, stop in edges]


def pooled(reduce, x, rois, roi_indices, outsize, spatial_scale, empty, inclusive=False):
    bins = outsize if isinstance(outsize, tuple) else (outsize, outsize)
    out = np.full((len(rois), x.shape[1], *bins), float(empty))
    for r, (y1, x1, y2, x2) in enumerate(rois.astype(float) * spatial_scale):
        for i, rows in enumerate(cells(y1, y2, bins[0], inclusive)):
            for j, columns in enumerate(cells(x1, x2, bins[1], inclusive)):
                if (part := x[roi_indices[r], :, rows, columns]).size:
                    out[r, :, i, j] = reduce(part, axis=(1, 2))
    return out


def fast_rcnn(x, rois, outh, outw, spatial_scale):
    return pooled(np.max, x, *four(rois), (outh, outw), spatial_scale, 0, inclusive=True)


def surface(image, ys, xs):
    """The interpolated map at a grid of coordinates."""
    down, across = (
        np.maximum(1 - abs(p[:, None] - np.arange(n)), 0) for p, n in zip((ys, xs), image.shape[1:])
    )
    return np.einsum("ph,chw,qw->cpq", down, image, across)


def midpoints(low, high):
    """Points and weights of a rule that is exact for what is linear between whole numbers."""
    cuts = np.array([low, *range(math.floor(low) + 1, math.ceil(high)), high])
    return (cuts[1:] + cuts[:-1]) / 2, np.diff(cuts) / (high - low)


def precise(x, rois, roi_indices, outsize, spatial_scale):
    bins = outsize if isinstance(outsize, tuple) else (outsize, outsize)
    out = np.zeros((len(rois), x.shape[1], *bins))
    for r, (y1, x1, y2, x2) in enumerate(rois.astype(float) * spatial_scale):
        if y2 > y1 and x2 > x1:
            for i, down in enumerate(itertools.pairwise(np.linspace(y1, y2, bins[0] + 1))):
                for j, across in enumerate(itertools.pairwise(np.linspace(x1, x2, bins[1] + 1))):
                    (ys, wy), (xs, wx) = midpoints(*down), midpoints(*across)
                    out[r, :, i, j] = surface(x[roi_indices[r]], ys, xs) @ wx @ wy
    return out


PEAKS = distinct(2, 3, 18, 9)
# Halves, which round away from zero, and a side of 29 cells, where 7 * (29 / 7) in floats is past the box.
HALVES = np.array(
    [[0.5, 1.5, 6.5, 4.5], [-2.5, -0.5, 2.5, 3.5], [-20, 0, 9, 4], [0.49999999999999994, 0, 3, 3]]
)
SAMPLES = [
    {"outsize": (3, 2)},
    {"outsize": 4, "spatial_scale": 0.6},
    {"rois": HALVES, "roi_indices": np.array([0, 1, 1, 0]), "outsize": (7, 2)},
]

ROWS = [
    Row(
        "roi_average_pooling_2d",
        F.roi_average_pooling_2d,
        lambda x, **options: pooled(np.mean, x, **options, empty=0),
        [on_map(**options) for options in SAMPLES],
        EMPTY,
        BAD,
        large=[large_map()],
    ),
    Row(
        "roi_max_pooling_2d",
        F.roi_max_pooling_2d,
        lambda x, empty=-np.inf, **options: pooled(np.max, x, **options, empty=empty),
        [on_map(PEAKS, **options, empty=-3) for options in SAMPLES],
        EMPTY,
        BAD,
        large=[large_map(empty=0)],
    ),
    Row(
        "roi_pooling_2d",
        F.roi_pooling_2d,
        fast_rcnn,
        [five_columns(PEAKS, outh=3, outw=2, spatial_scale=scale) for scale in (1, 0.6)],
        [five_columns(rois=FIVE[:0])],
        [
            *(Bad(five_columns(rois=rois), ValueError, text) for rois, text in BAD_FIVE),
            Bad(five_columns(outw=0), ValueError, "outh and outw must be at least 1"),
        ],
    ),
    Row(
        "roi_precise_pooling_2d",
        F.roi_precise_pooling_2d,
        precise,
        [
            on_map(rois=BOXES, outsize=(3, 2)),
            box_input(on_map(rois=SMOOTH, outsize=(3, 2))),
            box_input(on_map(rois=SMOOTH, outsize=(1, 5), spatial_scale=0.7)),
            box_input(on_map(normal(2, 2, 1, 1), rois=SMOOTH, spatial_scale=0.3)),
        ],
        [*EMPTY, *map(box_input, EMPTY)],
        BAD,
        large=[box_input(large_map())],
    ),
]
