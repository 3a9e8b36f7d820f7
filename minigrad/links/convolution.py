"""Convolutions and their transposes. `initialW` and `initial_bias` are as in `Linear`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

from minigrad import functions as F
from minigrad._errors import bad_value, check_flags, integer, integers, is_sequence
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats
from minigrad.links.connection import _AffineLink

P = ParamSpec("P")


class _ConvolutionBase(_AffineLink):
    def __init__(
        self,
        ndim: int,
        sizes: tuple[Any, Any, Any],
        geometry: tuple[Any, Any, Any, int],
        weights: tuple[bool, Any, Any],
    ) -> None:
        op = type(self).__name__
        in_channels, out_channels, ksize = (None, *sizes[:2]) if sizes[2] is None else sizes
        stride, pad, dilate, groups = geometry
        ndim = integer(op, "ndim", ndim, least=1)
        self.ksize, self._kernel = ksize, integers(op, "ksize", ksize, ndim, least=1)
        self.pad = pad if is_sequence(pad) or isinstance(pad, str) else (pad,) * ndim
        self.stride = integers(op, "stride", stride, ndim, least=1)
        self.dilate = integers(op, "dilate", dilate, ndim, least=1)
        self.groups = integer(op, "groups", groups, least=1)
        self.out_channels = self._channels("out_channels", out_channels)
        self.in_channels = None if in_channels is None else self._channels("in_channels", in_channels)
        super().__init__(self.in_channels, self.out_channels, self._weight_shape(None), *weights)

    def _initialize_params(self, inputs: int, /) -> None:
        self.W.initialize(self._weight_shape(self._channels("x's channels", inputs)))

    @property
    def printable_specs(self) -> Iterable[tuple[str, Any]]:
        names = "in_channels", "out_channels", "ksize", "stride", "pad", "nobias", "dilate", "groups"
        return [(name, self.b is None if name == "nobias" else getattr(self, name)) for name in names]

    def _weight_shape(self, in_channels: int | None) -> Any:
        raise NotImplementedError

    def _channels(self, name: str, count: Any) -> int:
        if integer(type(self).__name__, name, count, least=1) % self.groups:
            raise bad_value(type(self).__name__, name, f"be a multiple of groups ({self.groups})", count)
        return int(count)

    def _input(self, x: Tensor) -> Variable:
        x = floats(type(self).__name__, "x", x, ndim=len(self._kernel) + 2)
        if self.W.array is None:
            self._initialize_params(x.shape[1])
        return x

    def _apply_op(self, op: Callable[..., Variable], x: Tensor, size_option: Any) -> Variable:
        operands = self._input(x), self.W, self.b
        return op(*operands, self.stride, self.pad, size_option, dilate=self.dilate, groups=self.groups)


class ConvolutionND(_ConvolutionBase):
    """`F.convolution_nd` over `ndim` axes, with `W` of shape (out_channels, in_channels / groups, *ksize).

    With no `ksize`, the two sizes are read as `out_channels, ksize`, and the inputs are inferred.
    """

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
        check_flags(type(self).__name__, nobias=nobias, cover_all=cover_all)
        sizes, geometry = (in_channels, out_channels, ksize), (stride, pad, dilate, groups)
        super().__init__(ndim, sizes, geometry, (nobias, initialW, initial_bias))
        self.cover_all = cover_all

    def _weight_shape(self, in_channels: int | None) -> Any:
        return (self.out_channels, in_channels and in_channels // self.groups, *self._kernel)

    def forward(self, x: Tensor) -> Variable:
        function = F.convolution_2d if len(self._kernel) == 2 else F.convolution_nd
        return self._apply_op(function, x, self.cover_all)


class DeconvolutionND(_ConvolutionBase):
    """`F.deconvolution_nd` over `ndim` axes, with `W` of shape (in_channels, out_channels / groups, *ksize).

    With no `ksize`, the two sizes are read as `out_channels, ksize`, and the inputs are inferred.
    """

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
        check_flags(type(self).__name__, nobias=nobias)
        sizes, geometry = (in_channels, out_channels, ksize), (stride, pad, dilate, groups)
        super().__init__(ndim, sizes, geometry, (nobias, initialW, initial_bias))
        self.outsize = outsize

    def _weight_shape(self, in_channels: int | None) -> Any:
        return (in_channels, self.out_channels // self.groups, *self._kernel)

    def forward(self, x: Tensor) -> Variable:
        function = F.deconvolution_2d if len(self._kernel) == 2 else F.deconvolution_nd
        return self._apply_op(function, x, self.outsize)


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
        sizes = in_channels, out_channels, ksize
        super().__init__(2, *sizes, stride, pad, nobias, initialW, initial_bias, False, dilate, groups)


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
        sizes = in_channels, out_channels, ksize
        super().__init__(2, *sizes, stride, pad, nobias, outsize, initialW, initial_bias, dilate, groups)


class DilatedConvolution2D(ConvolutionND):
    """`Convolution2D` with `dilate` among the positional arguments, and no groups."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        dilate: Any = 1,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, ksize
        super().__init__(2, *sizes, stride, pad, nobias, initialW, initial_bias, dilate=dilate)


def _with_ndim(
    ndim: int, init: Callable[Concatenate[Any, int, P], None]
) -> Callable[Concatenate[Any, P], None]:
    """A constructor with its first argument, `ndim`, filled in."""

    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        init(self, ndim, *args, **kwargs)

    others = [parameter for name, parameter in inspect.signature(init).parameters.items() if name != "ndim"]
    vars(__init__)["__signature__"] = inspect.Signature(others)
    return __init__


class Convolution1D(ConvolutionND):
    """`ConvolutionND` over inputs of shape (N, C, L), with all its arguments but `ndim`."""

    __init__ = _with_ndim(1, ConvolutionND.__init__)


class Convolution3D(ConvolutionND):
    """`ConvolutionND` over inputs of shape (N, C, D, H, W), with all its arguments but `ndim`."""

    __init__ = _with_ndim(3, ConvolutionND.__init__)


class Deconvolution1D(DeconvolutionND):
    """`DeconvolutionND` over inputs of shape (N, C, L), with all its arguments but `ndim`."""

    __init__ = _with_ndim(1, DeconvolutionND.__init__)


class Deconvolution3D(DeconvolutionND):
    """`DeconvolutionND` over inputs of shape (N, C, D, H, W), with all its arguments but `ndim`."""

    __init__ = _with_ndim(3, DeconvolutionND.__init__)
