"""RoIAlign, against a loop over every sample of every bin."""

import functools
import itertools
import math

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, labels, normal, positive


def bilinear(image, y, x):
    _, height, width = image.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    top, left = int(y), int(x)
    bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
    upper = image[:, top, left] * (1 - (x - left)) + image[:, top, right] * (x - left)
    lower = image[:, bottom, left] * (1 - (x - left)) + image[:, bottom, right] * (x - left)
    return upper * (1 - (y - top)) + lower * (y - top)


def trilinear(volume, z, y, x):
    depth = volume.shape[1]
    if not -1 <= z <= depth:
        return 0
    z = min(max(z, 0), depth - 1)
    front, back = (bilinear(volume[:, k], y, x) for k in (int(z), min(int(z) + 1, depth - 1)))
    return front * (1 - z % 1) + back * (z % 1)


def samples(start, end, bins, ratio, aligned):
    """For each bin of one axis, where it is sampled."""
    length = end - start if aligned else max(end - start, 1)
    count = ratio or math.ceil(length / bins)
    return [[start + (i + (j + 0.5) / count) * length / bins for j in range(count)] for i in range(bins)]


def align(x, rois, roi_indices, outsize, spatial_scale, sampling_ratio=None, aligned=False, box_grad=False):
    """The mean of each bin's samples, on a plane or in a volume."""
    n, interpolate = x.ndim - 2, bilinear if x.ndim == 4 else trilinear
    bins, ratios = (v if isinstance(v, tuple) else (v,) * n for v in (outsize, sampling_ratio))
    out = np.zeros((len(rois), x.shape[1], *bins))
    for r, box in enumerate(rois.astype(float) * spatial_scale - 0.5 * aligned):
        axes = [samples(box[a], box[a + n], bins[a], ratios[a], aligned) for a in range(n)]
        for at in np.ndindex(bins):
            points = list(itertools.product(*(axis[i] for axis, i in zip(axes, at))))
            total = sum(interpolate(x[int(roi_indices[r])], *point) for point in points)
            out[r, :, *at] = total / max(len(points), 1)
    return out


def max_align(
    x, rois, roi_indices, outsize, spatial_scale, sampling_ratio=None, aligned=False, empty=-np.inf
):
    bins, ratios = (v if isinstance(v, tuple) else (v, v) for v in (outsize, sampling_ratio))
    out, (height, width) = np.full((len(rois), x.shape[1], *bins), float(empty)), x.shape[2:]
    for r, (y1, x1, y2, x2) in enumerate(rois.astype(float) * spatial_scale - 0.5 * aligned):
        for i, ys in enumerate(samples(y1, y2, bins[0], ratios[0], aligned)):
            for j, xs in enumerate(samples(x1, x2, bins[1], ratios[1], aligned)):
                live = [(p, q) for p in ys for q in xs if -1 <= p <= height and -1 <= q <= width]
                if live:
                    out[r, :, i, j] = np.max([bilinear(x[roi_indices[r]], *place) for place in live], axis=0)
    return out


def five(rois, images):
    """From y-first boxes and their images to (batch, x1, y1, x2, y2)."""
    return np.column_stack([images, rois[:, [1, 0, 3, 2]]])


def four(rois):
    return rois[:, [2, 1, 4, 3]], rois[:, 0].astype(int)


def pyramid(*xs, rois, roi_indices, outsize, scales, levels=None, **options):
    out = np.zeros((len(rois), xs[0].shape[1], *np.broadcast_to(outsize, 2)))
    for r, (y1, x1, y2, x2) in enumerate(rois):
        # The standard pyramid: a box of 224 pixels is pooled at stride 16, and each halving is a level down.
        side = math.sqrt(max(y2 - y1, 0) * max(x2 - x1, 0))
        level = sum(side >= 14 / scale for scale in scales[1:]) if levels is None else levels[r]
        out[r] = align(xs[level], rois[r : r + 1], roi_indices[r : r + 1], outsize, scales[level], **options)
    return out


def random_boxes(count, extent, largest):
    rng = np.random.default_rng(count)
    corners = rng.uniform(-0.1 * extent, extent, (count, 2))
    return np.hstack([corners, corners + rng.uniform(0, largest, (count, 2))]).astype(np.float32)


X = normal(2, 3, 18, 9)
BOXES = np.array(
    [
        [1.3, 0.6, 14.9, 7.2],
        [0, 0, 18, 9],
        [-4.2, -3.1, 5.5, 4.4],  # over the near edges
        [12.5, 5.25, 24, 13],  # over the far edges
        [30, 30, 40, 40],  # wholly outside
        [4.5, 3.5, 4.5, 3.5],  # of no size
        [9.7, 6.1, 2.2, 1.4],  # inverted
        [7.1, 2.2, 7.3, 2.25],  # within one cell
        [-60.3, -41.7, 95.9, 70.1],  # far larger than the map
    ],
    np.float32,
)
IMAGES = labels(2, len(BOXES))


def on_map(x=X, rois=BOXES, roi_indices=IMAGES, **options):
    return Call(x, rois=rois, roi_indices=roi_indices, **{"outsize": 2, "spatial_scale": 1, **options})


MAPS = [normal(2, 3, 24, 20), normal(2, 3, 12, 10), normal(2, 3, 6, 5)]
SIDES = np.array([300, 20, 112, 0, 111, 224, 900, 150])[:, None]
SQUARES = np.hstack([np.full((8, 2), 3.25), np.hstack([SIDES, SIDES]) + 3.25])


def on_pyramid(xs=MAPS, rois=SQUARES, **options):
    options = {"outsize": 3, "scales": [1 / 4, 1 / 8, 1 / 16], "sampling_ratio": 2, **options}
    return Call(*xs, rois=rois, roi_indices=labels(2, len(rois)), **options)


def with_row(array, row, value):
    changed = array.astype(np.result_type(array, value))
    changed[row] = value
    return changed


def invalid(pattern, call):
    return Bad(call, ValueError, pattern)


BAD = [
    invalid("rois must be finite, got .*nan.* in row 2", on_map(rois=with_row(BOXES, (2, 1), np.nan))),
    invalid("rois must be finite, got .*inf.* in row 5", on_map(rois=with_row(BOXES, (5, 3), np.inf))),
    *(
        invalid(rf"in \[0, 2\), got {i} in row 3", on_map(roi_indices=with_row(IMAGES, 3, i)))
        for i in (7000, -1, 2, 0.5)
    ),
    invalid(r"\(y1, x1, y2, x2\).*\(batch, x1, y1, x2, y2\).*\(9, 5\)", on_map(rois=np.zeros((9, 5)))),
    invalid(r"roi_indices must have shape \(9,\), got \(2,\)", on_map(roi_indices=IMAGES[:2])),
    invalid("outsize must be at least 1, got 0", on_map(outsize=0)),
    invalid("spatial_scale must be positive, got 0", on_map(spatial_scale=0)),
    invalid("x must be 4-dimensional", on_map(X[0])),
    invalid("x must have no empty spatial axis", on_map(X[:, :, :0])),
]
ZERO_RATIO = invalid(r"\(None is automatic\) must be at least 1, got 0", on_map(sampling_ratio=0))
EMPTY = [
    on_map(rois=BOXES[:0], roi_indices=IMAGES[:0]),
    on_map(X[:0], BOXES[:0], IMAGES[:0]),
    on_map(X[:, :0]),
]
# No sample and no bin edge of these is near a kink, in any dtype.
SMOOTH = BOXES.astype(float) + np.array([0.0137, 0.0411, 0.0723, 0.0291])
FIVE = five(BOXES, IMAGES)
BAD_FIVE = [
    (BOXES, r"\(batch, x1, y1, x2, y2\).*, x2.*\).*got shape \(9, 4\)"),
    (with_row(FIVE, (4, 2), np.nan), "must be finite, got .*nan.* in row 4"),
    *(
        (with_row(FIVE, (1, 0), i), rf"the first column of .* in \[0, 2\), got {i} in row 1")
        for i in (7000.0, -1.0, 0.5)
    ),
]
VOLUME = normal(2, 2, 4, 6, 5)
CUBOIDS = np.array(
    [
        [0.31, 0.63, 0.27, 2.93, 4.71, 3.89],
        [-2.13, 3.37, -1.71, 1.57, 9.11, 7.23],
        [2.61, 4.43, 3.13, 1.19, 1.07, 3.33],
        [9, 0, 0, 12, 4, 4],
    ]
)


def in_volume(x=VOLUME, rois=CUBOIDS, **options):
    return on_map(x, rois, labels(2, len(rois)), **options)


def box_input(call):
    """The same call, with the boxes as its last differentiable input."""
    options = dict(call.options)
    return Call(*call.inputs, options.pop("rois").astype(float), **options)


def five_columns(x=X, rois=FIVE, **options):
    return Call(x, rois=rois, **{"outh": 2, "outw": 3, "spatial_scale": 1, **options})


def large_map(**options):
    return on_map(normal(2, 40, 50, 60), random_boxes(200, 55, 25), labels(2, 200), outsize=7, **options)


ROWS = [
    Row(
        "roi_average_align_2d",
        F.roi_average_align_2d,
        align,
        [
            on_map(outsize=(3, 2)),
            on_map(outsize=4, spatial_scale=0.6, sampling_ratio=2),
            on_map(sampling_ratio=(None, 3), roi_indices=IMAGES.astype(np.uint8)),
            on_map(outsize=(1, 5), aligned=True),
            on_map(
                outsize=3, spatial_scale=0.7, sampling_ratio=2, aligned=True, rois=BOXES.astype(np.float16)
            ),
            # Samples exactly on -1 and on the map's size count.
            on_map(
                rois=np.array([[-2, -2, 2, 2], [15, 6, 19, 10]]),
                roi_indices=np.array([1.0, 0]),
                sampling_ratio=1,
            ),
            on_map(normal(2, 2, 1, 1)),
        ],
        EMPTY,
        [*BAD, ZERO_RATIO],
        large=[large_map(sampling_ratio=2)],
    ),
    Row(
        "roi_pyramid_align_2d",
        lambda *xs, **options: F.roi_pyramid_align_2d(xs, **options),
        pyramid,
        [
            on_pyramid(),
            on_pyramid(scales=(1 / 8, 1 / 16, 1 / 32), sampling_ratio=None, aligned=True),
            on_pyramid(levels=np.array([2, 0, 2, 0, 0, 2, 2, 0])),  # leaves a level with no box
        ],
        [on_pyramid(rois=SQUARES[:0])],
        [
            invalid("xs must hold at least one map", on_pyramid([])),
            invalid("scales must have one value for each of the 3 maps", on_pyramid(scales=[0.25])),
            invalid(r"levels must .* in \[0, 3\), got 3 in row 3", on_pyramid(levels=np.arange(8))),
            invalid(
                r"xs\[2\] must have xs\[0\]'s batch and channels", on_pyramid([*MAPS[:2], MAPS[2][:, :2]])
            ),
            Bad(
                on_pyramid([*MAPS[:2], MAPS[2].astype("f")]),
                TypeError,
                r"xs\[2\] must have .* dtype, float64",
            ),
        ],
        large=[
            on_pyramid(
                [normal(2, 40, 96 >> i, 96 >> i) for i in range(3)], random_boxes(400, 380, 300), outsize=7
            )
        ],
    ),
    Row(
        "roi_average_align_2d:box_grad",
        functools.partial(F.roi_average_align_2d, box_grad=True),
        align,
        [
            box_input(on_map(rois=SMOOTH, outsize=(3, 2))),
            box_input(on_map(rois=SMOOTH, spatial_scale=0.7, sampling_ratio=2, aligned=True)),
        ],
        [box_input(call) for call in EMPTY],
        [],
        large=[box_input(large_map(sampling_ratio=2))],
    ),
    Row(
        "roi_average_align_2d:five_columns",
        F.roi_average_align_2d,
        lambda x, rois, outh, outw, spatial_scale, sampling_ratio=0: align(
            x, *four(rois), (outh, outw), spatial_scale, sampling_ratio
        ),
        [
            five_columns(spatial_scale=0.6, **ratio)
            for ratio in ({}, {"sampling_ratio": 0}, {"sampling_ratio": (1, 2)})
        ],
        [five_columns(rois=FIVE[:0])],
        [
            *(invalid(text, five_columns(rois=rois)) for rois, text in BAD_FIVE),
            Bad(five_columns(outw=None), TypeError, "outh and outw must be an integer, got None"),
            Bad(
                on_map(outh=2, outw=2),
                TypeError,
                "either roi_indices and outsize, or outh and outw, got both",
            ),
        ],
    ),
    Row(
        "roi_pyramid_align_2d:box_grad",
        lambda *inputs, **options: F.roi_pyramid_align_2d(inputs[:-1], inputs[-1], box_grad=True, **options),
        lambda *inputs, **options: pyramid(*inputs[:-1], rois=inputs[-1], **options),
        [box_input(on_pyramid(rois=SMOOTH * 4, levels=np.arange(9) % 2 * 2, sampling_ratio=(None, 2)))],
        [box_input(on_pyramid(rois=SQUARES[:0]))],
        [],
    ),
    Row(
        "roi_average_align_3d",
        F.roi_average_align_3d,
        align,
        [
            in_volume(outsize=(2, 3, 2)),
            in_volume(spatial_scale=0.8, sampling_ratio=(1, None, 2), aligned=True),
        ],
        [in_volume(rois=CUBOIDS[:0]), in_volume(VOLUME[:, :0])],
        [
            invalid(r"rois must be \(R, 6\) as \(z1, y1, x1, z2, y2, x2\)", in_volume(rois=BOXES)),
            invalid("must be finite, got .* in row 1", in_volume(rois=with_row(CUBOIDS, (1, 5), np.inf))),
            invalid("x must be 5-dimensional", in_volume(X)),
            invalid("outsize must be an integer or 3 of them", in_volume(outsize=(2, 2))),
            invalid("sampling_ratio must be None, an integer or 3 of", in_volume(sampling_ratio=(2, 2))),
        ],
        large=[
            in_volume(normal(2, 40, 12, 14, 16), np.tile(CUBOIDS, (15, 1)) * positive(60, 6) * 2, outsize=4)
        ],
    ),
    Row(
        "roi_average_align_3d:box_grad",
        functools.partial(F.roi_average_align_3d, box_grad=True),
        align,
        [box_input(in_volume(rois=CUBOIDS + 0.0137, outsize=(2, 1, 3), sampling_ratio=(2, None, 1)))],
        [box_input(in_volume(rois=CUBOIDS[:0]))],
        [],
    ),
    Row(
        "roi_max_align_2d",
        F.roi_max_align_2d,
        max_align,
        [
            on_map(outsize=(3, 2), empty=0),
            on_map(outsize=4, spatial_scale=0.6, sampling_ratio=(2, 3), empty=-2),
            on_map(sampling_ratio=(None, 2), aligned=True, empty=1),
            on_map(normal(2, 2, 1, 1), empty=0),
        ],
        EMPTY,
        [*BAD, ZERO_RATIO, Bad(on_map(empty="0"), TypeError, "empty must be a real number, got '0'")],
        large=[large_map(sampling_ratio=2, empty=0)],
    ),
]
