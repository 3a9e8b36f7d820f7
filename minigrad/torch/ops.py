"""The RoI and sampling ops on tensors, with torchvision's and mmcv's arguments. Boxes are x-first."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigrad._errors import bad_type, bad_value, check_flags, grid_size, integer, one_of
from minigrad.compat import mmcv, torchvision
from minigrad.engine import Variable
from minigrad.functions.points.ops import pool_points
from minigrad.functions.roi.arguments import box_variable, peer_sampling, roi_map, with_batch_column
from minigrad.torch import shapes
from minigrad.torch.library import registered

_CORNERS = {2: "x1, y1, x2, y2", 3: "x1, y1, z1, x2, y2, z2"}
_MODES = ("max", "avg")


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """torchvision's `roi_align`: `input` of (N, C, H, W) to (K, C, *output_size), by bilinear samples.

    `boxes` is (K, 5) as (batch, x1, y1, x2, y2), or a list of one (L, 4) for each image. They get a gradient
    if they require one. A `sampling_ratio` of 0 or less is automatic, which makes the result jump as a box
    grows. `aligned` shifts boxes by half a cell, and removes their minimum size of one cell.
    """
    check_flags("roi_align", aligned=aligned)
    rois = _box_table("roi_align", input, boxes, 2)
    return _align(input, rois, *_numbers(output_size, spatial_scale, sampling_ratio, aligned))


def roi_align_3d(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`roi_align` for `input` of (N, C, D, H, W), and an `output_size` of one integer or (d, h, w).

    `boxes` is (K, 7) as (batch, x1, y1, z1, x2, y2, z2), or a list of one (L, 6) for each volume.
    """
    check_flags("roi_align_3d", aligned=aligned)
    rois = _box_table("roi_align_3d", input, boxes, 3)
    return _align_3d(input, rois, *_numbers(output_size, spatial_scale, sampling_ratio, aligned))


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Any, spatial_scale: float = 1.0
) -> Tensor:
    """torchvision's `roi_pool`: the largest cell of each bin, with shapes and boxes as in `roi_align`.

    Corners are rounded, so the gradient of the boxes is 0.
    """
    return _pool(input, _box_table("roi_pool", input, boxes, 2), *_numbers(output_size, spatial_scale))


def prroi_pool(features: Tensor, rois: Tensor, output_size: Any, spatial_scale: float = 1.0) -> Tensor:
    """mmcv's precise pooling: `features` of (N, C, H, W) to (R, C, *output_size), by exact integrals.

    `rois` is (R, 5) as (batch, x1, y1, x2, y2). They get a continuous gradient if they require one.
    """
    _check_tensors("prroi_pool", features=features, rois=rois)
    return _precise(features, rois, *_numbers(output_size, spatial_scale))


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: Any,
    max_pts_per_voxel: int = 128,
    mode: str | int = "max",
) -> Tensor:
    """mmcv's RoI-aware pooling: `pts_feature` of (P, C), at `pts` of (P, 3), to (R, *out_size, C).

    `rois` is (R, 7) as (cx, cy, z, sx, sy, sz, yaw), where z is the bottom of a box. `mode` is "max" or 0, or
    "avg" or 1. A voxel keeps `max_pts_per_voxel - 1` points. The gradients of `rois` and `pts` are 0.
    """
    _check_tensors("roiaware_pool3d", rois=rois, pts=pts, pts_feature=pts_feature)
    # The features come first, as they decide the dtype of the result.
    return _pool_points(pts_feature, pts, rois, *_numbers(out_size, max_pts_per_voxel, mode))


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """torchvision's `deform_conv2d`: a convolution whose taps are moved by `offset` and scaled by `mask`.

    `offset` is (N, G * kh * kw * 2, H', W') with y first, and `mask` is (N, G * kh * kw, H', W').
    """
    optional = {name: x for name, x in (("bias", bias), ("mask", mask)) if x is not None}
    _check_tensors("deform_conv2d", input=input, offset=offset, weight=weight, **optional)
    return _deform(input, offset, weight, bias, *_numbers(stride, padding, dilation), mask)


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """torchvision's `ps_roi_align`: (N, C * oh * ow, H, W) to (K, C, oh, ow), for `roi_align`'s boxes."""
    rois = _box_table("ps_roi_align", input, boxes, 2)
    return _ps_align(input, rois, *_numbers(output_size, spatial_scale, sampling_ratio), True)


def ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Any, spatial_scale: float = 1.0
) -> Tensor:
    """torchvision's `ps_roi_pool`: the mean of whole cells, with the shapes of `ps_roi_align`.

    Corners are rounded, so the gradient of the boxes is 0.
    """
    return _ps_pool(input, _box_table("ps_roi_pool", input, boxes, 2), *_numbers(output_size, spatial_scale))


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """mmcv's `roi_align_rotated`, for `rois` of (R, 6) as (batch, cx, cy, w, h, angle).

    They get a gradient if they require one. The angle is anticlockwise on the screen, unless `clockwise`.
    """
    check_flags("roi_align_rotated", aligned=aligned, clockwise=clockwise)
    _check_tensors("roi_align_rotated", input=input, rois=rois)
    settings = _numbers(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
    return _rotated(input, rois, *settings, True)


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """mmcv's `deform_roi_pool`: aligned `roi_align`, with each bin moved by `gamma * offset` box sides.

    `rois` is (R, 5) as (batch, x1, y1, x2, y2), and `offset` is (R, 2, *output_size) with x first, or None.
    """
    optional = {} if offset is None else {"offset": offset}
    _check_tensors("deform_roi_pool", input=input, rois=rois, **optional)
    settings = _numbers(output_size, spatial_scale, sampling_ratio, gamma)
    return _deform_pool(input, rois, offset, *settings, True)


def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """mmcv's `box_iou_rotated`, with gradients. Boxes are (cx, cy, w, h, angle), and `aligned` pairs them."""
    check_flags("box_iou_rotated", aligned=aligned, clockwise=clockwise)
    _check_tensors("box_iou_rotated", bboxes1=bboxes1, bboxes2=bboxes2)
    return _rotated_iou(bboxes1, bboxes2, *_numbers(mode, aligned, clockwise))


def _check_tensors(op: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not torch.is_tensor(value):
            raise bad_type(op, name, "be a tensor", type(value).__name__)


def _numbers(*settings: Any) -> list[Any]:
    """The settings, with tensors read as numbers. One that requires a gradient is refused later."""

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        return value.tolist() if torch.is_tensor(value) and not value.requires_grad else value

    return list(map(plain, settings))


def _box_table(op: str, input: Any, boxes: Any, axes: int) -> Tensor:
    """One row for each box, with the index of its image in the first column."""
    if not isinstance(boxes, (list, tuple)):
        _check_tensors(op, input=input, boxes=boxes)
        return boxes
    _check_tensors(op, input=input, **{f"boxes[{i}]": part for i, part in enumerate(boxes)})
    for i, part in enumerate(boxes):
        if part.shape[1:] != (2 * axes,):
            rule = f"be (L, {2 * axes}) as ({_CORNERS[axes]})"
            raise bad_value(op, f"boxes[{i}]", rule, f"shape {tuple(part.shape)}")
    # In float64, as a narrow dtype cannot count the images.
    rows = [torch.nn.functional.pad(part.double(), (1, 0), value=i) for i, part in enumerate(boxes)]
    return torch.cat(rows) if rows else input.new_zeros(0, 1 + 2 * axes)


def _align_variables(op: str, axes: int, x: Variable, rois: Variable, *settings: Any) -> Variable:
    output_size, spatial_scale, ratio, aligned = settings
    x, width = roi_map(op, "input", x, axes), 1 + 2 * axes
    rois = box_variable(op, "boxes", rois, width, f"(K, {width}) as (batch, {_CORNERS[axes]})")
    boxes, rule = with_batch_column(op, x, "boxes", rois), peer_sampling(op, ratio, aligned, axes)
    return boxes.pool(boxes.regions(rule, output_size, spatial_scale, "output_size"), box_grad=True)


def _pool_variables(x: Variable, pts: Variable, rois: Variable, size: Any, most: Any, mode: Any) -> Variable:
    op = "roiaware_pool3d"
    grid, cap = grid_size(op, "out_size", size, 3), integer(op, "max_pts_per_voxel", most, 1) - 1
    mode = one_of(op, "mode", _MODES[mode] if type(mode) is int and mode in (0, 1) else mode, _MODES)
    return pool_points(op, ("pts_feature", "pts"), x, pts, rois, grid, mode, cap)


_align = registered("roi_align", functools.partial(_align_variables, "roi_align", 2), shapes.pooled)
_align_3d = registered("roi_align_3d", functools.partial(_align_variables, "roi_align_3d", 3), shapes.pooled)
_pool_points = registered("roiaware_pool3d", _pool_variables, shapes.voxels)
_pool = registered("roi_pool", torchvision.roi_pool, shapes.pooled)
_precise = registered("prroi_pool", mmcv.prroi_pool, shapes.pooled)
_deform = registered("deform_conv2d", torchvision.deform_conv2d, shapes.deformable_convolved)
_ps_pool = registered("ps_roi_pool", torchvision.ps_roi_pool, shapes.position_sensitive)
_rotated_iou = registered("box_iou_rotated", mmcv.box_iou_rotated, shapes.overlaps)
# These take a last argument, `box_grad`.
_ps_align = registered("ps_roi_align", torchvision._ps_roi_align, shapes.position_sensitive)
_rotated = registered("roi_align_rotated", mmcv._roi_align_rotated, shapes.pooled)
_deform_pool = registered("deform_roi_pool", mmcv._deform_roi_pool, shapes.deformable_pooled)
