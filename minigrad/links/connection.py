"""Layers with a weight `W` and a bias `b`."""

import math
from typing import Any

from minigrad import functions as F
from minigrad import initializers
from minigrad._errors import bad_value, integer, integers
from minigrad.backends.devices import Shape
from minigrad.functions._arguments import floats
from minigrad.link import Link
from minigrad.parameter import Parameter
from minigrad.variable import Tensor, Variable


class _Weighted(Link):
    b: Any

    def __init__(self, outputs: int, nobias: bool, initialW: Any, initial_bias: Any) -> None:
        super().__init__()
        weights = initializers.LeCunNormal() if initialW is None else initializers.as_initializer(initialW)
        with self.init_scope():
            self.W = Parameter(weights)
            self.b = None if nobias else Parameter(0 if initial_bias is None else initial_bias, outputs)


class Linear(_Weighted):
    """`F.linear`. `Linear(n)` has n outputs and infers its inputs."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        if out_size is None:
            in_size, out_size = None, in_size
        self.out_size = integer("Linear", "out_size", out_size, least=1)
        super().__init__(self.out_size, nobias, initialW, initial_bias)
        self.W._outline = (self.out_size, None)
        if in_size is not None:
            self.W.initialize((self.out_size, integer("Linear", "in_size", in_size, least=1)))

    def forward(self, x: Tensor, n_batch_axes: int = 1) -> Variable:
        if self.W.array is None:
            x = floats("Linear", "x", x)
            if x.ndim <= integer("Linear", "n_batch_axes", n_batch_axes, least=1):
                raise bad_value("Linear", "x", f"have more than {n_batch_axes} axes", f"shape {x.shape}")
            self.W.initialize((self.out_size, math.prod(x.shape[n_batch_axes:])))
        return F.linear(x, self.W, self.b, n_batch_axes)


class _Sliding(_Weighted):
    def __init__(
        self,
        ndim: int,
        sizes: tuple[Any, Any, Any],
        steps: tuple[Any, Any, Any, int],
        weights: tuple[bool, Any, Any],
    ) -> None:
        op = type(self).__name__
        in_channels, out_channels, ksize = (None, *sizes[:2]) if sizes[2] is None else sizes
        stride, self.pad, dilate, groups = steps
        ndim = integer(op, "ndim", ndim, least=1)
        self.ksize = integers(op, "ksize", ksize, ndim, least=1)
        self.stride = integers(op, "stride", stride, ndim, least=1)
        self.dilate = integers(op, "dilate", dilate, ndim, least=1)
        self.groups = integer(op, "groups", groups, least=1)
        self.out_channels = self._channels("out_channels", out_channels)
        super().__init__(self.out_channels, *weights)
        # The axis that depends on the input is the one in which two input sizes differ.
        shapes = self._weight_shape(self.groups), self._weight_shape(2 * self.groups)
        self.W._outline = tuple(a if a == b else None for a, b in zip(*shapes))
        if in_channels is not None:
            self.W.initialize(self._weight_shape(self._channels("in_channels", in_channels)))

    def _weight_shape(self, in_channels: int) -> Shape:
        raise NotImplementedError

    def _channels(self, name: str, count: Any) -> int:
        if integer(type(self).__name__, name, count, least=1) % self.groups:
            raise bad_value(type(self).__name__, name, f"be a multiple of groups ({self.groups})", count)
        return int(count)

    def _input(self, x: Tensor) -> Variable:
        x = floats(type(self).__name__, "x", x, ndim=len(self.ksize) + 2)
        if self.W.array is None:
            self.W.initialize(self._weight_shape(self._channels("x's channels", x.shape[1])))
        return x


class ConvolutionND(_Sliding):
    """`F.convolution_nd`. With no `ksize`, the two sizes are read as `out_channels, ksize`."""

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        cover_all: bool = False,
        dilate: Any = 1,
        groups: int = 1,
    ) -> None:
        sizes, steps = (in_channels, out_channels, ksize), (stride, pad, dilate, groups)
        super().__init__(ndim, sizes, steps, (nobias, initialW, initial_bias))
        self.cover_all = cover_all

    def _weight_shape(self, in_channels: int) -> Shape:
        return (self.out_channels, in_channels // self.groups, *self.ksize)

    def forward(self, x: Tensor) -> Variable:
        function = F.convolution_2d if len(self.ksize) == 2 else F.convolution_nd
        return function(
            self._input(x),
            self.W,
            self.b,
            self.stride,
            self.pad,
            self.cover_all,
            dilate=self.dilate,
            groups=self.groups,
        )


class DeconvolutionND(_Sliding):
    """`F.deconvolution_nd`. With no `ksize`, the two sizes are read as `out_channels, ksize`."""

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        outsize: Any = None,
        initialW: Any = None,
        initial_bias: Any = None,
        dilate: Any = 1,
        groups: int = 1,
    ) -> None:
        sizes, steps = (in_channels, out_channels, ksize), (stride, pad, dilate, groups)
        super().__init__(ndim, sizes, steps, (nobias, initialW, initial_bias))
        self.outsize = outsize

    def _weight_shape(self, in_channels: int) -> Shape:
        return (in_channels, self.out_channels // self.groups, *self.ksize)

    def forward(self, x: Tensor) -> Variable:
        function = F.deconvolution_2d if len(self.ksize) == 2 else F.deconvolution_nd
        return function(
            self._input(x),
            self.W,
            self.b,
            self.stride,
            self.pad,
            self.outsize,
            dilate=self.dilate,
            groups=self.groups,
        )


class Convolution2D(ConvolutionND):
    """`F.convolution_2d`. `Convolution2D(256, 3)` has 256 outputs and a 3x3 kernel, and infers its inputs."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Any = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            2,
            in_channels,
            out_channels,
            ksize,
            stride,
            pad,
            nobias,
            initialW,
            initial_bias,
            False,
            dilate,
            groups,
        )


class Deconvolution2D(DeconvolutionND):
    """`F.deconvolution_2d`, with the short form of `Convolution2D`."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        outsize: Any = None,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Any = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            2,
            in_channels,
            out_channels,
            ksize,
            stride,
            pad,
            nobias,
            outsize,
            initialW,
            initial_bias,
            dilate,
            groups,
        )
