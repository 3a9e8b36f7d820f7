"""The calls of `mmcv.ops`."""

from typing import Any

from minigrad._errors import integer, integers, one_of, positive
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import on_device
from minigrad.functions.points.ops import pool_points
from minigrad.functions.roi.arguments import roi_map, with_batch_column
from minigrad.functions.roi.rules import Integration
from minigrad.links.link import Link

__all__ = ["PrRoIPool", "RoIAwarePool3d", "prroi_pool"]


@on_device("features", "rois")
def prroi_pool(features: Tensor, rois: Tensor, output_size: Any, spatial_scale: float = 1.0) -> Variable:
    """`F.roi_precise_pooling_2d` for `rois` of (R, 5) as (batch, x1, y1, x2, y2)."""
    boxes = with_batch_column("prroi_pool", roi_map("prroi_pool", "features", features), "rois", rois)
    return boxes.pool(boxes.regions(Integration(), output_size, spatial_scale, "output_size"), box_grad=True)


class PrRoIPool(Link):
    """`prroi_pool` with its sizes fixed."""

    def __init__(self, output_size: Any, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = integers("PrRoIPool", "output_size", output_size, 2, least=1)
        self.spatial_scale = positive("PrRoIPool", "spatial_scale", spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Variable:
        return prroi_pool(features, rois, self.output_size, self.spatial_scale)


class RoIAwarePool3d(Link):
    """`F.roi_aware_pooling_3d`. As in mmcv, a voxel keeps one point fewer than `max_pts_per_voxel`."""

    def __init__(self, out_size: Any, max_pts_per_voxel: int = 128, mode: str = "max") -> None:
        super().__init__()
        self.out_size = integers("RoIAwarePool3d", "out_size", out_size, 3, least=1)
        self.max_pts_per_voxel = integer("RoIAwarePool3d", "max_pts_per_voxel", max_pts_per_voxel, least=1)
        self.mode = one_of("RoIAwarePool3d", "mode", mode, ("max", "avg"))

    @on_device("rois", "pts", "pts_feature", op="RoIAwarePool3d")
    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Variable:
        settings = self.out_size, self.mode, self.max_pts_per_voxel - 1
        return pool_points("RoIAwarePool3d", ("pts_feature", "pts"), pts_feature, pts, rois, *settings)
