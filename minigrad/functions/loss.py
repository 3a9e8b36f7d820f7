"""Losses. A mean over no rows, or over ignored labels alone, is 0."""

from typing import Any

from minigrad._errors import bad_type, bad_value, integer, one_of, positive
from minigrad.backends.devices import Array, array_module, sum_dtype
from minigrad.configuration import config
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions import broadcasting
from minigrad.functions._arguments import floats, index_array, on_device, shaped, variable
from minigrad.functions.activation import log_softmax, sigmoid
from minigrad.functions.elementwise import clip
from minigrad.functions.indexing import where
from minigrad.functions.shape import cast, reshape
from minigrad.variable import Tensor, Variable


@on_device("x", "t", "class_weight")
def softmax_cross_entropy(
    x: Tensor,
    t: Tensor,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: "Tensor | None" = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
) -> Variable:
    """Cross-entropy of logits `x`, (N, classes, ...), against integer labels `t`, (N, ...).

    "mean" divides by the number of labels that are not ignored, or by N if `normalize` is false. "no"
    gives a loss for each label. `cache_score` and `enable_double_backprop` are Chainer's, and not needed.
    """
    op = "softmax_cross_entropy"
    x = floats(op, "x", x)
    one_of(op, "reduce", reduce, ("mean", "no"))
    if x.ndim < 2:
        raise bad_value(op, "x", "have a batch axis and a class axis", f"shape {x.shape}")
    xp, classes = x.xp, x.shape[1]
    labels = index_array(op, "t", t, x.shape[:1] + x.shape[2:])
    if ignore_label is None:
        counted = xp.ones(labels.shape, bool)
    else:
        counted = labels != integer(op, "ignore_label", ignore_label)
    if config.check_values:
        ok = ~counted | ((labels >= 0) & (labels < classes))
        _every_label(op, f"be in [0, {classes}) or be ignore_label ({ignore_label})", ok, labels)

    chosen = labels[:, None] == xp.arange(classes).reshape((classes,) + (1,) * (x.ndim - 2))
    # Selecting, where a product would turn the -inf of a masked class or ignored row into NaN.
    scores = log_softmax(_only(counted[:, None], _wide(x)))
    picked = _only(chosen & counted[:, None], -scores)
    if class_weight is not None:
        weights = shaped(op, "class_weight", floats(op, "class_weight", class_weight), (classes,))
        picked = picked * reshape(cast(weights, picked.dtype), (classes,) + (1,) * (x.ndim - 2))
    return cast(_reduce(broadcasting.sum(picked, 1), counted, normalize, reduce), x.dtype)


class SigmoidCrossEntropy(FunctionNode):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        x, t = inputs
        xp = array_module(x)
        return (x * ((x > 0) - t) + xp.log1p(xp.exp(-xp.abs(x))),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        x, t = self.get_retained_inputs()
        return [grads[0] * (-x if i else sigmoid(x) - t) for i in indexes]


@on_device("x", "t")
def sigmoid_cross_entropy(x: Tensor, t: Tensor, normalize: bool = True, reduce: str = "mean") -> Variable:
    """Binary cross-entropy of logits `x` against targets `t` in [0, 1], of any dtype. -1 is ignored.

    `normalize` and `reduce` are as in `softmax_cross_entropy`.
    """
    op = "sigmoid_cross_entropy"
    x = floats(op, "x", x)
    t = shaped(op, "t", variable(op, "t", t), x.shape)
    one_of(op, "reduce", reduce, ("mean", "no"))
    if t.dtype.kind not in "biuf":
        raise bad_type(op, "t", "be boolean, integer or floating", t.dtype)
    logits = _wide(x)
    targets = cast(t, logits.dtype)
    counted = x.xp.asarray(targets.array != -1)
    if config.check_values:
        ok = ~counted | ((targets.array >= 0) & (targets.array <= 1))
        _every_label(op, "be in [0, 1], or be -1 to be ignored", ok, t.array)
    (losses,) = SigmoidCrossEntropy().apply((_only(counted, logits), targets))
    return cast(_reduce(_only(counted, losses), counted, normalize, reduce), x.dtype)


@on_device("x", "t")
def huber_loss(x: Tensor, t: Tensor, delta: float, reduce: str = "sum_along_second_axis") -> Variable:
    """With d = x - t: `d**2 / 2` where `|d| <= delta`, and `delta * (|d| - delta / 2)` beyond.

    `reduce` is "sum_along_second_axis" or "no". The smooth L1 loss is this, divided by `delta`.
    """
    op = "huber_loss"
    x, delta = floats(op, "x", x), positive(op, "delta", delta)
    difference = _difference(op, x, "t", t)
    near = clip(difference, -delta, delta)
    losses = near * (difference - near * 0.5)
    if one_of(op, "reduce", reduce, ("sum_along_second_axis", "no")) != "no":
        if x.ndim < 2:
            raise bad_value(op, "x", "have a second axis to sum along", f"shape {x.shape}")
        losses = broadcasting.sum(losses, 1)
    return cast(losses, x.dtype)


@on_device("x0", "x1")
def mean_squared_error(x0: Tensor, x1: Tensor) -> Variable:
    """The mean of `(x0 - x1)**2` over all elements."""
    x0 = floats("mean_squared_error", "x0", x0)
    difference = _difference("mean_squared_error", x0, "x1", x1)
    return cast(broadcasting.sum(difference**2) / max(x0.size, 1), x0.dtype)


def _wide(x: Variable) -> Variable:
    return cast(x, sum_dtype(x.dtype))


def _difference(op: str, x: Variable, name: str, other: Any) -> Variable:
    return _wide(x) - cast(shaped(op, name, floats(op, name, other), x.shape), sum_dtype(x.dtype))


def _only(mask: Array, x: Variable) -> Variable:
    return where(mask, x, x.xp.zeros((), x.dtype))


def _reduce(losses: Variable, counted: Array, normalize: bool, reduce: str) -> Variable:
    if reduce == "no":
        return losses
    count = counted.sum() if normalize or not counted.ndim else len(counted)
    return broadcasting.sum(losses) / losses.xp.maximum(count, 1)


def _every_label(op: str, rule: str, ok: Array, labels: Array) -> None:
    if not ok.all():
        place = tuple(array_module(ok).argwhere(~ok)[0].tolist())
        raise bad_value(op, "t", rule, f"{labels[place]} at index {place}")
