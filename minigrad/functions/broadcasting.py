"""Sums and broadcasts, which are each other's backward, and masks."""

import math
from typing import Any

from minigrad._errors import bad_value, check_flags, integer, is_sequence
from minigrad.backends.devices import Array, Shape, array_module, is_cuda, sum_dtype
from minigrad.backends.pointwise import masked, pointwise, summed
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions._arguments import floats, on_device, same_dtype, shaped, some_axes, variable
from minigrad.functions.shape import cast, reshape


class Sum(Op):
    """Sums over `axes` and divides by `count`, before a float16 result is narrowed and could overflow."""

    def __init__(self, axes: tuple[int, ...], shape: Shape, count: int = 1) -> None:
        self.axes, self.shape, self.count = axes, shape, count

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        total = summed(x, self.axes, x.dtype) if self.count == 1 else summed(x, self.axes) / self.count
        return (total.astype(x.dtype, copy=False).reshape(self.shape),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        shape = self.inputs[0].shape
        gy = reshape(grads[0], _with_ones(shape, self.axes))
        return (broadcast_to(gy if self.count <= 1 else gy * (1 / self.count), shape),)


class BroadcastTo(Op):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (array_module(inputs[0]).broadcast_to(inputs[0], self.shape),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return (sum_to(grads[0], self.inputs[0].shape),)


class Gate(Op):
    """Passes values where a boolean mask holds, with broadcasting, and gives 0 elsewhere."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def forward(self, inputs: Arrays) -> Arrays:
        return (pointwise(masked, inputs[0], self.mask),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return (sum_to(Gate(self.mask).apply(grads)[0], self.inputs[0].shape),)


def gated(mask: Array, x: Variable) -> Variable:
    """A Gate for a mask that seldom stops anything. On a GPU, looking would cost more than the Gate."""
    return x if not is_cuda(mask) and mask.all() else Gate(mask).apply((x,))[0]


def sum(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The sum over `axis` (an integer, several, or None for all). It is accumulated in float64."""
    check_flags("sum", keepdims=keepdims)
    x = floats("sum", "x", x)
    axes = some_axes("sum", "axis", axis, x.ndim)
    return Sum(axes, _reduced(x.shape, axes, keepdims)).apply((x,))[0]


@on_device("x", "weights")
def mean(x: Tensor, axis: Any = None, weights: "Tensor | None" = None, keepdims: bool = False) -> Variable:
    """The mean over `axis`. `weights` has the shape of the axes averaged over. Of no elements, it is NaN."""
    check_flags("mean", keepdims=keepdims)
    x = floats("mean", "x", x)
    axes = some_axes("mean", "axis", axis, x.ndim)
    if weights is not None:
        sizes = tuple(n for a, n in enumerate(x.shape) if a in axes)
        shares = cast(
            shaped("mean", "weights", floats("mean", "weights", weights), sizes), sum_dtype(x.dtype)
        )
        shares = reshape(shares / sum(shares), [n if a in axes else 1 for a, n in enumerate(x.shape)])
        counted = x if shares.requires_grad else gated(shares.array != 0, x)
        return cast(sum(cast(counted, shares.dtype) * shares, axes, keepdims), x.dtype)
    count = math.prod(x.shape[a] for a in axes)
    return Sum(axes, _reduced(x.shape, axes, keepdims), count).apply((x,))[0]


average = mean
"""Another name for `mean`."""


def sum_to(x: Tensor, shape: Any) -> Variable:
    """Undo a broadcast from `shape`, by summing."""
    if isinstance(x, Variable) and type(shape) is tuple and x.shape == shape:
        return x
    x, sizes = floats("sum_to", "x", x), _sizes("sum_to", shape)
    if not _broadcasts(sizes, x.shape):
        raise bad_value("sum_to", "shape", f"broadcast to x's shape {x.shape}", shape)
    padded = (1,) * (x.ndim - len(sizes)) + sizes
    return Sum(tuple(a for a in range(x.ndim) if padded[a] != x.shape[a]), sizes).apply((x,))[0]


def broadcast_to(x: Tensor, shape: Any) -> Variable:
    """A read-only view that repeats `x` to fill `shape`."""
    x, sizes = variable("broadcast_to", "x", x), _sizes("broadcast_to", shape)
    if not _broadcasts(x.shape, sizes):
        raise bad_value("broadcast_to", "shape", f"be a broadcast of x's shape {x.shape}", shape)
    return x if x.shape == sizes else BroadcastTo(sizes).apply((x,))[0]


@on_device("x", "y")
def bias(x: Tensor, y: Tensor, axis: int = 1) -> Variable:
    """`x + y`, where the axes of `y` are those of `x` from `axis` on."""
    x = floats("bias", "x", x)
    return x + _lined_up("bias", x, y, axis)


@on_device("x", "y")
def scale(x: Tensor, y: Tensor, axis: int = 1) -> Variable:
    """`x * y`, where the axes of `y` are those of `x` from `axis` on."""
    x = floats("scale", "x", x)
    return x * _lined_up("scale", x, y, axis)


def _lined_up(op: str, x: Variable, y: Any, axis: int) -> Variable:
    y, axis = floats(op, "y", y), integer(op, "axis", axis, least=0)
    same_dtype(op, "y", y, x)
    shape = (1,) * axis + y.shape + (1,) * (x.ndim - axis - y.ndim)
    if not _broadcasts(shape, x.shape):
        raise bad_value(op, "y", f"match x's shape {x.shape} from axis {axis} on", f"shape {y.shape}")
    return reshape(y, shape)


def _sizes(op: str, shape: Any) -> Shape:
    return tuple(integer(op, "shape", size, least=0) for size in (shape if is_sequence(shape) else [shape]))


def _broadcasts(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1]))


def _with_ones(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if a in axes else size for a, size in enumerate(shape))


def _reduced(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    return _with_ones(shape, axes) if keepdims else tuple(n for a, n in enumerate(shape) if a not in axes)
