"""The ops that are made of others, against NumPy's einsum and plain loops."""

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, distinct, labels, normal


def prelu(x, W):
    return np.where(x >= 0, x, x * W.reshape(W.shape + (1,) * (x.ndim - 1 - W.ndim)))


def local_response(x, n=5, k=2, alpha=1e-4, beta=0.75):
    y = np.empty_like(x)
    for c in range(x.shape[1]):
        y[:, c] = x[:, c] / (k + alpha * (x[:, max(c - n // 2, 0) : c + n // 2 + 1] ** 2).sum(1)) ** beta
    return y


def upsampling(x, indexes, ksize, stride, pad, outsize):
    y = np.zeros((*x.shape[:2], 20, 20))
    for n, c, i, j in np.ndindex(x.shape):
        row, column = divmod(indexes[n, c, i, j], ksize[1])
        y[n, c, i * stride + row, j * stride + column] += x[n, c, i, j]
    return y[:, :, pad : pad + outsize[0], pad : pad + outsize[1]]


X, A, B = distinct(2, 3, 3, 4), normal(2, 3), normal(3, 4)
WINDOW = {"ksize": (3, 2), "stride": 2, "pad": 1, "outsize": (5, 6)}

ROWS = [
    Row(
        "prelu",
        F.prelu,
        prelu,
        [Call(X, normal(3)), Call(distinct(2, 3), normal())],
        [Call(X[:0], normal(3))],
        [Bad(Call(X, normal(4)), ValueError, r"x must have a batch axis and then W's \(4,\)")],
    ),
    Row(
        "local_response_normalization",
        F.local_response_normalization,
        local_response,
        [Call(normal(2, 5, 2, 2), n=2, k=1, alpha=0.3), Call(A, alpha=0.5, beta=0.5)],
        [Call(X[:0])],
        [
            Bad(Call(X, n=0), ValueError, "n must be at least 1"),
            Bad(Call(A[0]), ValueError, "a channel axis"),
        ],
    ),
    Row(
        "upsampling_2d",
        F.upsampling_2d,
        upsampling,
        [Call(X, labels(6, *X.shape), **WINDOW)],
        [Call(X[:0], labels(6, *X.shape)[:0], **WINDOW)],
        [
            Bad(Call(X, np.full(X.shape, 6), **WINDOW), ValueError, r"indexes must be in \[0, 6\), got 6"),
            Bad(Call(X, labels(6, 2, 3), **WINDOW), ValueError, "indexes must have shape"),
        ],
    ),
    Row(
        "einsum",
        lambda *xs, subscripts: F.einsum(subscripts, *xs),
        lambda *xs, subscripts: np.einsum(subscripts, *xs),
        [Call(A, B, subscripts="ij,jk"), Call(X, normal(1, 4), normal(3), subscripts="biik,...k,i->...ib")],
        [Call(A[:, :0], B[:0], subscripts="ij,jk"), Call(A[:0], B, subscripts="ij,jk->ki")],
        [
            Bad(Call(A, A, subscripts="ij,jk"), ValueError, "the axes of one label must have one size"),
            Bad(Call(A, subscripts="ijk"), ValueError, "have a letter for each axis"),
            Bad(Call(A, subscripts="ij,j"), ValueError, "for each operand, got 'ij,j'"),
            Bad(Call(A, subscripts="ij->ii"), ValueError, "each once"),
            Bad(Call(A, subscripts="i...->i"), ValueError, "keep the ellipsis"),
        ],
    ),
]
