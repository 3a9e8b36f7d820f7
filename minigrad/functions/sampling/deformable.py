"""Deformable convolution: `sum(y * W * shares * x[sources])` is linear in each of its four operands."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_value, integer
from minigrad.backends import blocks
from minigrad.backends.arrays import kernels as array_kernels
from minigrad.backends.devices import Array, Shape, array_module, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable
from minigrad.functions._arguments import floats, on_device, shaped
from minigrad.functions._windows import Window, sliding
from minigrad.functions.broadcasting import bias
from minigrad.functions.joining import separate
from minigrad.functions.sampling.interpolation import corners, evenly, linear, spoil
from minigrad.functions.shape import cast, reshape, transpose
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.nodes import ChannelsLast
from minigrad.functions.sparse.patterns import Entries

X, SHARES, WEIGHTS, Y = OPERANDS = range(4)


@on_device("x", "offset", "W", "b", "mask")
def deformable_convolution_2d(
    x: Tensor,
    offset: Tensor,
    W: Tensor,
    b: "Tensor | None" = None,
    stride: Any = 1,
    pad: Any = 0,
    *,
    dilate: Any = 1,
    groups: int = 1,
    mask: "Tensor | None" = None,
) -> Variable:
    """`convolution_2d` in which each tap of each output is moved by `offset` and scaled by `mask`.

    `offset` is (N, G * kh * kw * 2, H', W'), ordered by group, row, column and then (dy, dx), in cells.
    `mask` is (N, G * kh * kw, H', W'). Each of the G groups moves its own share of the input channels,
    whatever `groups` is. The map fades to 0 over one cell.
    """
    names = "x", "W", "b"
    return deform("deformable_convolution_2d", names, x, offset, W, b, stride, pad, dilate, groups, mask)


@on_device("x", "offset", "W", "b")
def deformable_convolution_2d_sampler(
    x: Tensor, offset: Tensor, W: Tensor, b: "Tensor | None" = None, stride: Any = 1, pad: Any = 0
) -> Variable:
    """`deformable_convolution_2d` for an `offset` of (N, 2 * kh * kw, H', W'): every dx, then every dy."""
    op = "deformable_convolution_2d_sampler"
    offset, taps = floats(op, "offset", offset, 4), math.prod(floats(op, "W", W, 4).shape[2:])
    batch, channels, *size = offset.shape
    if channels != 2 * taps:
        raise bad_value(op, "offset", f"have {2 * taps} channels, 2 for each tap", f"shape {offset.shape}")
    by_tap = transpose(reshape(offset, (batch, 2, taps, *size))[:, ::-1], (0, 2, 1, 3, 4))
    return deform(op, ("x", "W", "b"), x, reshape(by_tap, offset.shape), W, b, stride, pad, 1, 1, None)


def deform(
    op: str,
    names: tuple[str, str, str],
    x: Any,
    offset: Any,
    W: Any,
    b: Any,
    stride: Any,
    pad: Any,
    dilate: Any,
    groups: Any,
    mask: Any,
) -> Variable:
    """`names` is what `op` calls x, W and b."""
    x, W, offset = floats(op, names[0], x, 4), floats(op, names[1], W, 4), floats(op, "offset", offset, 4)
    if W.size == 0:
        raise bad_value(op, names[1], "have no empty axis", f"shape {W.shape}")
    if len(W) % integer(op, "groups", groups, least=1):
        raise bad_value(op, "groups", f"divide the first axis of {names[1]}, which is {W.shape}", groups)
    if x.shape[1] != W.shape[1] * groups:
        rule = f"have {W.shape[1] * groups} channels, as {names[1]} is {W.shape} and groups is {groups}"
        raise bad_value(op, names[0], rule, f"shape {x.shape}")
    window = sliding(op, x.shape[2:], W.shape[2:], stride, pad, dilate, False)
    parts, rest = divmod(offset.shape[1], 2 * window.taps)
    if rest or not parts or x.shape[1] % parts:
        rule = (
            f"have {2 * window.taps} channels, or that many for each of some groups that divide {x.shape[1]}"
        )
        raise bad_value(op, "offset", rule, f"shape {offset.shape}")
    shaped(op, "offset", offset, (len(x), offset.shape[1], *window.small))
    if mask is not None:
        mask = shaped(op, "mask", floats(op, "mask", mask), (len(x), parts * window.taps, *window.small))
    if b is not None:
        b = cast(shaped(op, names[2], floats(op, names[2], b), (len(W),)), sum_dtype(x.dtype))

    (wide,) = ChannelsLast().apply((cast(x, sum_dtype(x.dtype)),))
    sources, shares = _table(wide, offset, mask, window, parts)
    taps = _Taps(sources, parts, int(groups), x.shape, W.shape, (len(x), len(W), *window.small))
    y = _faces(taps, {X: wide, SHARES: shares, WEIGHTS: cast(W, wide.dtype)}, [Y])[Y]
    y = spoil(y, _lost(offset.array, taps))
    return cast(y if b is None else bias(y, b), x.dtype)


def _table(x: Variable, offset: Variable, mask: Any, window: Window, parts: int) -> tuple[Array, Variable]:
    """Entries by image, position, tap, part and corner. Each part of a cell's channels counts as a cell."""
    xp, (height, width) = x.xp, window.large

    def by_position(values: Variable) -> Variable:
        return transpose(reshape(values, (len(x), parts, *window.ksize, *window.small)), (0, 4, 5, 2, 3, 1))

    axes, moves = [], separate(reshape(offset, (len(x), parts * window.taps, 2, *window.small)), 2)
    for axis, source in enumerate(map(by_position, moves)):
        starts = xp.arange(window.small[axis]) * float(window.stride[axis]) - window.before[axis]
        plain = starts[:, None] + xp.arange(window.ksize[axis]) * float(window.dilate[axis])
        plain = plain[None, :, None, :, None] if axis else plain[:, None, :, None, None]
        places, stride = source.array.astype(np.float64, "C") + plain, parts * (1 if axis else width)
        axes.append(linear(source, places, 1.0, window.large[axis], stride, x.dtype))
    origins = xp.arange(len(x)).reshape(len(x), 1, 1, 1, 1, 1) * (height * width * parts) + xp.arange(parts)
    return corners(axes, origins, None if mask is None else by_position(cast(mask, x.dtype)))


@dataclasses.dataclass
class _Taps:
    sources: Array
    parts: int  # of the input channels, each with its own offsets
    groups: int
    x_shape: Shape
    W_shape: Shape
    y_shape: Shape

    def blocks(self) -> Iterator[tuple[slice, slice, slice, Entries]]:
        """Some positions, their entries, the cells of their images, and the map from those to their taps.

        The samples of all channels exist for one block at a time.
        """
        (batch, channels, *size), taps = self.x_shape, math.prod(self.W_shape[2:])
        positions, cells, each = math.prod(self.y_shape[2:]), math.prod(size) * self.parts, taps * self.parts
        count = batch * positions
        for span in blocks.split(count, -(-count * taps * channels // (8 * blocks.SCRATCH))):
            own = slice(4 * each * span.start, 4 * each * span.stop)
            first, end = span.start // positions * cells, -(-span.stop // positions) * cells
            sources, width = self.sources[own] - first, channels // self.parts
            shapes = (end - first, width), (span.size * each, width)
            targets = evenly(len(sources), span.size * each, sources)
            yield span.slice, own, slice(first, end), Entries(shapes, sources, targets)

    def by_group(self, columns: Array) -> Array:
        """From a row for each position, tap and part, to (groups, positions, taps * channels a group)."""
        _, depth, kh, kw = self.W_shape
        grouped = columns.reshape(-1, kh * kw, self.groups, depth).transpose(2, 0, 1, 3)
        return grouped.reshape(self.groups, -1, kh * kw * depth)

    def by_part(self, grouped: Array) -> Array:
        """The inverse of `by_group`."""
        _, depth, kh, kw = self.W_shape
        columns = grouped.reshape(self.groups, -1, kh * kw, depth).transpose(1, 2, 0, 3)
        return array_module(grouped).ascontiguousarray(columns).reshape(1, -1, self.x_shape[1] // self.parts)


def _lost(offset: Array, taps: _Taps) -> Array:
    """The outputs that a NaN offset moves: those of the groups that read its part of the channels."""
    xp, (batch, outputs, *size) = array_module(offset), taps.y_shape
    lost = xp.isnan(offset)
    if taps.parts == 1 or taps.groups == 1:
        return lost.any(1, keepdims=True)
    lost = lost.reshape(batch, taps.parts, offset.shape[1] // taps.parts, *size).any(2)
    pieces = math.lcm(taps.parts, taps.groups)  # Each lies in one part and in one group.
    lost = lost[:, xp.arange(pieces) * taps.parts // pieces]
    lost = lost.reshape(batch, taps.groups, pieces // taps.groups, *size).any(2)
    return lost[:, xp.arange(outputs) * taps.groups // outputs]


def _faces(taps: _Taps, operands: dict[int, Variable], wanted: list[int]) -> dict[int, Variable]:
    node = _Faces(taps, wanted)
    return dict(zip(wanted, node.apply([operands[k] for k in node.given])))


class _Faces(Op):
    """The form's gradients in the `wanted` operands, in one pass, as they share their largest products."""

    def __init__(self, taps: _Taps, wanted: list[int]) -> None:
        self.taps, self.wanted, self.given = taps, wanted, [k for k in OPERANDS if wanted != [k]]

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(range(len(inputs)))
        taps, xp, dtype, arrays = (
            self.taps,
            array_module(inputs[0]),
            inputs[0].dtype,
            array_kernels(inputs[0]),
        )
        sparse, groups, outputs = kernels(inputs[0]), taps.groups, taps.W_shape[0] // taps.groups
        # Each operand in channels-last memory, and the shape that it is computed in.
        shapes = taps.x_shape, taps.sources.shape, taps.W_shape, taps.y_shape
        flat = (1, -1, taps.x_shape[1] // taps.parts), (-1,), (groups, outputs, -1), (-1, groups, outputs)
        given = {
            k: (xp.ascontiguousarray(a) if k == SHARES else arrays.channels_last(a)).reshape(flat[k])
            for k, a in zip(self.given, inputs)
            if taps.sources.size
        }
        memory = {k: xp.zeros((shapes[k][0], *shapes[k][2:], *shapes[k][1:2]), dtype) for k in self.wanted}
        out = {k: a.reshape(flat[k]) for k, a in memory.items()}

        for rows, own, cells, entries in taps.blocks():
            if Y in out or WEIGHTS in out:
                columns = xp.full((1, *entries.shapes[1]), 0, dtype)
                sparse.add_entries(given[X][:, cells], entries, given[SHARES][own], columns)
                columns = taps.by_group(columns)
                if Y in out:
                    out[Y][rows] = arrays.matmul(columns, given[WEIGHTS].swapaxes(1, 2)).swapaxes(0, 1)
                if WEIGHTS in out:
                    out[WEIGHTS] += arrays.matmul(given[Y][rows].transpose(1, 2, 0), columns)
            if X in out or SHARES in out:
                columns = taps.by_part(arrays.matmul(given[Y][rows].swapaxes(0, 1), given[WEIGHTS]))
                if X in out:
                    sparse.add_entries(columns, entries.transposed, given[SHARES][own], out[X][:, cells])
                if SHARES in out:
                    sparse.products(given[X][0, cells], columns[0], entries, out[SHARES][own])
        return tuple(a if k == SHARES else move_channels_first(a) for k, a in memory.items())

    def backward(self, indexes: Indexes, grads: Sequence[Variable | None]) -> Gradients:
        operands, asked = dict(zip(self.given, self.get_retained_inputs())), [self.given[i] for i in indexes]
        totals: dict[int, Variable] = {}
        for k, g in zip(self.wanted, grads):
            if g is not None and (others := [other for other in asked if other != k]):
                for other, term in _faces(self.taps, operands | {k: g}, others).items():
                    totals[other] = totals[other] + term if other in totals else term
        return [totals.get(k) for k in asked]
