"""Paddle's transposed convolution."""

from typing import Any

from minigrad._errors import bad_value, integer, integers, is_sequence, one_of
from minigrad.backends.devices import Shape
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats, on_device, shaped
from minigrad.functions._windows import Pads
from minigrad.functions.convolution.ops import deconvolve

_OP = "conv2d_transpose"


@on_device("x", "weight", "bias")
def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: "Tensor | None" = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """`F.deconvolution_2d`. `weight` is (in, out / groups, kh, kw), for "NHWC" too.

    `padding` is an integer, [h, w], [top, bottom, left, right], four pairs in the order of `data_format`,
    "VALID" or "SAME". "SAME" pads as a convolution of the input would, so the output need not be
    `n * stride`, and it resets `dilation` to 1. `output_padding` or `output_size` extends the far end by
    less than `stride`.
    """
    x, weight = floats(_OP, "x", x, ndim=4), floats(_OP, "weight", weight, ndim=4)
    channels_last = one_of(_OP, "data_format", data_format, ("NCHW", "NHWC")) == "NHWC"
    if x.shape[3 if channels_last else 1] != len(weight):
        rule = f"have {len(weight)} channels in {data_format}, as weight is {weight.shape}"
        raise bad_value(_OP, "x", rule, f"shape {x.shape}")
    if bias is not None:
        channels = weight.shape[1] * integer(_OP, "groups", groups, least=1)
        shaped(_OP, "bias", floats(_OP, "bias", bias), (channels,))
    if channels_last:
        x = x.transpose(0, 3, 1, 2)
    strides, dilations = integers(_OP, "stride", stride, 2, 1), integers(_OP, "dilation", dilation, 2, 1)
    axes = list(zip(x.shape[2:], weight.shape[2:], strides))
    if isinstance(padding, str) and padding.upper() == "SAME":
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in axes]
        pads, dilations = tuple((total // 2, total - total // 2) for total in totals), (1, 1)
    else:
        pads = _pads(padding, channels_last)

    natural = [s * (n - 1) + d * (k - 1) + 1 - sum(p) for (n, k, s), d, p in zip(axes, dilations, pads)]
    size = _output_size(natural, strides, output_padding, output_size)
    if min(size) < 1:
        raise bad_value(_OP, "padding", "leave some output", f"{padding}, which gives a map of {size}")
    y = deconvolve(_OP, x, weight, bias, strides, pads, size, dilations, groups)
    return y.transpose(0, 2, 3, 1) if channels_last else y


def _pads(padding: Any, channels_last: bool) -> Pads:
    if isinstance(padding, str):
        one_of(_OP, "padding", padding.upper(), ("SAME", "VALID"))
        padding = 0
    items = list(padding) if is_sequence(padding) else [padding] * 2
    if len(items) == 4 and all(is_sequence(item) and len(item) == 2 for item in items):
        spatial, others = (items[1:3], items[::3]) if channels_last else (items[2:], items[:2])
        if any(side != 0 for pair in others for side in pair):
            raise bad_value(_OP, "padding", "be 0 on the batch and channel axes", padding)
        items = [side for pair in spatial for side in pair]
    if len(items) not in (2, 4) or any(map(is_sequence, items)):
        rule = "be an integer, [h, w], [top, bottom, left, right], four pairs, 'SAME' or 'VALID'"
        raise bad_value(_OP, "padding", rule, padding)
    sides = [integer(_OP, "padding", item, least=0) for item in items]
    return tuple(zip(sides, sides) if len(sides) == 2 else zip(sides[::2], sides[1::2]))


def _output_size(natural: list[int], strides: Shape, output_padding: Any, output_size: Any) -> Shape:
    extra = integers(_OP, "output_padding", output_padding, 2, least=0)
    if output_size is None:
        if any(more >= s for more, s in zip(extra, strides)):
            raise bad_value(_OP, "output_padding", f"be less than stride {strides}", output_padding)
        return tuple(n + more for n, more in zip(natural, extra))
    if any(extra):
        raise bad_value(_OP, "output_padding", "be 0 if output_size is given", output_padding)
    size = integers(_OP, "output_size", output_size, 2, least=1)
    if not all(n <= wanted < n + s for n, wanted, s in zip(natural, size, strides)):
        allowed = " x ".join(str([n, n + s - 1]) for n, s in zip(natural, strides))
        raise bad_value(_OP, "output_size", f"be within {allowed}", output_size)
    return size
