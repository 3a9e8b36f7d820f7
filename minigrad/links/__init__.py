"""Layers with parameters. A size given as None, or left out, is taken from the first input."""

from minigrad.links.connection import Convolution2D, ConvolutionND, Deconvolution2D, DeconvolutionND, Linear
from minigrad.links.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
)

__all__ = [
    "BatchNormalization",
    "Convolution2D",
    "ConvolutionND",
    "Deconvolution2D",
    "DeconvolutionND",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "Linear",
]
