"""Ops that pick values."""

from typing import Any

import numpy as np

from minigrad._errors import bad_type
from minigrad.backends.devices import Array, Shape, array_module, is_array, is_cuda, sum_dtype
from minigrad.backends.dispatch import kernels
from minigrad.backends.placement import beside, one_device
from minigrad.configuration import config
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions._arguments import broadcast_shape, on_device, same_dtype, variable
from minigrad.functions.broadcasting import sum_to
from minigrad.variable import Tensor, Variable, as_variable


class GetItem(FunctionNode):
    def __init__(self, index: tuple[Any, ...]) -> None:
        self.index = index

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0][self.index],)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return PutItem(self.index, self.inputs[0].shape).apply(grads)


class PutItem(FunctionNode):
    """The transpose of GetItem: adds values into zeros."""

    def __init__(self, index: tuple[Any, ...], shape: Shape) -> None:
        self.index, self.shape = index, shape

    def forward(self, inputs: Arrays) -> Arrays:
        (values,) = inputs
        xp = array_module(values)
        if any(map(is_array, self.index)):
            # An index array may name one element twice.
            out = xp.zeros(self.shape, sum_dtype(values.dtype))
            add_at = kernels("minigrad.backends.arrays", out).add_at if is_cuda(out) else xp.add.at
            add_at(out, self.index, values)
        else:
            out = xp.zeros(self.shape, values.dtype)
            out[self.index] = values
        return (out.astype(values.dtype, copy=False),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return GetItem(self.index).apply(grads)


def get_item(x: Tensor, slices: Any) -> Variable:
    """`x[slices]`, for every kind of NumPy index. A bad index raises IndexError, as in NumPy.

    Index arrays may be on the host even if `x` is on a GPU.
    """
    x = variable("get_item", "x", x)
    index = tuple(_frozen(part, x) for part in (slices if isinstance(slices, tuple) else (slices,)))
    try:
        if is_cuda(x.array):
            with beside(x.array):
                _check_bounds(index, x.shape)
                index = tuple(_sent(part, x) if is_array(part) else part for part in index)
        return GetItem(index).apply((x,))[0]
    except IndexError as error:
        raise IndexError(f"get_item: slices must fit x's shape {x.shape}, got: {error}") from None


def _frozen(part: Any, x: Variable) -> Any:
    """Index arrays are copied, since the caller may refill them before the backward."""
    if isinstance(part, Variable):
        part = part.array
    if isinstance(part, list | tuple | range):
        array = np.array(part)
        return array if array.size else array.astype(int)
    if is_cuda(part):
        with one_device("get_item", [("x", x.array), ("slices", part)]):
            return part.copy()
    return part.copy() if is_array(part) else part


def _sent(part: Array, x: Variable) -> Array:
    # CuPy 13 wraps a negative index around in its own dtype, which can overflow.
    return x.device.send(part if part.dtype.kind == "b" else part.astype(np.int64, copy=False))


def _check_bounds(index: tuple[Any, ...], shape: Shape) -> None:
    """CuPy wraps an index array around, however far out of range it is, and truncates an index of 1.5."""

    def axes_taken(part: Any) -> int:
        if is_array(part) and part.dtype.kind == "b":
            return part.ndim
        return 0 if part is None or part is Ellipsis or isinstance(part, bool | np.bool_) else 1

    axis, spare = 0, len(shape) - sum(map(axes_taken, index))
    if spare < 0:
        raise IndexError(f"too many indices for {len(shape)} axes")
    for part in index:
        if not (is_array(part) or isinstance(part, slice | int | np.integer) or not axes_taken(part)):
            raise IndexError(f"{part!r}, which is no integer, slice or array")
        if is_array(part) and part.dtype.kind not in "biu":
            raise IndexError(f"an index array of {part.dtype}, where integers or booleans are needed")
        if (
            is_array(part)
            and part.dtype.kind != "b"
            and part.size
            and (config.check_values or not is_cuda(part))
        ):
            for value in (int(part.min()), int(part.max())):
                if not -shape[axis] <= value < shape[axis]:
                    raise IndexError(
                        f"index {value} is out of bounds for axis {axis} with size {shape[axis]}"
                    )
        axis += spare if part is Ellipsis else axes_taken(part)


class Where(FunctionNode):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        return (array_module(inputs[0]).where(*inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (condition,), (gy,) = self.get_retained_inputs(), grads
        zero = gy.xp.zeros((), gy.dtype)
        branches = {1: (gy, zero), 2: (zero, gy)}
        return [sum_to(where(condition, *branches[i]), self.inputs[i].shape) for i in indexes]


@on_device("condition", "x", "y")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Variable:
    """`x` where `condition` holds and `y` elsewhere, with broadcasting."""
    # A NumPy scalar belongs to no device.
    placed = next((as_variable(v) for v in (condition, x, y) if isinstance(v, Variable) or is_array(v)), None)
    if placed is not None:
        condition, x, y = (
            placed.device.send(v) if isinstance(v, np.generic) else v for v in (condition, x, y)
        )
    condition = variable("where", "condition", condition)
    x, y = variable("where", "x", x), variable("where", "y", y)
    if condition.dtype != bool:
        raise bad_type("where", "condition", "be boolean", condition.dtype)
    same_dtype("where", "y", y, x)
    broadcast_shape("where", "condition, x and y", condition.shape, x.shape, y.shape)
    return Where().apply((condition, x, y))[0]
