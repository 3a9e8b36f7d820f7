"""The RoI ops as `torch.nn.Module`s. They hold settings and no state."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from minigrad.torch import ops


class _Settings(nn.Module):  # type: ignore[misc]
    """Keeps its keywords as attributes, which may be assigned later."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._names = list(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


class RoIAlign(_Settings):
    """`roi_align` with its settings fixed, as `torchvision.ops.RoIAlign`."""

    def __init__(
        self, output_size: Any, spatial_scale: float = 1.0, sampling_ratio: int = -1, aligned: bool = False
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
        )

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_align(input, rois, **self._settings())


class RoIAlign3d(RoIAlign):
    """`roi_align_3d` with its settings fixed."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_align_3d(input, rois, **self._settings())


class RoIPool(_Settings):
    """`roi_pool` with its settings fixed, as `torchvision.ops.RoIPool`."""

    def __init__(self, output_size: Any, spatial_scale: float = 1.0) -> None:
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_pool(input, rois, **self._settings())


class PrRoIPool(_Settings):
    """`prroi_pool` with its settings fixed, as `mmcv.ops.PrRoIPool`."""

    def __init__(self, output_size: Any, spatial_scale: float = 1.0) -> None:
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return ops.prroi_pool(features, rois, **self._settings())


class RoIAwarePool3d(_Settings):
    """`roiaware_pool3d` with its settings fixed, as `mmcv.ops.RoIAwarePool3d`."""

    def __init__(self, out_size: Any, max_pts_per_voxel: int = 128, mode: str = "max") -> None:
        super().__init__(out_size=out_size, max_pts_per_voxel=max_pts_per_voxel, mode=mode)

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return ops.roiaware_pool3d(rois, pts, pts_feature, **self._settings())
