"""The IoUs, against polygons that are clipped in exact fractions."""

import cmath
from fractions import Fraction

import numpy as np

import minigrad.functions as F
from minigrad.compat import mmcv, torchvision

from .roi import with_row
from .row import Call, Row, normal, positive
from .sampling import refused


def outline(cy, cx, h, w, angle):
    turn = cmath.exp(1j * angle)
    points = [complex(u * w / 2, v * h / 2) * turn for u, v in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [(Fraction(cx) + Fraction(p.real), Fraction(cy) + Fraction(p.imag)) for p in points]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1])


def shared_area(a, b):
    polygon = outline(*a) if min(*a[2:4], *b[2:4]) > 0 else []
    for (x1, y1), (x2, y2) in edges(outline(*b)):
        cut = []
        for p, q in edges(polygon):
            here, there = ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1) for x, y in (p, q))
            cut += [p] * (here >= 0)
            if here * there < 0:
                cut.append(tuple(s + (t - s) * here / (here - there) for s, t in zip(p, q)))
        polygon = cut
    return float(sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(polygon)) / 2)


def rotated_iou(a, b, paired=False, over_first=False):
    def iou(p, q):
        shared = shared_area(p, q)
        return shared and shared / (p[2] * p[3] + (0 if over_first else q[2] * q[3] - shared))

    table = np.array([[iou(p, q) for q in b.tolist()] for p in a.tolist()], float).reshape(len(a), len(b))
    return np.diag(table) if paired else table


def upright_iou(a, b, paired=False):
    a, b = (np.c_[(x[:, :2] + x[:, 2:]) / 2, x[:, 2:] - x[:, :2], 0 * x[:, 0]] for x in (a, b))
    return rotated_iou(a, b, paired)


def random_rotated(count, extent, salt=0):
    return np.c_[
        extent * normal(count, 2, salt=salt), 3 * positive(count, 2, salt=salt), 2 * normal(count, salt=salt)
    ]


A, B = random_rotated(3, 1), np.vstack([random_rotated(2, 1, 1), [[30, 0, 2, 2, 0.3], [0, 0, -1, 2, 0.3]]])
CORNERS, OTHERS = (np.hstack([x[:, :2], x[:, :2] + x[:, 2:4]]) for x in (A, B))
X_FIRST = [1, 0, 3, 2, 4]

ROWS = [
    Row(
        "box_iou",
        F.box_iou,
        upright_iou,
        [Call(CORNERS, OTHERS)],
        [Call(CORNERS[:0], OTHERS), Call(CORNERS[:0], OTHERS[:0], paired=True)],
        [
            refused(r"b must be \(R, 4\) as \(y1, x1, y2, x2\)", CORNERS, B),
            refused("b must have a row for each of the 3 boxes", CORNERS, OTHERS, paired=True),
            refused("a must be finite, got .* in row 1", with_row(CORNERS, 1, np.inf), OTHERS),
        ],
    ),
    Row(
        "rotated_box_iou",
        F.rotated_box_iou,
        rotated_iou,
        [Call(A, B)],
        [Call(A, B[:0]), Call(A[:0], B[:0], paired=True)],
        [
            refused(r"b must be \(R, 5\) as \(cy, cx, h, w, angle\)", A, OTHERS),
            refused("b must have a row for each of the 3 boxes", A, B, paired=True),
            refused("b must be finite, got .* in row 2", A, with_row(B, (2, 4), np.nan)),
        ],
        large=[Call(random_rotated(100, 20), random_rotated(90, 20))],
    ),
    Row(
        "box_iou:torchvision",
        torchvision.box_iou,
        lambda a, b, fmt: upright_iou(*(np.hstack([x[:, :2], x[:, :2] + x[:, 2:]]) for x in (a, b))),
        [Call(A[:, :4], B[:, :4], fmt="xywh")],
        [],
        [
            refused(r"boxes2 must be \(N, 4\) for 'xyxy'", CORNERS, B),
            refused("fmt must be one of", CORNERS, OTHERS, fmt="yxyx"),
        ],
    ),
    Row(
        "box_iou_rotated",
        mmcv.box_iou_rotated,
        lambda a, b, mode, aligned: rotated_iou(a[:, X_FIRST], b[:, X_FIRST], aligned, mode == "iof"),
        [Call(A, B[:3], mode="iof", aligned=True)],
        [],
        [refused("mode must be one of", A, B, mode="giou")],
    ),
]
