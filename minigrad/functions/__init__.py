"""Differentiable ops. Each takes Variables or arrays, and can be differentiated to any order."""

from minigrad.functions import arithmetic as arithmetic  # For Variable's operators. Not public.
from minigrad.functions import moves as moves  # Likewise.
from minigrad.functions.activation import log_softmax, relu, sigmoid, softmax, tanh
from minigrad.functions.broadcasting import broadcast_to, mean, sum, sum_to
from minigrad.functions.convolution.ops import (
    convolution_2d,
    convolution_nd,
    deconvolution_2d,
    deconvolution_nd,
)
from minigrad.functions.elementwise import absolute, clip, exp, log, sqrt
from minigrad.functions.indexing import get_item, where
from minigrad.functions.linear_algebra import linear, matmul, norm
from minigrad.functions.loss import (
    huber_loss,
    mean_squared_error,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
)
from minigrad.functions.normalization.ops import (
    batch_normalization,
    fixed_batch_normalization,
    group_normalization,
    instance_normalization,
    layer_normalization,
)
from minigrad.functions.points.ops import roi_aware_pooling_3d
from minigrad.functions.pooling.ops import average_pooling_2d, max_pooling_2d, unpooling_2d
from minigrad.functions.roi.align import (
    roi_average_align_2d,
    roi_average_align_3d,
    roi_max_align_2d,
    roi_pyramid_align_2d,
)
from minigrad.functions.roi.pooling import (
    roi_average_pooling_2d,
    roi_max_pooling_2d,
    roi_pooling_2d,
    roi_precise_pooling_2d,
)
from minigrad.functions.roi.suppression import nms
from minigrad.functions.shape import cast, concat, reshape, transpose

__all__ = [
    "absolute",
    "average_pooling_2d",
    "batch_normalization",
    "broadcast_to",
    "cast",
    "clip",
    "concat",
    "convolution_2d",
    "convolution_nd",
    "deconvolution_2d",
    "deconvolution_nd",
    "exp",
    "fixed_batch_normalization",
    "get_item",
    "group_normalization",
    "huber_loss",
    "instance_normalization",
    "layer_normalization",
    "linear",
    "log",
    "log_softmax",
    "matmul",
    "max_pooling_2d",
    "mean",
    "mean_squared_error",
    "nms",
    "norm",
    "relu",
    "reshape",
    "roi_average_align_2d",
    "roi_average_align_3d",
    "roi_average_pooling_2d",
    "roi_aware_pooling_3d",
    "roi_max_align_2d",
    "roi_max_pooling_2d",
    "roi_pooling_2d",
    "roi_precise_pooling_2d",
    "roi_pyramid_align_2d",
    "sigmoid",
    "sigmoid_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "sqrt",
    "sum",
    "sum_to",
    "tanh",
    "transpose",
    "unpooling_2d",
    "where",
]
