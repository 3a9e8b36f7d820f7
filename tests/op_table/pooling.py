"""Pooling, against slices of a padded copy."""

import math

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, distinct, normal


def pairs(*values):
    return (np.broadcast_to(value, 2) for value in values)


def pooled(reduce, fill, x, ksize, stride, pad, cover_all):
    ksize, stride, pad = pairs(ksize, ksize if stride is None else stride, pad)
    out = [(math.ceil if cover_all else math.floor)(n) + 1 for n in (x.shape[2:] + 2 * pad - ksize) / stride]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad + stride)], constant_values=fill)
    y = np.empty((*x.shape[:2], *out))
    for i, j in np.ndindex(*out):
        y[:, :, i, j] = reduce(
            padded[:, :, i * stride[0] :, j * stride[1] :][:, :, : ksize[0], : ksize[1]], (2, 3)
        )
    return y


def unpooling(x, ksize, stride=None, pad=0, outsize=None, cover_all=True):
    ksize, stride, pad = pairs(ksize, ksize if stride is None else stride, pad)
    full = stride * (np.array(x.shape[2:]) - 1) + ksize
    height, width = outsize or full - 2 * pad - (stride - 1) * cover_all
    y = np.zeros((*x.shape[:2], *(full + stride)))
    for i, j in np.ndindex(x.shape[2:]):
        y[:, :, i * stride[0] :, j * stride[1] :][:, :, : ksize[0], : ksize[1]] += x[:, :, i, j, None, None]
    return y[:, :, pad[0] : pad[0] + height, pad[1] : pad[1] + width]


X = distinct(2, 3, 5, 6)
EMPTY = [Call(X[:0], ksize=2), Call(X[:, :0], ksize=2)]
BAD = [
    Bad(Call(X, ksize=0), ValueError, "ksize must be at least 1, got 0"),
    Bad(Call(X, ksize=2, stride=0), ValueError, "stride must be at least 1, got 0"),
    Bad(Call(X[0], ksize=2), ValueError, "x must be 4-dimensional"),
]

ROWS = [
    Row(
        "max_pooling_2d",
        F.max_pooling_2d,
        lambda x, ksize, stride=None, pad=0, cover_all=True: pooled(
            np.max, -np.inf, x, ksize, stride, pad, cover_all
        ),
        [
            Call(X, ksize=2),
            Call(X, ksize=3, stride=2, pad=1, cover_all=False),
            Call(X, ksize=(2, 3), stride=(1, 2)),
        ],
        EMPTY,
        [*BAD, Bad(Call(X, ksize=7, cover_all=False), ValueError, "x must be large enough")],
        # Whole numbers, which tie often and in the same way in every dtype.
        large=[Call(np.round(3 * normal(4, 32, 60, 64)), ksize=3, stride=2, pad=1)],
    ),
    Row(
        "average_pooling_2d",
        F.average_pooling_2d,
        lambda x, ksize, stride=None, pad=0: pooled(np.mean, 0, x, ksize, stride, pad, False),
        [Call(X, ksize=2), Call(X, ksize=(3, 2), stride=(2, 1), pad=(1, 2))],
        EMPTY,
        BAD,
    ),
    Row(
        "unpooling_2d",
        F.unpooling_2d,
        unpooling,
        [
            Call(X, ksize=2),
            Call(X, ksize=2, cover_all=False),
            Call(X, ksize=(3, 2), stride=(2, 3), pad=(1, 0), outsize=(10, 16)),
        ],
        EMPTY,
        [
            *BAD,
            Bad(
                Call(X, ksize=2, outsize=(20, 12)),
                ValueError,
                r"outsize must be within \[9, 11\] x \[11, 13\]",
            ),
        ],
    ),
]
