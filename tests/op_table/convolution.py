"""Convolution and its transpose, against loops over positions and taps."""

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, distinct, labels, normal


def per_axis(value, ndim):
    return np.broadcast_to(value, ndim)


def sides(pad, ndim):
    pad = 0 if isinstance(pad, str) else pad
    return np.array([per_axis(p, 2) for p in ([pad] * ndim if isinstance(pad, int) else pad)]).T


def taps_on_the_map(small, large, ksize, stride, dilate, before):
    """Each position of the small map, a tap, and the cell of the large map that they meet."""
    for position in np.ndindex(*small):
        for tap in np.ndindex(*ksize):
            cell = np.array(position) * stride + np.array(tap) * dilate - before
            if (cell >= 0).all() and (cell < large).all():
                yield position, tap, tuple(cell)


def ungrouped(W, groups):
    """Grouped weights as a block-diagonal dense kernel."""
    rows, columns = len(W) // groups, W.shape[1]
    dense = np.zeros((len(W), columns * groups, *W.shape[2:]))
    for g in range(groups):
        dense[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = W[g * rows : (g + 1) * rows]
    return dense


def convolution(x, W, b=None, stride=1, pad=0, cover_all=False, dilate=1, groups=1):
    size, ndim = np.array(x.shape[2:]), x.ndim - 2
    stride, dilate, (before, after) = per_axis(stride, ndim), per_axis(dilate, ndim), sides(pad, ndim)
    extent = dilate * (np.array(W.shape[2:]) - 1) + 1
    if pad == "same":
        out = np.ceil(size / stride).astype(int)
        before = np.maximum((out - 1) * stride + extent - size, 0) // 2
    else:
        out = (np.ceil if cover_all else np.floor)((size + before + after - extent) / stride).astype(int) + 1
    y, dense = np.zeros((len(x), len(W), *out)), ungrouped(W, groups)
    for position, tap, cell in taps_on_the_map(out, size, W.shape[2:], stride, dilate, before):
        y[..., *position] += x[..., *cell] @ dense[..., *tap].T
    return y if b is None else y + b.reshape(-1, *[1] * ndim)


def deconvolution(x, W, b=None, stride=1, pad=0, outsize=None, dilate=1, groups=1):
    size, ndim = np.array(x.shape[2:]), x.ndim - 2
    stride, dilate, (before, after) = per_axis(stride, ndim), per_axis(dilate, ndim), sides(pad, ndim)
    full = stride * (size - 1) + dilate * (np.array(W.shape[2:]) - 1) + 1
    out = full - before - after
    if pad == "same":
        out = size * stride
        before = np.maximum(full - out, 0) // 2
    out, dense = out if outsize is None else per_axis(outsize, ndim), ungrouped(W, groups)
    y = np.zeros((len(x), dense.shape[1], *out))
    for position, tap, cell in taps_on_the_map(size, out, W.shape[2:], stride, dilate, before):
        y[..., *cell] += x[..., *position] @ dense[..., *tap]
    return y if b is None else y + b.reshape(-1, *[1] * ndim)


def fused(x, W, b=None, scale=None, residual=None, slope=None, **options):
    y = convolution(x, W if scale is None else W * scale[:, None, None, None], b, **options)
    y = y if residual is None else y + residual
    return y if slope is None else np.maximum(y, 0) + (slope and slope * np.minimum(y, 0))


def fused_by_position(x, W, b=None, scale=None, residual=None, **options):
    return F.fused_convolution_2d(x, W, b, scale=scale, residual=residual, **options)


X, W = normal(2, 4, 6, 7), normal(4, 4, 3, 2)
SMALL, LARGE, VOLUME = normal(2, 4, 3, 4), normal(3, 32, 40, 36), normal(2, 4, 4, 5, 3)

SHARED_BAD = [
    Bad(Call(X, W, stride=0), ValueError, "stride must be at least 1, got 0"),
    Bad(Call(X, W, stride=1.5), TypeError, "stride must be an integer, got 1.5"),
    Bad(Call(X, W, stride=(1, 1, 1)), ValueError, "stride must be an integer or 2 of them"),
    Bad(Call(X, W, dilate=(1, 0)), ValueError, "dilate must be at least 1, got 0"),
    Bad(Call(X, W, groups=0), ValueError, "groups must be at least 1, got 0"),
    Bad(Call(X, W, groups=3), ValueError, "groups must divide the first axis of W"),
    Bad(Call(X, W, pad=-1), ValueError, "pad must be at least 0, got -1"),
    Bad(Call(X, W, pad="full"), ValueError, "pad must be 'same', 'valid'.*got 'full'"),
    Bad(Call(X, W, pad=(1, 0, 0, 1)), ValueError, "pair for each of 2 axes"),
    Bad(Call(X[:, :3], W), ValueError, r"x must have 4 channels.*got shape \(2, 3, 6, 7\)"),
    Bad(Call(X, W[0]), ValueError, "W must be 4-dimensional"),
    Bad(Call(X, W[:, :, :0]), ValueError, "W must have no empty axis"),
    Bad(Call(X, W, normal(3)), ValueError, r"b must have shape \(4,\), got \(3,\)"),
    Bad(Call(labels(2, 2, 4, 6, 7), W), TypeError, "x must be float16, float32 or float64, got int32"),
]
NOT_2D = Bad(Call(X[0], W[0]), ValueError, r"x must be 4-dimensional, got shape \(4, 6, 7\)")
NOT_ND = Bad(Call(normal(2, 4), normal(4, 4)), ValueError, "x must have batch, channel and spatial axes")

ROWS = [
    Row(
        "convolution_2d",
        F.convolution_2d,
        convolution,
        [
            Call(X, normal(5, 4, 3, 3), normal(5), pad=1),
            Call(X, normal(9, 4, 1, 1), normal(9)),
            Call(normal(1, 2, 3, 41), normal(3, 2, 3, 3), pad=((0, 3), (4, 1))),
            Call(X, normal(3, 4, 1, 1), stride=2),
            Call(X, normal(3, 4, 1, 1), pad=((0, 1), (0, 0))),
            Call(X, W, stride=(2, 3), pad=(0, 1), cover_all=True),
            Call(X, normal(6, 2, 2, 3), normal(6), groups=2, dilate=(3, 2), pad=((2, 0), (1, 3))),
            Call(X, normal(8, 1, 3, 3), groups=4, pad="valid"),
            Call(X, normal(3, 4, 4, 3), stride=2, pad="same"),
            Call(X, normal(3, 4, 2, 2), stride=4, pad=3),
            Call(normal(1, 2, 2, 2), normal(12, 2, 2, 2), normal(12)),
        ],
        [Call(X[:0], W, normal(4), stride=2), Call(X[:0], normal(3, 4, 1, 1))],
        [
            *SHARED_BAD,
            NOT_2D,
            Bad(Call(X, W, dilate=3), ValueError, r"x must be large enough for a window of \(7, 4\)"),
        ],
        large=[
            Call(LARGE, normal(48, 32, 3, 3), normal(48), pad=1),
            Call(normal(20, 64, 14, 14), normal(48, 64, 3, 3), normal(48), pad=1),
            Call(normal(2, 256, 6, 6), normal(520, 256, 3, 3), pad=1),
            Call(normal(2, 64, 48, 48), normal(64, 64, 1, 1)),
        ],
    ),
    Row(
        "convolution_nd",
        F.convolution_nd,
        convolution,
        [
            Call(normal(2, 3, 11), normal(4, 3, 3), normal(4), stride=2, pad=((1, 2),), dilate=2),
            Call(VOLUME, normal(2, 2, 2, 3, 1), stride=(1, 2, 2), pad=1, groups=2, cover_all=True),
            Call(normal(1, 2, 3, 3, 2, 3), normal(2, 2, 2, 2, 1, 2), pad="same"),
        ],
        [Call(normal(0, 3, 5), normal(2, 3, 3))],
        [*SHARED_BAD, NOT_ND],
        large=[Call(normal(2, 16, 12, 14, 10), normal(24, 8, 3, 3, 3), pad=1, groups=2)],
    ),
    Row(
        "dilated_convolution_2d",
        F.dilated_convolution_2d,
        convolution,
        [Call(X, W, normal(4), stride=2, pad=1, dilate=2, cover_all=True)],
        [Call(X[:0], W, dilate=2)],
        [NOT_2D],
    ),
    Row(
        "fused_convolution_2d",
        fused_by_position,
        fused,
        [
            Call(SMALL, normal(5, 4, 3, 3), normal(5), normal(5, salt=1), normal(2, 5, 3, 4), pad=1, slope=2),
            Call(SMALL, 3 * distinct(3, 4, 1, 1), normal(3), None, normal(2, 3, 3, 4), slope=0),
            Call(SMALL, normal(6, 2, 2, 1), normal(6), normal(6, salt=1), groups=2, dilate=2, slope=0.1),
            Call(SMALL, normal(4, 1, 2, 2), None, None, normal(2, 4, 1, 2), groups=4, stride=2),
        ],
        [Call(X[:0], W, normal(4), normal(4), slope=0)],
        [
            *SHARED_BAD,
            NOT_2D,
            Bad(Call(X, W, None, normal(3)), ValueError, r"scale must have shape \(4,\), got \(3,\)"),
            Bad(Call(X, W, None, None, X), ValueError, r"residual must have shape \(2, 4, 4, 6\)"),
            Bad(Call(X, W, slope=-1), ValueError, "slope must .*got -1"),
        ],
        large=[
            Call(
                LARGE, normal(48, 32, k, k), normal(48), normal(48, salt=1), normal(3, 48, 40, 36), pad="same"
            )
            for k in (1, 3)
        ],
    ),
    Row(
        "deconvolution_2d",
        F.deconvolution_2d,
        deconvolution,
        [
            Call(SMALL, normal(4, 5, 2, 2), normal(5), stride=2),
            Call(SMALL, normal(4, 3, 4, 4), stride=2, pad=1),
            Call(SMALL, normal(4, 9, 1, 1), normal(9)),
            Call(SMALL, normal(4, 2, 3, 3), pad=((1, 0), (0, 2))),
            Call(SMALL, normal(4, 3, 2, 1), normal(3), stride=3),
            Call(SMALL, normal(4, 3, 3, 2), normal(6), stride=2, dilate=(2, 3), groups=2),
            Call(SMALL, W, normal(4), stride=(2, 3), pad=(1, 0), outsize=(4, 13)),
            Call(SMALL, W, stride=(2, 3), pad="same"),
            Call(normal(1, 2, 1, 1), normal(2, 2, 1, 2), stride=3, pad="valid"),
        ],
        [Call(SMALL[:0], W, normal(4), stride=2)],
        [
            *SHARED_BAD,
            NOT_2D,
            Bad(
                Call(SMALL, W, stride=2, outsize=(9, 8)),
                ValueError,
                r"within \[6, 8\] x \[7, 9\], got \(9, 8\)",
            ),
            Bad(Call(SMALL, W, pad=3), ValueError, "pad must leave some output"),
            Bad(Call(SMALL[:, :, :0], W), ValueError, "x must have no empty spatial axis"),
        ],
        large=[
            Call(normal(24, 64, 14, 14), normal(64, 48, k, k), normal(48), stride=2, pad=k // 4)
            for k in (2, 4)
        ],
    ),
    Row(
        "deconvolution_nd",
        F.deconvolution_nd,
        deconvolution,
        [
            Call(normal(2, 3, 4), normal(3, 2, 3), normal(2), stride=3, pad=1, outsize=(12,)),
            Call(normal(2, 4, 2, 3, 2), normal(4, 1, 2, 3, 2), stride=(2, 1, 3), dilate=(1, 2, 1), groups=2),
        ],
        [Call(normal(0, 3, 5), normal(3, 2, 3), stride=2)],
        [*SHARED_BAD, NOT_ND],
        large=[Call(normal(4, 48, 2000), normal(48, 32, 5), stride=2)],
    ),
]
