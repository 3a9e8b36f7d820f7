"""Edges of the light ops and losses that the op table's smooth samples do not reach."""

import functools
import operator

import numpy as np
import pytest

import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.testing import assert_allclose


def derivatives(function, values, order, dtype=np.float64):
    x = Variable(np.array(values, dtype))
    results = [function(x)]
    for _ in range(order):
        results += grad(results[-1:], [x], enable_double_backprop=True, unused="zeros")
    return [y.array for y in results]


def test_a_gradient_penalty_at_a_norm_of_zero():
    assert not np.any(derivatives(F.norm, [0.0], 4)[1:])
    value, first, second = derivatives(lambda x: F.sum((F.norm(x, axis=1) - 1) ** 2), [[0, 0], [3, 4]], 2)
    assert value == 17
    assert_allclose(first, [[0, 0], [4.8, 6.4]])
    assert np.isfinite(second).all()


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [("float16", 1e3), ("float32", 1e30), ("float32", 1e-30), ("float64", 1e200), ("float64", 1e-200)],
)
def test_a_norm_whose_squares_overflow_or_underflow(dtype, unit):
    assert F.norm(np.array([3 * unit, 4 * unit], dtype)).item() == pytest.approx(5 * unit, rel=1e-3, abs=0)
    _, first, second = derivatives(F.norm, [3 * unit, 4 * unit], 2, dtype)
    assert_allclose(first, [0.6, 0.8], 0, 1e-3)
    assert_allclose(second.astype(np.float64) * unit, [0.032, -0.024], 0, 1e-2)


def test_powers_at_zero():
    assert np.ravel(derivatives(lambda x: x**2, [0.0], 4)).tolist() == [0, 0, 2, 0, 0]
    assert derivatives(lambda x: x ** np.arange(3), [0, 0, 0], 1)[1].tolist() == [0, 1, 0]
    assert derivatives(lambda x: 0**x, [2.0], 1)[1].tolist() == [0]


def test_minus_one_beside_zero_in_a_reshape():
    x = Variable(np.zeros((0, 3, 4)))
    assert [x.reshape(s).shape for s in [(0, -1), (0, -1, 2), (-1, 4)]] == [(0, 12), (0, 6, 2), (0, 4)]
    assert grad([x.reshape(len(x), -1)], [x])[0].shape == (0, 3, 4)


def test_float16_sums_do_not_stall_or_overflow():
    ones = np.ones((100_000, 2), np.float16)
    assert F.sum(ones[:5000], axis=0).array.tolist() == [5000, 5000]
    assert F.mean(ones).item() == F.mean_squared_error(ones, 0 * ones).item() == 1
    assert (Variable(np.float16(5e4)) / 100_000).item() == pytest.approx(0.5, rel=1e-3)


def test_an_index_array_may_be_refilled_before_the_backward():
    x, index = Variable(np.zeros(3)), np.array([2, 2])
    y = x[index]
    index[:] = 0
    assert grad([y], [x])[0].array.tolist() == [0, 0, 2]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_logits_of_ten_thousand(dtype):
    logits = [[1e4, -1e4], [1e4, -1e4]]
    for loss, labels, expected in [
        (F.softmax_cross_entropy, np.array([0, 1]), (1e4, [[0, 0], [0.5, -0.5]])),
        (F.sigmoid_cross_entropy, np.eye(2), (5e3, [[0, 0], [0.25, -0.25]])),
    ]:
        value, first, *higher = derivatives(functools.partial(loss, t=labels), logits, 3, dtype)
        assert (value, first.tolist()) == expected
        assert np.isfinite(higher).all()


def test_masked_classes_and_ignored_rows_may_hold_anything():
    logits = [[0, -np.inf, 0], [np.nan, np.inf, 0]]
    value, first = derivatives(lambda x: F.softmax_cross_entropy(x, np.array([2, -1])), logits, 1)
    assert_allclose(value, np.log(2))
    assert_allclose(first, [[0.5, 0, -0.5], [0, 0, 0]])
    value, first = derivatives(lambda x: F.sigmoid_cross_entropy(x, np.array([1, -1])), [0, np.nan], 1)
    assert_allclose(value, np.log(2))
    assert_allclose(first, [-0.5, 0])


def test_sigmoid_keeps_the_precision_of_tiny_results():
    assert_allclose(F.sigmoid(np.array([-80, 80], np.float32)), [np.exp(-80), 1], atol=0)


def test_max_pooling_ties_nan_and_empty_windows(ops):
    row = [[[[5, 5, 1, np.nan, -np.inf, -np.inf]]]]
    value, first = derivatives(lambda x: ops.max_pooling_2d(x, (1, 2), pad=(0, 2)), row, 1)
    np.testing.assert_array_equal(value.ravel(), [-np.inf, 5, np.nan, -np.inf, -np.inf])
    assert first.ravel().tolist() == [1, 0, 0, 1, 1, 0]


def test_weights_of_another_dtype_are_converted(rng):
    x, W = rng.standard_normal((1, 2, 3, 3)).astype(np.float16), Variable(np.ones((1, 2, 3, 3), np.float32))
    y = F.convolution_2d(x, W)
    y.backward()
    assert (y.dtype, W.grad.dtype) == (np.float16, np.float32)
    assert_allclose(W.grad, x)


def test_long_float32_sums_over_channels_last_memory():
    b = Variable(np.zeros(4, np.float32))
    y = F.convolution_2d(np.full((1, 1, 1024, 1024), 0.1, np.float32), np.ones((4, 1, 1, 1), np.float32), b)
    assert_allclose(F.mean(y, axis=(2, 3)), 0.1, 0, 1e-6)
    assert_allclose(grad([y], [b], [y.array])[0], 0.1 * 1024**2, 0, 1e-6)


def test_relu_keeps_nan_on_every_path(ops):
    value, first = derivatives(ops.relu, np.tile([np.nan, -np.inf, np.inf, 0, -1, 2], 9), 1)
    np.testing.assert_array_equal(value, np.tile([np.nan, 0, np.inf, 0, 0, 2], 9))
    assert first.tolist() == [0, 0, 1, 0, 0, 1] * 9


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
def test_a_constant_that_an_integer_variable_cannot_hold_is_refused(op, device):
    x = Variable(device.send(np.array([1, 2], np.int8)))
    for constant in (device.send(np.array([1, 300])), 300, np.int16(300)):
        for operands in ((x, constant), (constant, x)):
            with pytest.raises(ValueError, match=r"a constant must fit the Variable's dtype, int8 .*got 300"):
                op(*operands)
    y = op(x, device.send(np.array([-3, 60])))
    assert (y.dtype, y.array.tolist()) == (np.int8, [op(1, -3), op(2, 60)])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_activations_far_from_zero(dtype, ops):
    for op, values, slopes in [
        (ops.softplus, [0, 1e4], [0, 1]),
        (ops.elu, [-1, 1e4], [0, 1]),
        (lambda x: ops.logsumexp(x[None], 1), [1e4], [0, 1]),
    ]:
        value, first, *higher = derivatives(op, [-1e4, 1e4], 3, dtype)
        assert (value.tolist(), first.tolist()) == (values, slopes)
        assert np.isfinite(higher).all()


def test_infinities_stay_where_they_belong(ops):
    rows = np.array([[-np.inf, -np.inf], [-np.inf, 2], [np.inf, 0]])
    assert ops.logsumexp(rows, 1).array.tolist() == [-np.inf, 2, np.inf]
    assert ops.leaky_relu(rows).array.tolist() == rows.tolist()
    assert ops.softmax_cross_entropy(rows[1:2], np.array([[0.0, 1]])).item() == 0


def test_normalize_of_a_zero_vector():
    value, first, *higher = derivatives(lambda x: F.normalize(x, eps=0.5), [[0, 0]], 3)
    assert (value.tolist(), first.tolist()) == ([[0, 0]], [[2, 2]])
    assert np.isfinite(higher).all()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_resizing_spreads_a_nan_no_further_than_its_neighbours(mode, ops):
    x = np.ones((1, 1, 9, 9))
    x[..., 0, 0] = np.nan
    y = ops.resize_images(x, (20, 20), mode=mode).array[0, 0]
    assert np.isnan(y[0, 0])
    assert_allclose(y[3:], 1)
    assert_allclose(y[:, 3:], 1)


def test_a_tiled_result_is_an_ordinary_array():
    x = np.zeros((1, 2))
    for y in (F.tile(x, (3, 1)), F.repeat(x, 3, axis=0)):
        y.array[0] = 1
        assert (y.array.sum(), x.sum()) == (2, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.argmax(np.zeros((0, 2)), 0), r"argmax: x must have values along axes \(0,\)"),
        (lambda: F.accuracy(np.zeros((3, 2)), np.zeros(2, int)), r"accuracy: t must have shape \(3,\)"),
        (lambda: F.accuracy(np.zeros((3, 0)), np.zeros(3, int)), "accuracy: y must have at least one class"),
    ],
)
def test_ops_without_a_derivative_refuse_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("product", [F.matmul, operator.matmul])
@pytest.mark.parametrize("dtypes", ["fd", "df", "ef"])
def test_a_product_of_two_dtypes_has_the_wider(product, dtypes, device):
    left, right = np.array([[1 / 3, 2]], dtypes[0]), np.array([[3], [1 / 7]], dtypes[1])
    a, b = Variable(device.send(left)), Variable(device.send(right))
    y = product(a, b)
    ga, gb = grad([y], [a, b])
    assert (y.dtype, ga.dtype, gb.dtype) == ((left @ right).dtype, left.dtype, right.dtype)
    assert_allclose(y, left @ right, 0, 2 * np.finfo(y.dtype).eps)
    assert_allclose(ga, right.T.astype(left.dtype), 0, 0)
    assert_allclose(gb, left.T.astype(right.dtype), 0, 0)
