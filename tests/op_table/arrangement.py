"""Ops that rearrange values: axes, joins, splits, padding and lookups. NumPy is their reference."""

import numpy as np

import minigrad.functions as F

from .row import Bad, Call, Row, distinct, labels, normal

X, A, W = normal(2, 3, 4), normal(2, 3), normal(3, 2)


def joining(name, reference, samples, empty, *bad):
    return Row(
        name,
        lambda *xs, **options: getattr(F, name)(xs, **options),
        lambda *xs, **options: reference(xs, **options),
        samples,
        [empty],
        [Bad(Call(), ValueError, "xs must hold at least one"), *bad],
    )


def splitting(name, reference, *cases):
    """The row of an op that splits. The pieces are weighted and joined, but the second is unused."""

    def merged(split, concatenate):
        return lambda x, **options: concatenate(
            [piece.reshape(-1) * (i + 1) for i, piece in enumerate(split(x, **options)) if i != 1], 0
        )

    return Row(name, merged(getattr(F, name), F.concat), merged(reference, np.concatenate), *cases)


def scatter_add(a, b, slices):
    out = a.copy()
    np.add.at(out, slices, b)
    return out


def embed_id(x, W, ignore_label=None):
    rows = [W[i] if i != ignore_label else np.zeros(W.shape[1]) for i in x.flat]
    return np.reshape(rows, x.shape + W.shape[1:])


def depth2space(X, r):
    out = np.empty((len(X), X.shape[1] // r**2, X.shape[2] * r, X.shape[3] * r))
    for (i, j), block in zip(np.ndindex(r, r), np.split(X, r * r, axis=1)):
        out[:, :, i::r, j::r] = block
    return out


ROWS = [
    Row("flatten", F.flatten, np.ravel, [Call(X), Call(normal())], [Call(X[:0])], []),
    Row(
        "expand_dims",
        F.expand_dims,
        np.expand_dims,
        [Call(X, axis=1), Call(normal(3), axis=-1)],
        [Call(X[:0], axis=0)],
        [Bad(Call(X, axis=4), ValueError, r"axis must be in \[-4, 4\), got 4")],
    ),
    Row(
        "squeeze",
        F.squeeze,
        np.squeeze,
        [Call(normal(1, 3, 1)), Call(normal(1, 3, 1), axis=-1)],
        [Call(normal(0, 1))],
        [Bad(Call(X, axis=0), ValueError, r"axis must name axes of size 1 in x's shape \(2, 3, 4\), got 0")],
    ),
    Row(
        "swapaxes",
        F.swapaxes,
        np.swapaxes,
        [Call(X, axis1=0, axis2=-1)],
        [Call(X[:0], axis1=1, axis2=1)],
        [Bad(Call(X, axis1=0, axis2=3), ValueError, r"axis2 must be in \[-3, 3\)")],
    ),
    Row(
        "rollaxis",
        F.rollaxis,
        np.rollaxis,
        [Call(X, axis=2), Call(X, axis=0, start=3), Call(X, axis=0, start=-1)],
        [Call(X[:0], axis=1)],
        [Bad(Call(X, axis=0, start=4), ValueError, r"start must be in \[-3, 3\], got 4")],
    ),
    joining(
        "concat",
        lambda xs, axis=1: np.concatenate(xs, axis),
        [Call(A, normal(2, 1), normal(2, 2)), Call(A, normal(1, 3), axis=-2)],
        Call(normal(2, 0), A),
        Bad(Call(A, normal(3, 3)), ValueError, r"xs\[1\] must have shape \(2, 3\) but for axis 1"),
    ),
    joining(
        "stack",
        np.stack,
        [Call(normal(2, 3), normal(2, 3, salt=1), axis=-1), Call(normal(), normal(salt=1))],
        Call(X[:0], X[:0]),
        Bad(Call(normal(2), normal(3)), ValueError, r"xs\[1\] must have shape \(2,\), got \(3,\)"),
    ),
    joining("vstack", np.vstack, [Call(normal(3), normal(2, 3)), Call(X, X[:1])], Call(X[:0], X)),
    joining("hstack", np.hstack, [Call(normal(3), normal()), Call(X, X[:, :1])], Call(X[:, :0], X)),
    splitting(
        "split_axis",
        lambda x, **options: np.split(x, **options),
        [Call(X, indices_or_sections=n, axis=-1) for n in (1, 4, [1, -2, 9])],
        [Call(X[:0], indices_or_sections=3, axis=0)],
        [
            Bad(Call(X, indices_or_sections=2, axis=1), ValueError, "divide the size of the axis, 3, got 2"),
            Bad(Call(X, indices_or_sections=[2, 1], axis=1), ValueError, "be in ascending order"),
            Bad(Call(X, indices_or_sections=[0.5], axis=1), TypeError, "be an integer, got 0.5"),
        ],
    ),
    splitting(
        "separate",
        lambda x, axis=0: np.moveaxis(x, axis, 0),
        [Call(X, axis=1), Call(normal(3))],
        [Call(X[:, :0])],
        [Bad(Call(normal()), ValueError, r"axis must be in \[0, 0\)")],
    ),
    Row(
        "tile",
        F.tile,
        np.tile,
        [Call(normal(2, 3), reps=2), Call(normal(2, 1), reps=(2, 1, 3))],
        [Call(X, reps=(0, 2))],
        [Bad(Call(X, reps=-1), ValueError, "reps must be at least 0, got -1")],
    ),
    Row(
        "repeat",
        F.repeat,
        np.repeat,
        [Call(normal(2, 3), repeats=2), Call(X, repeats=2, axis=-1), Call(X, repeats=(2, 0, 1), axis=1)],
        [Call(X, repeats=0, axis=1)],
        [Bad(Call(X, repeats=(1, 2), axis=1), ValueError, "repeats must be one count or 3 of them")],
    ),
    Row(
        "pad",
        F.pad,
        np.pad,
        [
            Call(X, pad_width=1, mode="constant"),
            *(
                Call(distinct(3, 4), pad_width=((1, 2), (0, 5)), mode=mode, **keywords)
                for mode, keywords in [
                    ("constant", {"constant_values": ((1, 2), (3, -0.5))}),
                    ("edge", {}),
                    ("wrap", {}),
                    ("reflect", {}),
                    ("symmetric", {"reflect_type": "odd"}),
                    ("linear_ramp", {"end_values": (1, -2)}),
                    ("maximum", {"stat_length": 2}),
                    ("minimum", {}),
                    ("mean", {"stat_length": (1, 3)}),
                    ("median", {}),
                ]
            ),
        ],
        [
            Call(X[:0], pad_width=(1, 0), mode="constant"),
            Call(X[:0], pad_width=[(0, 0), (1, 1), (0, 0)], mode="mean"),
        ],
        [
            Bad(Call(X, pad_width=-1, mode="edge"), ValueError, "pad_width must be at least 0, got -1"),
            Bad(Call(X, pad_width=0.5, mode="edge"), TypeError, "pad_width must hold integers"),
            Bad(Call(X, pad_width=(1, 2, 3), mode="edge"), ValueError, "be a number, a pair or 3 pairs"),
            Bad(Call(X, pad_width=1, mode="mirror"), ValueError, "mode must be one of"),
            Bad(Call(X, pad_width=1, mode="edge", end_values=1), TypeError, r"got \['end_values'\]"),
            Bad(Call(X[:0], pad_width=1, mode="edge"), ValueError, "x must have values along axis 0"),
        ],
    ),
    Row(
        "scatter_add",
        lambda a, b, slices: F.scatter_add(a, slices, b),
        scatter_add,
        [
            Call(X, normal(2, 3, 2), slices=np.s_[..., ::2]),
            Call(X, normal(3, 4), slices=([0, 1, 0], [2, 0, 2])),
        ],
        [Call(X, X[:0], slices=[])],
        [
            Bad(Call(X, normal(4), slices=0), ValueError, r"b must have shape \(3, 4\), got \(4,\)"),
            Bad(Call(X, X[:1], slices=[2]), IndexError, r"slices must fit a's shape \(2, 3, 4\)"),
        ],
    ),
    Row(
        "embed_id",
        F.embed_id,
        embed_id,
        [Call(labels(3, 2, 4), W), Call(labels(4, 9).astype(np.int8) - 1, W, ignore_label=-1)],
        [Call(labels(3, 0), W), Call(np.array([7]), W, ignore_label=7)],
        [
            Bad(Call(np.array([0, -1]), W), ValueError, r"x must be in \[0, 3\), got -1 at index \(1,\)"),
            Bad(Call(normal(2), W), TypeError, "x must hold integers"),
        ],
    ),
    Row(
        "select_item",
        F.select_item,
        lambda x, t: np.array([row[i] for row, i in zip(x, t)]),
        [Call(normal(5, 3), labels(3, 5))],
        [Call(normal(0, 3), labels(3, 0))],
        [Bad(Call(normal(1, 3), np.array([3])), ValueError, r"t must be in \[0, 3\), got 3")],
    ),
    Row(
        "depth2space",
        F.depth2space,
        depth2space,
        [Call(normal(2, 8, 2, 3), r=2)],
        [Call(normal(0, 9, 1, 1), r=3)],
        [Bad(Call(normal(1, 6, 1, 1), r=2), ValueError, "X must have a multiple of 4 channels")],
    ),
    Row(
        "space2depth",
        F.space2depth,
        lambda X, r: np.concatenate([X[:, :, i::r, j::r] for i, j in np.ndindex(r, r)], axis=1),
        [Call(normal(2, 2, 4, 6), r=2)],
        [Call(normal(0, 1, 3, 3), r=3)],
        [Bad(Call(normal(1, 1, 2, 3), r=2), ValueError, "X must have a height and width that 2 divides")],
    ),
]
