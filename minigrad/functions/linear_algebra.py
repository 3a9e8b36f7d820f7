"""Matrix products and the Euclidean norm."""

import math
from typing import Any

import numpy as np

from minigrad._errors import bad_value, check_flags, integer, real
from minigrad.backends.arrays import kernels
from minigrad.backends.devices import array_module, sum_dtype
from minigrad.backends.pointwise import summed
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables
from minigrad.functions import sums
from minigrad.functions._arguments import batch_of, broadcast_shape, floats, on_device, shaped, some_axes
from minigrad.functions.masking import zero_outside
from minigrad.functions.shape import cast, reshape, squeeze


class MatMul(Op):
    def __init__(self, transa: bool, transb: bool) -> None:
        self.transa, self.transb = transa, transb

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        a, b = inputs
        a, b = a.swapaxes(-1, -2) if self.transa else a, b.swapaxes(-1, -2) if self.transb else b
        return (kernels(a).matmul(a, b),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (a, b), (gy,) = self.get_retained_inputs(), grads
        ta, tb = self.transa, self.transb
        # Each gradient is a product that comes out in its input's own orientation.
        products = (
            (b, gy, tb, True) if ta else (gy, b, False, not tb),
            (gy, a, True, ta) if tb else (a, gy, not ta, False),
        )
        return [sums.sum_to(matmul(*products[i]), self.inputs[i].shape) for i in indexes]


@on_device("a", "b")
def matmul(a: Tensor, b: Tensor, transa: bool = False, transb: bool = False) -> Variable:
    """`a @ b` by NumPy's rules. `transa` and `transb` first swap that operand's last two axes.

    If the dtypes differ, the result has the wider one.
    """
    check_flags("matmul", transa=transa, transb=transb)
    a, b = floats("matmul", "a", a), floats("matmul", "b", b)
    if a.dtype != b.dtype:
        dtype = np.promote_types(a.dtype, b.dtype)
        a, b = cast(a, dtype), cast(b, dtype)
    shapes = f"shapes {a.shape} and {b.shape}"
    if not (a.ndim and b.ndim):
        raise bad_value("matmul", "a and b", "have at least one axis", shapes)
    left, transa = (a, transa) if a.ndim > 1 else (reshape(a, (1, a.size)), False)
    right, transb = (b, transb) if b.ndim > 1 else (reshape(b, (b.size, 1)), False)
    if left.shape[-2 if transa else -1] != right.shape[-1 if transb else -2]:
        raise bad_value("matmul", "a and b", "agree in the size that is summed over", shapes)
    broadcast_shape("matmul", "the batch axes of a and b", a.shape[:-2], b.shape[:-2])
    (y,) = MatMul(transa, transb).apply((left, right))
    *batch, rows, columns = y.shape
    return reshape(y, batch + [rows] * (a.ndim > 1) + [columns] * (b.ndim > 1))


@on_device("a", "b")
def batch_matmul(a: Tensor, b: Tensor, transa: bool = False, transb: bool = False) -> Variable:
    """`matmul` of two batches of matrices, (B, rows, columns). Vectors, (B, n), count as columns."""
    check_flags("batch_matmul", transa=transa, transb=transb)
    a, b = (batch_of("batch_matmul", name, x, "at least one more") for name, x in (("a", a), ("b", b)))
    a, b = (reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in (a, b))
    return matmul(a, b, transa, transb)


@on_device("x", "W", "b")
def linear(x: Tensor, W: Tensor, b: "Tensor | None" = None, n_batch_axes: int = 1) -> Variable:
    """`x @ W.T + b`, with the axes of `x` after the first `n_batch_axes` flattened. `W` is (out, in)."""
    x, W = floats("linear", "x", x), floats("linear", "W", W, ndim=2)
    if x.ndim <= integer("linear", "n_batch_axes", n_batch_axes, least=1):
        raise bad_value("linear", "x", f"have more than {n_batch_axes} axes", f"shape {x.shape}")
    batch, (out_size, in_size) = x.shape[:n_batch_axes], W.shape
    if math.prod(x.shape[n_batch_axes:]) != in_size:
        raise bad_value("linear", "x", f"have {in_size} values a row, as W is {W.shape}", f"shape {x.shape}")
    (y,) = MatMul(False, True).apply((reshape(x, (math.prod(batch), in_size)), cast(W, x.dtype)))
    if b is not None:
        y = y + cast(shaped("linear", "b", floats("linear", "b", b), (out_size,)), x.dtype)
    return reshape(y, batch + (out_size,))


class Norm(Op):
    """The Euclidean norm over `axes`, which are kept with size 1."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        self.retain_outputs((0,))
        (x,) = inputs
        xp, wide, unit = array_module(x), x.astype(np.float64), 1
        # float64 holds the square of any float32. A float64 is first divided by the largest value.
        if x.dtype == np.float64 and x.size:
            largest = xp.abs(x).max(self.axes, keepdims=True) if self.axes else xp.abs(x)
            unit = xp.where((largest > 0) & xp.isfinite(largest), largest, 1)
            wide /= unit
        wide *= wide
        squares = summed(wide, self.axes).reshape(sums.reduced_shape(x.shape, self.axes, keepdims=True))
        return ((xp.sqrt(squares) * unit).astype(x.dtype, copy=False),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,), (y,) = self.get_retained_inputs(), self.get_retained_outputs()
        zero = y.array == 0
        return (x / (y + zero) * zero_outside(~zero, grads[0]),)


def norm(x: Tensor, axis: Any = None, keepdims: bool = False) -> Variable:
    """The Euclidean norm over `axis`. Where it is 0, so are its derivatives of every order."""
    check_flags("norm", keepdims=keepdims)
    x = floats("norm", "x", x)
    axes = some_axes("norm", "axis", axis, x.ndim)
    (y,) = Norm(axes).apply((cast(x, sum_dtype(x.dtype)),))
    return cast(y if keepdims else squeeze(y, axes), x.dtype)


def normalize(x: Tensor, eps: float = 1e-5, axis: Any = 1) -> Variable:
    """`x / (norm(x, axis) + eps)`, where `axis` is an integer or several."""
    x, eps = floats("normalize", "x", x), real("normalize", "eps", eps, low=0)
    wide, axes = cast(x, sum_dtype(x.dtype)), some_axes("normalize", "axis", axis, x.ndim)
    return cast(wide / (norm(wide, axes, keepdims=True) + eps), x.dtype)


def batch_l2_norm_squared(x: Tensor) -> Variable:
    """The sum of squares of each sample: (N, ...) to (N,)."""
    x = batch_of("batch_l2_norm_squared", "x", x, "at least one more")
    return cast(sums.sum(cast(x, sum_dtype(x.dtype)) ** 2, tuple(range(1, x.ndim))), x.dtype)
