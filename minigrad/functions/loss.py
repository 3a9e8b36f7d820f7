"""Losses. A mean over no rows, or over ignored labels alone, is 0."""

import functools
from typing import Any

from minigrad._errors import bad_type, bad_value, check_flags, one_of, positive
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.formulas import binary_cross_entropy, huber, logistic_error
from minigrad.backends.pointwise import pointwise
from minigrad.backends.settings import config
from minigrad.engine import Arrays, Gradients, Indexes, Op, Tensor, Variable, Variables, as_variable
from minigrad.functions import averages, sums
from minigrad.functions._arguments import batch_of, floats, index_array, on_device, shaped, variable
from minigrad.functions.activation import log_softmax, times_sigmoid_slope
from minigrad.functions.elementwise import Unary, absolute, clip
from minigrad.functions.indexing import counted_labels, every_label, not_ignored
from minigrad.functions.masking import apply_mask, zero_outside
from minigrad.functions.shape import cast, reshape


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
    soft_target_loss: str = "cross-entropy",
) -> Variable:
    """Cross-entropy of logits `x`, (N, classes, ...), against integer labels `t`, (N, ...).

    "mean" divides by the number of labels that are not ignored, or by N if `normalize` is false. "no"
    gives a loss for each label. `cache_score` and `enable_double_backprop` are Chainer's, and not needed.

    A floating `t` of the shape of `x` holds probabilities, and gets no gradient. Then "mean" is over all
    positions, and `soft_target_loss` may be "kl-divergence", which subtracts the entropy of `t`.
    """
    op = "softmax_cross_entropy"
    check_flags(
        op, normalize=normalize, cache_score=cache_score, enable_double_backprop=enable_double_backprop
    )
    x, t = batch_of(op, "x", x, "a class axis"), variable(op, "t", t)
    one_of(op, "reduce", reduce, ("mean", "no"))
    one_of(op, "soft_target_loss", soft_target_loss, ("cross-entropy", "kl-divergence"))
    if t.dtype.kind == "f" and t.ndim == x.ndim:
        if class_weight is not None:
            raise bad_value(op, "class_weight", "be None when t holds probabilities", "an array")
        losses = _soft_losses(x, shaped(op, "t", t, x.shape).array, soft_target_loss == "kl-divergence")
        return cast(losses if reduce == "no" else _mean(losses), x.dtype)
    xp, classes = x.xp, x.shape[1]
    labels = index_array(op, "t", t, x.shape[:1] + x.shape[2:])
    counted = counted_labels(op, "t", labels, classes, ignore_label)

    used, weights = counted, None
    if class_weight is not None:
        weights = shaped(op, "class_weight", floats(op, "class_weight", class_weight), (classes,))
        weights = reshape(cast(weights, sum_dtype(x.dtype)), (classes,) + (1,) * (x.ndim - 2))
    one_hot = labels[:, None] == xp.arange(classes).reshape((classes,) + (1,) * (x.ndim - 2))
    if weights is not None and not weights.requires_grad:
        used = counted & (one_hot & (weights.array != 0)).any(1)
    # A mask, because a product would turn the -inf of a masked class or ignored row into NaN.
    scores = log_softmax(apply_mask(used[:, None], _wide(x)))
    one_hot &= used[:, None]
    picked = zero_outside(one_hot, -scores)
    if weights is not None:
        picked = zero_outside(one_hot, picked * weights)
    loss = _reduce(sums.sum(picked, 1), counted, normalize, reduce, x.dtype)
    vars(loss)["_ignore_label"] = ignore_label  # For a Classifier's accuracy.
    return loss


def _soft_losses(x: Variable, t: Array, divergence: bool) -> Variable:
    scores = log_softmax(_wide(x))
    targets = t.astype(scores.dtype)
    if divergence:
        scores = scores - x.xp.log(targets + (targets == 0))
    return -sums.sum(zero_outside(targets != 0, scores) * targets, 1)


class SigmoidCrossEntropy(Op):
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        return (pointwise(binary_cross_entropy, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        x, t = self.get_retained_inputs()
        return [grads[0] * (-x if i else SigmoidError().apply((x, t))[0]) for i in indexes]


class SigmoidError(Op):
    """`sigmoid(x) - t`."""

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        return (pointwise(logistic_error, *inputs),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        (x,) = self.get_retained_inputs()
        return [-grads[0] if i else times_sigmoid_slope(grads[0], x) for i in indexes]


@on_device("x", "t")
def sigmoid_cross_entropy(x: Tensor, t: Tensor, normalize: bool = True, reduce: str = "mean") -> Variable:
    """Binary cross-entropy of logits `x` against targets `t` in [0, 1], of any dtype. -1 is ignored.

    `normalize` and `reduce` are as in `softmax_cross_entropy`.
    """
    op = "sigmoid_cross_entropy"
    check_flags(op, normalize=normalize)
    x = floats(op, "x", x)
    t = shaped(op, "t", variable(op, "t", t), x.shape)
    one_of(op, "reduce", reduce, ("mean", "no"))
    if t.dtype.kind not in "biuf":
        raise bad_type(op, "t", "be boolean, integer or floating", t.dtype)
    logits = _wide(x)
    targets = cast(t, logits.dtype)
    if t.dtype.kind == "b" and normalize and reduce == "mean":  # No target is wrong, and none is ignored.
        return cast(_mean(SigmoidCrossEntropy().apply((logits, targets))[0]), x.dtype)
    counted = x.xp.asarray(targets.array != -1)
    if config.check_values:
        ok = ~counted | ((targets.array >= 0) & (targets.array <= 1))
        every_label(op, "t", "be in [0, 1], or be -1 to be ignored", ok, t.array)
    (losses,) = SigmoidCrossEntropy().apply((apply_mask(counted, logits), targets))
    return _reduce(apply_mask(counted, losses), counted, normalize, reduce, x.dtype)


class Huber(Unary):
    def __init__(self, delta: float) -> None:
        self.delta = delta

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0,))
        return (pointwise(functools.partial(huber, self.delta), *inputs),)

    def gradient(self, x: Variable, gy: Variable) -> Variable:
        return gy * clip(x, -self.delta, self.delta)


@on_device("x", "t")
def huber_loss(x: Tensor, t: Tensor, delta: float, reduce: str = "sum_along_second_axis") -> Variable:
    """With d = x - t: `d**2 / 2` where `|d| <= delta`, and `delta * (|d| - delta / 2)` beyond.

    `reduce` is "sum_along_second_axis" or "no". The smooth L1 loss is this, divided by `delta`.
    """
    op = "huber_loss"
    x, delta = floats(op, "x", x), positive(op, "delta", delta)
    (losses,) = Huber(delta).apply((_difference(op, x, "t", t),))
    if one_of(op, "reduce", reduce, ("sum_along_second_axis", "no")) != "no":
        if x.ndim < 2:
            raise bad_value(op, "x", "have a second axis to sum along", f"shape {x.shape}")
        losses = sums.sum(losses, 1)
    return cast(losses, x.dtype)


@on_device("x0", "x1")
def mean_squared_error(x0: Tensor, x1: Tensor) -> Variable:
    """The mean of `(x0 - x1)**2` over all elements."""
    x0 = floats("mean_squared_error", "x0", x0)
    difference = _difference("mean_squared_error", x0, "x1", x1)
    return cast(_mean(difference**2), x0.dtype)


@on_device("x0", "x1")
def mean_absolute_error(x0: Tensor, x1: Tensor) -> Variable:
    """The mean of `|x0 - x1|` over all elements."""
    x0 = floats("mean_absolute_error", "x0", x0)
    return cast(_mean(absolute(_difference("mean_absolute_error", x0, "x1", x1))), x0.dtype)


@on_device("y", "t")
def accuracy(y: Tensor, t: Tensor, ignore_label: int | None = None) -> Variable:
    """The fraction of the labels `t`, (N, ...), at which the scores `y`, (N, classes, ...), are largest.

    Labels equal to `ignore_label` are left out, and with none left the result is 0. It has no gradient.
    """
    op = "accuracy"
    y, t = batch_of(op, "y", y, "a class axis"), variable(op, "t", t)
    if y.shape[1] == 0:
        raise bad_value(op, "y", "have at least one class", f"shape {y.shape}")
    shape = y.shape[:1] + y.shape[2:]
    while len(shape) > max(t.ndim, 1) and shape[-1] == 1:  # As global pooling leaves them.
        shape = shape[:-1]
    labels = index_array(op, "t", t, shape)
    counted = not_ignored(op, labels, ignore_label)
    correct = (y.array.argmax(1).reshape(shape) == labels) & counted
    count = counted.sum()
    return _with_count(count, as_variable((correct.sum() / y.xp.maximum(count, 1)).astype(y.dtype)))


def _wide(x: Variable) -> Variable:
    return cast(x, sum_dtype(x.dtype))


def _difference(op: str, x: Variable, name: str, other: Any) -> Variable:
    return _wide(x) - cast(shaped(op, name, floats(op, name, other), x.shape), sum_dtype(x.dtype))


def _mean(losses: Variable) -> Variable:
    return averages.mean(losses) if losses.size else sums.sum(losses)


def _reduce(losses: Variable, counted: Array, normalize: bool, reduce: str, dtype: Any) -> Variable:
    if reduce == "no":
        return cast(losses, dtype)
    count = counted.sum() if normalize or not counted.ndim else len(counted)
    return _with_count(count, cast(sums.sum(losses) / losses.xp.maximum(count, 1), dtype))


def _with_count(count: Any, mean: Variable) -> Variable:
    """`mean`, with its number of labels attached. An Evaluator weighs the batch by that."""
    vars(mean)["_count"] = count
    return mean
