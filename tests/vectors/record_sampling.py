"""Records the sampling ops of mmcv, or of Chainer and ChainerCV, whichever the argument names.

    python tests/vectors/record_sampling.py mmcv|chainer

A case is a call in the peer's own words. Its file holds the result, and the gradients of the arrays that the
call names in capitals, under a cotangent that `cotangent` gives.
"""

import re
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
CASES = {
    "mmcv": [
        "roi_align(X, five, (2, 3), 0.8, 0, 'avg', True)",
        "roi_align(X, five, 2, 1.0, 2, 'max', False)",
        "roi_align(X, five, (3, 2), 0.8, 0, 'max', True)",
        "roi_align_rotated(X, six, (2, 3), 0.8, 0, True, False)",
        "roi_align_rotated(X, six, 2, 0.3, 2, False, True)",
        "box_iou_rotated(turned[:12], turned[5:])",
        "box_iou_rotated(turned[:12], turned[5:], 'iof', False, False)",
        "box_iou_rotated(turned[:20], turned[20:], 'iou', True)",
        "nms_rotated(turned, scores, 0.2)[0]",
        "nms_rotated(turned, scores, 0.3, None, False)[1]",
    ],
    "chainer": [
        "ps_roi_average_align_2d(PLANES, four, images, (2, 3, 4), 0.8, 2)",
        "ps_roi_average_align_2d(PLANES, four, images, 2, 1.0, 2, (2, None))",
        "ps_roi_average_pooling_2d(PLANES, four, images, (2, 3, 4), 0.8, 2)",
        "spatial_transformer_sampler(X, GRID)",
        "spatial_transformer_grid(THETA, (3, 4))",
        "spatial_transformer_grid(THETA, (1, 2))",
        "deformable_convolution_2d_sampler(X, OFFSET, W, B, (3, 2), (1, 0))",
    ],
}


def arrays():
    rng = np.random.RandomState(0)
    shapes = {"X": (2, 3, 9, 8), "PLANES": (2, 8, 9, 8), "GRID": (2, 2, 3, 4), "THETA": (2, 2, 3)}
    shapes |= {"OFFSET": (2, 12, 3, 4), "W": (2, 3, 3, 2), "B": (2,), "scores": (40,)}
    found = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    starts, images = rng.uniform(-3, 8, (12, 2)), rng.randint(2, size=12).astype(np.int32)
    found["four"] = np.hstack([starts, starts + rng.uniform(0.01, 9, (12, 2))])
    found["five"] = np.column_stack([images, found["four"]])
    found["turned"] = rng.uniform([0, 0, 0.5, 0.5, -4], [8, 9, 9, 9, 4], (40, 5))
    found["six"] = np.column_stack([images, found["turned"][:12]])
    return {name: array.astype(np.float32) for name, array in found.items()} | {"images": images}


def differentiated(case):
    return re.findall(r"\b[A-Z]+\b", case)


def cotangent(shape):
    return np.random.RandomState(1).standard_normal(shape).astype(np.float32)


def by_mmcv(case):
    import mmcv.ops
    import torch

    given = {name: torch.tensor(a, requires_grad=name.isupper()) for name, a in arrays().items()}
    y = eval(case, vars(mmcv.ops), given)
    if y.requires_grad:
        y.backward(torch.tensor(cotangent(y.shape)))
    return [y.detach().numpy(), *(given[name].grad.numpy() for name in differentiated(case))]


def by_chainer(case):
    import chainer
    import chainercv.functions

    given = {name: chainer.Variable(a) if name.isupper() else a for name, a in arrays().items()}
    y = eval(case, vars(chainer.functions) | vars(chainercv.functions), given)
    y.grad = cotangent(y.shape)
    y.backward()
    return [y.array, *(given[name].grad for name in differentiated(case))]


if __name__ == "__main__":
    peer = sys.argv[1]
    results = {case: {"mmcv": by_mmcv, "chainer": by_chainer}[peer](case) for case in CASES[peer]}
    named = {f"{case} -> {i}": array for case, found in results.items() for i, array in enumerate(found)}
    np.savez_compressed(FOLDER / f"sampling_{peer}.npz", **named)
