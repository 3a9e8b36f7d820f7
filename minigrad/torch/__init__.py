"""minigrad's ops on torch tensors, differentiable to any order. Nothing else in minigrad imports torch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("minigrad.torch needs PyTorch. Run pip install torch", name="torch") from None

from minigrad.torch.autograd import wrap
from minigrad.torch.modules import PrRoIPool, RoIAlign, RoIAlign3d, RoIAwarePool3d, RoIPool
from minigrad.torch.ops import prroi_pool, roi_align, roi_align_3d, roi_pool, roiaware_pool3d

__all__ = [
    "PrRoIPool",
    "RoIAlign",
    "RoIAlign3d",
    "RoIAwarePool3d",
    "RoIPool",
    "prroi_pool",
    "roi_align",
    "roi_align_3d",
    "roi_pool",
    "roiaware_pool3d",
    "wrap",
]
