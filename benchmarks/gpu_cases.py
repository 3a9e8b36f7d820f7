"""The work that gpu_report.py times: each case once in minigrad and once in torch or torchvision."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minigrad
import minigrad.functions as F


@dataclasses.dataclass
class Case:
    """Both sides take the inputs and then the constants. If `backward`, the inputs get gradients."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Sequence[Any]
    constants: Sequence[Any] = ()
    backward: bool = True
    # The least that the peer's time over ours should be.
    target: float | None = None
    # For the norm of the difference between the sides, as a share of the peer's norm.
    tolerance: float = 1e-4


def _nn() -> Any:
    return importlib.import_module("torch.nn.functional")


def _vision() -> Any:
    return importlib.import_module("torchvision.ops")


def _normal(*shape: int, scale: float = 1) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _boxes(count: int, size: tuple[int, int], smallest: float, largest: float) -> list[Any]:
    """Boxes in two images: as (y1, x1, y2, x2), their images, and as torchvision's five columns."""
    rng = np.random.default_rng(count)
    sides = rng.uniform(smallest, largest, (count, 2))
    starts, images = rng.uniform(0, size - sides), np.sort(rng.integers(2, size=count))
    rois = np.hstack([starts, starts + sides]).astype(np.float32)
    return [rois, images, np.column_stack([images, rois[:, [1, 0, 3, 2]]]).astype(np.float32)]


def align(bins: int, small: bool, deterministic: bool = False) -> Case:
    def ours(x: Any, rois: Any, images: Any, _: Any) -> Any:
        with minigrad.using_config("deterministic", deterministic):
            return F.roi_average_align_2d(x, rois, images, bins, 1, 2)

    x, count = (_normal(2, 4, 30, 32), 6) if small else (_normal(2, 256, 100, 152), 512)
    return Case(
        ours,
        lambda x, _, __, rois: _vision().roi_align(x, rois, bins, 1, 2),
        [x],
        _boxes(count, x.shape[2:], 7, 28),
        target=None if deterministic else 2,
    )


def roi_pool(small: bool) -> Case:
    return dataclasses.replace(
        align(7, small),
        ours=lambda x, _, __, rois: minigrad.compat.torchvision.roi_pool(x, rois, 7),
        peer=lambda x, _, __, rois: _vision().roi_pool(x, rois, 7),
        target=None,
    )


def pyramid(small: bool) -> Case:
    size, channels, count = ((256, 256), 2, 8) if small else ((800, 1216), 256, 1000)
    strides, boxes = [4, 8, 16, 32], _boxes(count, size, 20, 0.75 * size[0])
    first = int((boxes[1] == 0).sum())
    pooler = functools.cache(lambda: _vision().MultiScaleRoIAlign(list("0123"), 7, 2))

    def peer(*arguments: Any) -> Any:
        maps, corners = dict(zip("0123", arguments)), arguments[-1][:, 1:]
        return pooler()(maps, [corners[:first], corners[first:]], [size] * 2)

    def ours(*arguments: Any) -> Any:
        return F.roi_pyramid_align_2d(
            arguments[:4], arguments[4], arguments[5], 7, [1 / s for s in strides], 2
        )

    return Case(
        ours, peer, [_normal(2, channels, size[0] // s, size[1] // s) for s in strides], boxes, target=2
    )


def _head_inputs(small: bool, ksize: int) -> list[Any]:
    count, channels = (2, 4) if small else (64, 256)
    return [
        _normal(count, channels, 14, 14),
        _normal(channels, channels, ksize, ksize, scale=0.02),
        _normal(channels),
    ]


def convolution(small: bool) -> Case:
    return Case(
        lambda x, W, b: F.convolution_2d(x, W, b, pad=1),
        lambda x, W, b: _nn().conv2d(x, W, b, padding=1),
        _head_inputs(small, 3),
    )


def deconvolution(ksize: int, small: bool) -> Case:
    return Case(
        lambda x, W, b: F.deconvolution_2d(x, W, b, 2, ksize // 4),
        lambda x, W, b: _nn().conv_transpose2d(x, W, b, 2, ksize // 4),
        _head_inputs(small, ksize),
    )


def _map(small: bool) -> Any:
    return _normal(2, 32, 5, 5) if small else _normal(32, 256, 28, 28)


def norm(kind: str, small: bool) -> Case:
    sides: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "batch": (
            lambda x, *affine: F.batch_normalization(x, *affine, eps=1e-5),
            lambda x, *affine: _nn().batch_norm(x, None, None, *affine, training=True),
        ),
        "instance": (
            F.instance_normalization,
            lambda x, *affine: _nn().instance_norm(x, None, None, *affine),
        ),
        "group": (
            lambda x, *affine: F.group_normalization(x, 32, *affine),
            lambda x, *affine: _nn().group_norm(x, 32, *affine),
        ),
    }
    x = _map(small)
    return Case(*sides[kind], [x, *_normal(2, x.shape[1])], target=0.8)


def max_pooling(small: bool) -> Case:
    return Case(
        lambda x: F.max_pooling_2d(x, 3, 2, 1, cover_all=False),
        lambda x: _nn().max_pool2d(x, 3, 2, 1),
        [_map(small)],
    )


def nms(small: bool) -> Case:
    # Whole corners and distinct scores, so that float32 and float64 keep the same boxes.
    boxes = _boxes(70 if small else 5000, (800, 1216), 20, 300)[0].round()
    scores = np.random.default_rng(0).permutation(len(boxes)).astype(np.float32)
    return Case(
        lambda b, s: F.nms(b, s, 0.5), lambda b, s: _vision().nms(b, s, 0.5), [], [boxes, scores], False
    )


def adam(small: bool) -> Case:
    optimizers: dict[str, Any] = {}

    def ours(weights: Any, gradient: Any) -> Any:
        if "ours" not in optimizers:
            link: Any = minigrad.Link()
            with link.init_scope():
                link.W = minigrad.Parameter(weights)
            link.W.grad, optimizers["ours"] = gradient, minigrad.optimizers.Adam(eps=1e-20).setup(link)
        optimizers["ours"].update()
        return weights

    def peer(weights: Any, gradient: Any) -> Any:
        if "peer" not in optimizers:
            weights.grad = gradient
            optimizers["peer"] = importlib.import_module("torch.optim").Adam([weights], eps=1e-20, fused=True)
        optimizers["peer"].step()
        return weights

    return Case(ours, peer, [], list(_normal(2, 100 if small else 1 << 24)), False)


def mask_head(small: bool) -> Case:
    x, count = (_normal(2, 4, 30, 32), 2) if small else (_normal(2, 256, 100, 152), 64)
    channels = x.shape[1]
    weights = [*_normal(4, channels, channels, 3, 3, scale=(4.5 * channels) ** -0.5)]
    weights += [
        _normal(channels, channels, 2, 2, scale=channels**-0.5),
        _normal(1, channels, 1, 1, scale=0.1),
    ]

    def ours(x: Any, *others: Any) -> Any:
        *convolutions, up, last, rois, images, _, masks = others
        h = F.roi_average_align_2d(x, rois, images, 14, 1, 2)
        for W in convolutions:
            h = F.relu(F.convolution_2d(h, W, pad=1))
        return F.sigmoid_cross_entropy(
            F.convolution_2d(F.relu(F.deconvolution_2d(h, up, stride=2)), last), masks
        )

    def peer(x: Any, *others: Any) -> Any:
        *convolutions, up, last, _, _, rois, masks = others
        h, nn = _vision().roi_align(x, rois, 14, 1, 2), _nn()
        for W in convolutions:
            h = nn.relu(nn.conv2d(h, W, padding=1))
        return nn.binary_cross_entropy_with_logits(
            nn.conv2d(nn.relu(nn.conv_transpose2d(h, up, stride=2)), last), masks
        )

    masks = (_normal(count, 1, 28, 28) > 0).astype(np.float32)
    # A ReLU near 0 may fall either way, which moves these gradients by half a percent even on a CPU.
    return Case(
        ours, peer, [x, *weights], [*_boxes(count, x.shape[2:], 7, 28), masks], target=0.5, tolerance=3e-2
    )


CASES: dict[str, Callable[[bool], Case]] = {
    "RoIAlign 7x7": functools.partial(align, 7),
    "RoIAlign 14x14": functools.partial(align, 14),
    "RoIAlign 7x7, deterministic": functools.partial(align, 7, deterministic=True),
    "pyramid align": pyramid,
    "max RoI pooling": roi_pool,
    "batch norm": functools.partial(norm, "batch"),
    "instance norm": functools.partial(norm, "instance"),
    "group norm": functools.partial(norm, "group"),
    "mask head step": mask_head,
    "convolution 3x3": convolution,
    "transposed convolution 2x2": functools.partial(deconvolution, 2),
    "transposed convolution 4x4": functools.partial(deconvolution, 4),
    "max pooling": max_pooling,
    "NMS": nms,
    "Adam": adam,
}
