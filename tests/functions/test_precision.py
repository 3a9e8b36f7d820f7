"""Ties, and results that the plain formula would round away. The oracles are exact or have 150 digits."""

import decimal
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.functional import hessian, jvp

from ..transfer import through
from .test_light_ops import derivatives


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_equal_extremes_share_the_gradient(name, dtype, ops):
    sign = 1 if name == "max" else -1
    rows = sign * np.array([[2, 2, 2, 2], [1, 3, 3, 0], [0, 0, 5, 0], [1, np.nan, 1, 1]])
    shares = [[0.25] * 4, [0, 0.5, 0.5, 0], [0, 0, 1, 0], [0, 1, 0, 0]]
    assert derivatives(lambda x: getattr(ops, name)(x, 1), rows, 1, dtype)[1].tolist() == shares
    assert (derivatives(getattr(ops, name), np.ones((64, 2, 64)), 1, dtype)[1] == 2**-13).all()


TIED = {
    "max": F.max,
    "min": F.min,
    "max of two axes": lambda x: F.max(x, (2, 3)),
    "maximum": lambda x: F.maximum(x, x)[0, 0, 0, 0],
    "minimum": lambda x: F.minimum(x, x[..., :1])[0, 0, 1, 1],
    "pad": lambda x: F.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "maximum")[0, 0, 0, 0],
    "median": lambda x: F.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "median")[0, 0, 0, 0],
    "max_pooling_2d": lambda x: F.max_pooling_2d(x, 2),
    "max_pooling_nd": lambda x: F.max_pooling_nd(x[None], (1, 2, 2)),
}


@pytest.mark.parametrize("name", TIED)
def test_moving_all_tied_values_moves_the_result_equally_at_every_order(name, device):
    def func(t):
        return F.sum(through(device, TIED[name])(F.sin(t) + np.zeros((1, 1, 2, 2))) ** 2)

    expected = [np.sin(0.7) ** 2, np.sin(1.4), 2 * np.cos(1.4), -4 * np.sin(1.4)]
    assert_allclose(derivatives(func, 0.7, 3), expected)
    assert_allclose(jvp(func, np.array(0.7))[1].array, expected[1])


def exact(function, x, order):
    """A derivative by central differences."""
    with decimal.localcontext(prec=150):
        h = Decimal("1e-20")
        steps = [(-1) ** k * math.comb(order, k) for k in range(order + 1)]
        values = [function(Decimal(x) + (Decimal(order) / 2 - k) * h) for k in range(order + 1)]
        return float(sum(step * value for step, value in zip(steps, values)) / h**order)


def sigmoid(x):
    return 1 / (1 + (-x).exp())


def softplus(x):
    return (1 + x.exp()).ln()


def with_zero(x):
    return F.stack([x, x * 0], 1)


def losses(function, x, label):
    return function(x, x.device.send(np.full(len(x), label)), reduce="no")


SATURATING = {
    "sigmoid": (F.sigmoid, sigmoid),
    "tanh": (lambda x: F.tanh(x / 2), lambda x: 2 * sigmoid(x) - 1),
    "softplus": (F.softplus, softplus),
    "softplus, beta": (lambda x: F.softplus(x * 2, 0.5), lambda x: 2 * softplus(x)),
    "elu": (F.elu, lambda x: x if x > 0 else x.exp() - 1),
    "softmax": (lambda x: F.softmax(with_zero(x))[:, 0], sigmoid),
    "log_softmax": (lambda x: F.log_softmax(with_zero(x))[:, 0], lambda x: -softplus(-x)),
    "logsumexp": (lambda x: F.logsumexp(with_zero(x), 1), softplus),
    "sigmoid_cross_entropy, 0": (lambda x: losses(F.sigmoid_cross_entropy, x, 0), softplus),
    "sigmoid_cross_entropy, 1": (lambda x: losses(F.sigmoid_cross_entropy, x, 1), lambda x: softplus(-x)),
    "cross-entropy": (lambda x: losses(F.softmax_cross_entropy, with_zero(x), 0), lambda x: softplus(-x)),
}


@pytest.mark.parametrize("name", SATURATING)
@pytest.mark.parametrize(
    ("dtype", "far"), [("float16", 8), ("float32", 18), ("float32", 70), ("float64", 70)]
)
def test_a_saturated_op_keeps_its_precision_at_every_order(name, dtype, far, implementation, device):
    (op, reference), points = SATURATING[name], [-far, -5, 5, far]
    tolerance = 8 * np.finfo(dtype).eps
    for order, found in enumerate(derivatives(through(device, op), points, 3, dtype)):
        expected = [exact(reference, x, order) for x in points]
        assert_allclose(found, expected, tolerance, 1e-80, err_msg=f"order {order}")
    x = Variable(np.array(points, dtype))  # With no graph of the backward.
    (slope,) = grad([through(device, op)(x)], [x])
    assert_allclose(slope.array, [exact(reference, p, 1) for p in points], tolerance)


@pytest.mark.parametrize(("op", "factor"), [(F.sigmoid, -1 / 8), (F.tanh, -2)])
def test_a_second_derivative_near_zero(op, factor):
    assert_allclose(derivatives(op, [1e-10], 2, np.float32)[2], factor * 1e-10, 1e-6)


def test_a_scaled_float16_gradient_times_a_slope_that_underflows(ops):
    x = Variable(np.float16([-20, 20]))
    assert_allclose(grad([ops.sigmoid(x)], [x], [np.float16([6e4, 6e4])])[0].array, 6e4 * np.exp(-20), 1e-3)


def test_the_hessian_of_a_confident_classifier():
    logits = np.float32([[30, 0, 2]])
    p = np.exp([-30.0, -28])
    expected = [[p.sum(), -p[0], -p[1]], [-p[0], p[0], -p.prod()], [-p[1], -p.prod(), p[1]]]
    for func in (F.logsumexp, lambda x: F.softmax_cross_entropy(x, np.array([0]))):
        assert_allclose(hessian(func, logits).array.reshape(3, 3), expected, 1e-5)


def test_the_divergence_of_equal_distributions_is_zero(ops):
    t = np.array([[0.25, 0, 0.75, 1e-9]])
    t /= t.sum()
    logits = np.log(t, where=t > 0, out=np.full_like(t, -np.inf))
    assert abs(ops.softmax_cross_entropy(logits, t, soft_target_loss="kl-divergence").item()) < 1e-15


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e200), ("f8", 1e-200)])
def test_arctan2_whose_squares_overflow_or_underflow(dtype, unit, ops):
    slopes = derivatives(lambda x: ops.arctan2(x[0], x[1]), [3 * unit, 4 * unit], 1, dtype)[1]
    assert_allclose(slopes, [0.16 / unit, -0.12 / unit], 1e-6)


@pytest.mark.parametrize(("old", "new"), [(2, 98), (26, 46), (30, 22), (14, 322), (50, 148), (3, 1)])
def test_resizing_reads_integer_positions_exactly(old, new, ops):
    line = np.arange(float(old)).reshape(1, 1, 1, old)
    nearest = ops.resize_images(line, (1, new), mode="nearest").array.ravel()
    assert nearest.tolist() == [math.floor(Fraction(i * old, new)) for i in range(new)]
    cells = np.where(np.eye(old) > 0, np.inf, 0).reshape(old, 1, 1, old)
    for align in (True, False):
        half = Fraction(1, 2)
        positions = [
            Fraction(i * (old - 1), max(new - 1, 1)) if align else (i + half) * old / new - half
            for i in range(new)
        ]
        read = np.isinf(ops.resize_images(cells, (1, new), align_corners=align).array).reshape(old, new)
        assert read.tolist() == [
            [abs(min(max(p, 0), old - 1) - c) < 1 for p in positions] for c in range(old)
        ]


USES = {
    "whole": lambda x: x,
    "product": lambda x: x * 1,
    "slice": lambda x: x[:2],
    "index array": lambda x: x[np.array([1, 0])],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("double", [False, True])
def test_a_float16_gradient_of_many_uses(use, double, device):
    x = Variable(device.send(np.ones(2, np.float16)))
    h = x * 1
    F.sum(F.stack([USES[use](h) for _ in range(2200)])).backward(enable_double_backprop=double)
    assert x.grad.dtype == np.float16 and x.grad.tolist() == [2200, 2200]


def test_a_sum_of_gradients_that_cancel_and_its_derivative():
    x = Variable(np.ones(1, np.float16))
    assert grad([x * 6e4, x * 6e4, x * -6e4, x * -6e4, x * 3], [x])[0].item() == 3
    (first,) = grad([x * x * 0.5 for _ in range(2200)], [x], enable_double_backprop=True)
    assert first.item() == grad([first], [x])[0].item() == 2200


def test_a_float32_gradient_of_many_uses():
    x = Variable(np.ones(1, np.float32))
    assert_allclose(grad([x * 0.1 for _ in range(5000)], [x])[0].array, 500, 3e-7)


@pytest.mark.parametrize("way", ["backward", "addgrad"])
def test_a_float16_gradient_gathered_over_many_calls(way, device):
    x, other = (Variable(device.send(np.ones(2, np.float16))) for _ in range(2))
    x.grad, other.grad = device.send([np.float16([2040, 2040]), np.float16([1, 1])])
    add = F.sum(x).backward if way == "backward" else lambda: x.addgrad(other)
    for _ in range(59):
        add()
    with minigrad.using_device(device):
        x.grad[1] = 5
    add()
    assert x.grad.dtype == np.float16 and x.grad.tolist() == [2100, 6]
