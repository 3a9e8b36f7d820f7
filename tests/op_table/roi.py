"""RoIAlign, against a loop over every sample of every bin."""

import math

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, labels, normal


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


def samples(start, end, bins, ratio, aligned):
    """For each bin of one axis, where it is sampled."""
    length = end - start if aligned else max(end - start, 1)
    count = ratio or math.ceil(length / bins)
    return [[start + (i + (j + 0.5) / count) * length / bins for j in range(count)] for i in range(bins)]


def align(x, rois, roi_indices, outsize, spatial_scale, sampling_ratio=None, aligned=False):
    bins, ratios = (v if isinstance(v, tuple) else (v, v) for v in (outsize, sampling_ratio))
    out = np.zeros((len(rois), x.shape[1], *bins))
    for r, (box, image) in enumerate(zip(rois.astype(float), roi_indices)):
        y1, x1, y2, x2 = box * spatial_scale - (0.5 if aligned else 0)
        for i, ys in enumerate(samples(y1, y2, bins[0], ratios[0], aligned)):
            for j, xs in enumerate(samples(x1, x2, bins[1], ratios[1], aligned)):
                total = sum(bilinear(x[int(image)], p, q) for p in ys for q in xs)
                out[r, :, i, j] = total / max(len(ys) * len(xs), 1)
    return out


def pyramid(*xs, rois, roi_indices, outsize, scales, levels=None, **options):
    out = np.zeros((len(rois), xs[0].shape[1], outsize, outsize))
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
            # Samples exactly on -1 and on the map's size are live.
            on_map(
                rois=np.array([[-2, -2, 2, 2], [15, 6, 19, 10]]),
                roi_indices=np.array([1.0, 0]),
                sampling_ratio=1,
            ),
            on_map(normal(2, 2, 1, 1)),
        ],
        [
            on_map(rois=BOXES[:0], roi_indices=IMAGES[:0]),
            on_map(X[:0], BOXES[:0], IMAGES[:0]),
            on_map(X[:, :0]),
        ],
        [
            Bad(
                on_map(rois=with_row(BOXES, (2, 1), np.nan)),
                ValueError,
                "rois must be finite, got .*nan.* in row 2",
            ),
            Bad(
                on_map(rois=with_row(BOXES, (5, 3), np.inf)),
                ValueError,
                "rois must be finite, got .*inf.* in row 5",
            ),
            *(
                Bad(on_map(roi_indices=with_row(IMAGES, 3, i)), ValueError, rf"in \[0, 2\), got {i} in row 3")
                for i in (7000, -1, 2, 0.5)
            ),
            Bad(
                on_map(rois=np.zeros((9, 5))),
                ValueError,
                r"\(y1, x1, y2, x2\).*\(batch, x1, y1, x2, y2\).*\(9, 5\)",
            ),
            Bad(
                on_map(roi_indices=IMAGES[:2]), ValueError, r"roi_indices must have shape \(9,\), got \(2,\)"
            ),
            Bad(on_map(outsize=0), ValueError, "outsize must be at least 1, got 0"),
            Bad(on_map(spatial_scale=0), ValueError, "spatial_scale must be positive, got 0"),
            Bad(on_map(sampling_ratio=0), ValueError, r"\(None is automatic\) must be at least 1, got 0"),
            Bad(on_map(X[0]), ValueError, "x must be 4-dimensional"),
            Bad(on_map(X[:, :, :0]), ValueError, "x must have no empty spatial axis"),
        ],
        large=[
            on_map(
                normal(2, 40, 50, 60), random_boxes(200, 55, 25), labels(2, 200), outsize=7, sampling_ratio=2
            )
        ],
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
            Bad(on_pyramid([]), ValueError, "xs must hold at least one map"),
            Bad(on_pyramid(scales=[0.25]), ValueError, "scales must have one value for each of the 3 maps"),
            Bad(on_pyramid(levels=np.arange(8)), ValueError, r"levels must .* in \[0, 3\), got 3 in row 3"),
            Bad(
                on_pyramid([*MAPS[:2], MAPS[2][:, :2]]),
                ValueError,
                r"xs\[2\] must have xs\[0\]'s batch and channels",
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
]
