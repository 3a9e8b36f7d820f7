"""The three faces of `sum(gy * convolve(x, W))`. The backward of each is made of the other two."""

from typing import Any

from minigrad._errors import bad_value, integer
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions import broadcasting
from minigrad.functions._arguments import feature_map, floats, on_device, shaped
from minigrad.functions._windows import Window, sliding, spreading
from minigrad.functions.convolution import kernels
from minigrad.functions.shape import cast


class _Face(Op):
    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def partials(
        self, a: Variable, b: Variable, g: Variable
    ) -> list[tuple[type["_Face"], Variable, Variable]]:
        """For each of the two inputs, the face and the operands that give its gradient."""
        raise NotImplementedError

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (a, b), (g,) = self.get_retained_inputs(), grads
        partials = self.partials(a, b, g)
        gradients = []
        for i in indexes:
            if i < 2:
                face, *operands = partials[i]
                gradients.append(face(self.window, self.groups).apply(operands)[0])
            else:
                gradients.append(broadcasting.sum(g, (0, *range(2, g.ndim))))  # The bias.
        return gradients


class Convolution(_Face):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (kernels(inputs[0]).convolve(self.window, self.groups, *inputs),)

    def partials(self, x: Variable, W: Variable, g: Variable) -> list[tuple[type[_Face], Variable, Variable]]:
        return [(Deconvolution, g, W), (WeightGradient, x, g)]


class Deconvolution(_Face):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (kernels(inputs[0]).deconvolve(self.window, self.groups, *inputs),)

    def partials(self, y: Variable, W: Variable, g: Variable) -> list[tuple[type[_Face], Variable, Variable]]:
        return [(Convolution, g, W), (WeightGradient, g, y)]


class WeightGradient(_Face):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (kernels(inputs[0]).weight_gradient(self.window, self.groups, *inputs),)

    def partials(self, x: Variable, y: Variable, g: Variable) -> list[tuple[type[_Face], Variable, Variable]]:
        return [(Deconvolution, y, g), (Convolution, x, g)]


@on_device("x", "W", "b")
def convolution_2d(
    x: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    *,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """Cross-correlate `x`, (N, in, H, W), with `W`, (out, in / groups, kh, kw), and add `b`, (out,).

    `stride` and `dilate` are an integer or an (h, w) pair. `pad` is either of those, a (before, after)
    pair for each axis, "valid", or "same" (the output is `ceil(n / stride)`). `cover_all` adds a last
    position where the stride would leave input unread. `W` and `b` are converted to `x`'s dtype.
    """
    x = floats("convolution_2d", "x", x, ndim=4)
    return _convolve("convolution_2d", x, W, b, stride, pad, cover_all, dilate, groups)


@on_device("x", "W", "b")
def convolution_nd(
    x: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_2d` for any number of spatial axes."""
    return _convolve("convolution_nd", x, W, b, stride, pad, cover_all, dilate, groups)


@on_device("x", "W", "b")
def dilated_convolution_2d(
    x: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    dilate: Any = 1,
    cover_all: bool = False,
) -> Variable:
    """`convolution_2d`, with `dilate` as a positional argument."""
    x = floats("dilated_convolution_2d", "x", x, ndim=4)
    return _convolve("dilated_convolution_2d", x, W, b, stride, pad, cover_all, dilate, 1)


@on_device("x", "W", "b")
def deconvolution_2d(
    x: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    *,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """The transpose of `convolution_2d`. `W` is (in, out / groups, kh, kw).

    An axis of the output has `stride * (n - 1) + dilate * (k - 1) + 1 - before - after` cells, or
    `n * stride` if `pad` is "same". `outsize` moves its far end by up to `stride - 1`, either way.
    With "same", it is any size that a "same" convolution takes to n.
    """
    x = floats("deconvolution_2d", "x", x, ndim=4)
    return deconvolve("deconvolution_2d", x, W, b, stride, pad, outsize, dilate, groups)


@on_device("x", "W", "b")
def deconvolution_nd(
    x: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_2d` for any number of spatial axes."""
    return deconvolve("deconvolution_nd", x, W, b, stride, pad, outsize, dilate, groups)


def _convolve(
    op: str, x: Any, W: Any, b: Any, stride: Any, pad: Any, cover_all: bool, dilate: Any, groups: int
) -> Variable:
    x, W, groups = _operands(op, x, W, groups)
    _check_channels(op, x, W, groups, W.shape[1] * groups)
    window = sliding(op, x.shape[2:], W.shape[2:], stride, pad, dilate, cover_all)
    return Convolution(window, groups).apply((x, W, *_bias(op, b, x, W.shape[0])))[0]


def deconvolve(
    op: str, x: Any, W: Any, b: Any, stride: Any, pad: Any, outsize: Any, dilate: Any, groups: int
) -> Variable:
    """`deconvolution_nd`, with errors in the name of `op`."""
    x, W, groups = _operands(op, x, W, groups)
    _check_channels(op, x, W, groups, W.shape[0])
    window = spreading(op, x.shape[2:], W.shape[2:], stride, pad, dilate, outsize)
    return Deconvolution(window, groups).apply((x, W, *_bias(op, b, x, W.shape[1] * groups)))[0]


def _operands(op: str, x: Any, W: Any, groups: Any) -> tuple[Variable, Variable, int]:
    x = feature_map(op, "x", x)
    W = floats(op, "W", W, x.ndim)
    if W.size == 0:
        raise bad_value(op, "W", "have no empty axis", f"shape {W.shape}")
    if W.shape[0] % integer(op, "groups", groups, least=1):
        raise bad_value(op, "groups", f"divide the first axis of W, which is {W.shape}", groups)
    return x, cast(W, x.dtype), int(groups)


def _check_channels(op: str, x: Variable, W: Variable, groups: int, channels: int) -> None:
    if x.shape[1] != channels:
        rule = f"have {channels} channels, as W is {W.shape} and groups is {groups}"
        raise bad_value(op, "x", rule, f"shape {x.shape}")


def _bias(op: str, b: Any, x: Variable, channels: int) -> list[Variable]:
    return [] if b is None else [cast(shaped(op, "b", floats(op, "b", b), (channels,)), x.dtype)]
