"""Infinities at masks, long sums, constants that a dtype cannot hold, and sizes past the limits."""

import operator

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.testing import assert_allclose

from ..transfer import through
from .test_light_ops import derivatives

inf, nan = np.inf, np.nan


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


# Each takes [low, 4] to [0, 4], and is flat at the first.
FLAT = {
    "relu": F.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0),
    "elu": lambda x: F.elu(x, 0),
    "clip": lambda x: F.clip(x, 0, None),
    "maximum": lambda x: F.maximum(x, x.device.send(np.zeros(x.shape, x.dtype))),
    "minimum": lambda x: -F.minimum(x.device.send(np.zeros(x.shape, x.dtype)), -x),
    "dropout": lambda x: F.dropout(x, mask=x.device.send(np.tile([0.0, 1], 20))),
    "mean": lambda x: F.mean(F.stack([x, F.relu(x)], 1), 1, x.device.send(np.array([0.0, 1]))),
}


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("low", [-1, -inf])
def test_a_root_of_a_flat_part(name, dtype, low, implementation, device):
    root = through(device, lambda x: F.sqrt(FLAT[name](x)))
    expected = [[0, 2], [0, 1 / 4], [0, -1 / 32], [0, 3 / 256]]
    for order in (1, 3):  # The last backward records no graph, and so takes another path.
        x = Variable(np.tile([low, 4], 20).astype(dtype))
        y = root(x)
        for k in range(order):
            assert_allclose(y, expected[k] * 20, 0, 1e-3)
            (y,) = grad([y], [x], enable_double_backprop=k + 1 < order)
        assert_allclose(y, expected[order] * 20, 0, 1e-3)


INFINITE_SLOPE = {
    "sqrt": lambda x, p: F.sqrt(x),
    "log": lambda x, p: F.log(x),
    "log1p": lambda x, p: F.log1p(x - 1),
    "a number's power": lambda x, p: x**1.5,
    "a Variable's power": lambda x, p: x**p,
    "reciprocal": lambda x, p: 1 / x,
}


@pytest.mark.parametrize("name", INFINITE_SLOPE)
def test_ops_after_an_infinite_slope_on_a_flat_part(name, device):
    """All derivatives, in the later weights too, are as if the flat part were a constant."""

    def orders(rectify):
        leaves = [Variable(device.send(np.array(v))) for v in ([-1.0, 4], [0.7, 0.2], [0.5])]
        x, w, p = leaves
        y, found = F.sum(F.tanh(rectify(x, lambda v: INFINITE_SLOPE[name](v, p))) * w) ** 2, []
        for k in range(4):
            level = grad([y], leaves, enable_double_backprop=k < 3, unused="zeros")
            y = F.sum(F.sin(F.concat(level, 0)))
            found += level
        return found

    def separate(x, op):
        return F.concat([op(Variable(device.send(np.zeros(1)))).array, op(x[1:])], 0)

    for actual, expected in zip(orders(lambda x, op: op(F.relu(x))), orders(separate)):
        assert np.isfinite(minigrad.cuda.to_cpu(expected.array)).all()
        assert_allclose(actual, expected, 1e-9, 1e-9)


def test_forward_mode_through_a_root(device):
    x, v = device.send([np.array([-1.0, 4]), np.ones(2)])
    assert minigrad.functional.jvp(lambda x: F.sqrt(F.relu(x)), x, v)[1].array.tolist() == [0, 0.25]
    # With no mask, an infinite slope still shows.
    assert minigrad.functional.jvp(lambda x: F.sqrt(x + 1), x, v)[1][0].item() == inf
    assert np.isnan(derivatives(lambda x: F.sqrt(x) ** 2, [0], 1)[1])


@pytest.mark.parametrize("name", ["roi_average_align_2d", "roi_precise_pooling_2d"])
def test_a_bin_off_the_map_stops_an_infinite_gradient(name, ops, rng):
    x, options = rng.random((1, 2, 4, 4)), {"box_grad": True} if "align" in name else {}
    boxes = Variable(np.array([[0.3, 0.4, 2.6, 14.1], [0.3, 9, 2.6, 12]]))
    y = getattr(ops, name)(x, boxes, np.zeros(2, int), 2, 1.0, **options)
    assert (y.array == 0).sum() == 12
    actual, expected = (grad([y], [boxes], [np.where(y.array == 0, gy, 1.0)])[0] for gy in (inf, 0))
    assert expected.array[0].all() and np.array_equal(actual.array, expected.array)


def test_a_root_at_a_kink(ops):
    _, first, second = derivatives(lambda x: F.sqrt(ops.absolute(x)), [0, -4], 2)
    assert (first.tolist(), second.tolist()) == ([0, -1 / 4], [0, -1 / 32])
    assert not np.any(derivatives(lambda x: F.sqrt(ops.norm(x)), [0], 3)[1:])
    assert derivatives(lambda x: F.sqrt(0 % x), [3], 1)[1].tolist() == [0]


def test_dropout_drops_infinities(ops):
    x = Variable(np.full(50, inf))
    y = ops.dropout(x)
    assert set(y.array) == {0, inf}
    np.testing.assert_array_equal(grad([y], [x], [x.array])[0].array, y.array)


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_a_masked_class_is_as_if_absent(name, ops):
    def root(x):
        return F.sum(F.sqrt(getattr(ops, name)(x, 1)))

    with_mask, without = derivatives(root, [[1, -inf, 2]], 3), derivatives(root, [[1, 2]], 3)
    for masked, plain in zip(with_mask[1:], without[1:]):
        assert_allclose(masked, np.insert(plain, 1, 0, 1))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_softmax_with_every_class_masked(dtype, ops):
    rows = np.array([[-inf, -inf], [0, 0], [nan, 0]], dtype)
    np.testing.assert_array_equal(ops.softmax(rows).array, [[0, 0], [0.5, 0.5], [nan, nan]])
    assert ops.log_softmax(rows).array[0].tolist() == [-inf, -inf]
    masked, plain = (
        derivatives(lambda x: F.sqrt(ops.softmax(x)), x, 3, dtype) for x in ([rows[0], [1, 2]], [[1, 2]])
    )
    for actual, expected in zip(masked, plain):
        assert actual.tolist() == [[0, 0], *expected.tolist()]


def test_logsumexp_of_impossible_paths(ops):
    def paths(x):
        return F.square(ops.logsumexp(ops.logsumexp(x, 1)))

    masked, plain = derivatives(paths, [[-inf, -inf], [1, 2]], 3), derivatives(paths, [[1, 2]], 3)
    for actual, expected in zip(masked[1:], plain[1:]):
        assert_allclose(actual, [[0, 0], *expected])


def test_infinite_logits(ops):
    def loss(x):
        return ops.sigmoid_cross_entropy(x, np.array([0, 1, 1, 0]), reduce="no")

    value, first, second = derivatives(loss, [-inf, inf, -inf, inf], 2)
    assert (value.tolist(), first.tolist(), second.tolist()) == ([0, 0, inf, inf], [0, 0, -1, 1], [0] * 4)


def test_a_class_of_no_weight_is_masked(ops):
    def loss(x):
        weights = np.array([0.0, 1])
        return F.sqrt(ops.softmax_cross_entropy(x, np.array([0, 1]), class_weight=weights, reduce="no"))

    value, first = derivatives(loss, [[-inf, 0], [0, 0]], 1)
    root = np.log(2) ** 0.5
    assert_allclose(value, [0, root])
    assert_allclose(first, [[0, 0], [0.25 / root, -0.25 / root]])


def test_huber_loss_of_infinity(ops):
    results = derivatives(lambda x: ops.huber_loss(x, np.zeros(2), 2, "no"), [-inf, 1], 2)
    assert np.array(results).tolist() == [[inf, 0.5], [-2, 1], [0, 1]]


def test_resizing_keeps_an_infinity(ops):
    x = Variable(np.array([[[[-inf, 1, 3]]]]))
    y = ops.resize_images(x, (1, 5))
    assert y.array.ravel().tolist() == [-inf, -inf, 1, 2, 3]
    assert grad([y], [x], [y.array])[0].array.ravel().tolist() == [-inf, -inf, 4]


def test_nan_of_either_sign(ops):
    for value in (nan, -nan):
        np.testing.assert_array_equal(derivatives(ops.absolute, [value, -2, 0], 1)[1], [nan, -1, 0])
        assert ops.nms(np.array([[0, 0, 4, 4.0]] * 3), np.array([value, -inf, 1]), 0.5).tolist() == [2]
        separate = np.arange(5.0)[:, None] + [0, 0, 1, 1]
        assert ops.nms(separate, np.array([value, -0.0, 0, -0.0, -inf]), 0.5).tolist() == [1, 2, 3, 4, 0]
        x = np.array([[1, value, 2], [3, 9, 4]])
        np.testing.assert_array_equal(ops.pad(x, [(0, 0), (0, 1)], "median").array[:, 3], [nan, 4])


@pytest.mark.parametrize("kernels", ["numpy", "numba"])
def test_a_long_softmax_on_a_strided_axis(kernels, device, rng):
    x = device.send(rng.normal(0, 0.01, (2**18, 4)).astype(np.float32)).T
    with minigrad.using_config("cpu_kernels", kernels):
        for probabilities in (F.softmax(x), F.exp(F.log_softmax(x)), F.exp(x - F.logsumexp(x, 1)[:, None])):
            assert_allclose(minigrad.cuda.to_cpu(probabilities.array).sum(1, "float64"), 1, 0, 2e-6)


@pytest.mark.parametrize(
    ("op", "dtype", "value", "constant"),
    [
        (operator.mul, "f2", 0.02, 131072),
        (operator.mul, "f2", 1e4, 1e-8),
        (operator.truediv, "f2", 1e4, 131072),
        (operator.add, "f2", -6e4, 1e5),
        (operator.sub, "f2", 6e4, 1e5),
        (lambda x, c: c / x, "f2", 1e3, 131072),
        (lambda x, c: c // x, "f2", 1e3, 131072),
        (lambda x, c: c**x, "f2", 0.5, 131072),
        (operator.mul, "f4", 1e-30, 1e45),
        (operator.truediv, "f4", 1e-30, 1e-50),
        (operator.add, "f4", 1, 2**70),
    ],
)
def test_a_constant_that_the_dtype_cannot_hold(op, dtype, value, constant, device):
    x = np.array([value], dtype)
    forms = [constant, np.float64(constant)]
    forms.append(device.send(np.array(constant, np.float64)))
    if dtype == "f2":
        forms += [device.send(np.full(shape, constant, np.float32)) for shape in ((), (1,))]
    for form in forms:
        y = op(Variable(device.send(x)), form)
        assert y.dtype == dtype
        assert_allclose(y, op(x.astype(float), float(constant)), 0, 1e-3)


def test_float16_times_a_wider_array(device):
    x, scale = Variable(device.send(np.array([0.02], "f2"))), device.send(np.array([131072], "f4"))
    assert (x * scale).item() == (x @ scale).item() == (scale @ x).item() == 2622
    assert grad([x * scale], [x], [device.send(np.array([2**-10], "f2"))])[0].item() == 128


@pytest.mark.parametrize(
    ("call", "values", "expected"),
    [
        (lambda x: F.leaky_relu(x, 131072), [-0.02, 1], [-2622, 1]),
        (lambda x: F.leaky_relu(x, 1e-8), [-1e4], [-1e-4]),
        (lambda x: F.elu(x, 131072), [-0.02, 1], [-2596, 1]),
        (lambda x: F.dropout(x, mask=x.device.send(np.array([131072], "f4"))), [0.02], [2622]),
        (lambda x: x**3001, [-1], [-1]),
    ],
)
def test_a_setting_that_float16_cannot_hold(call, values, expected, device):
    y = call(Variable(device.send(np.array(values, "f2"))))
    assert y.dtype == "f2"
    assert_allclose(y, expected, 0, 1e-3)


ROI = X, BOX, ZERO = np.ones((1, 2, 8, 8)), np.array([[1, 1, 6, 6.0]]), np.zeros(1, int)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.roi_max_align_2d(*ROI, 7, 1.0, 3000), "sampling_ratio must be at most 256, got 3000"),
        (lambda: F.roi_average_align_2d(*ROI, 7, 1.0, (2, 10**9)), "sampling_ratio must be at most"),
        (lambda: F.roi_max_pooling_2d(*ROI, 2**31 - 1, 1.0), "outsize must be at most 4096"),
        (lambda: F.roi_pyramid_align_2d([X], BOX, ZERO, 4097, [1.0]), "outsize must be at most 4096"),
        (lambda: F.roi_average_align_3d(X[None], np.ones((1, 6)), ZERO, 4096, 1.0), "outsize must .* in all"),
        (lambda: F.resize_images(X, (10**6, 10**6)), "output_shape must be at most"),
        (lambda: F.max_pooling_2d(X, 2, pad=10**6), "pad must give a map of at most"),
        (lambda: F.unpooling_2d(X, 2, 10**6), "stride .* must give a map of at most"),
        (lambda: F.pad(X, 2**31 - 1, "edge"), "pad_width must be at most"),
        (lambda: F.tile(X, 2**31 - 1), "reps must be at most"),
        (lambda: F.tile(X, (2**20, 2**20)), "reps must give a result of at most"),
        (lambda: F.pad(X, 10**5, "edge"), "pad_width must give a result of at most"),
        (lambda: F.repeat(X, 2**30), "repeats must give a result of at most"),
        (lambda: F.repeat(X, [2**30] * 2, 1), "repeats must give a result of at most"),
    ],
)
def test_sizes_past_the_limits(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_largest_sampling_ratio_works():
    assert_allclose(F.roi_average_align_2d(*ROI, 2, 1.0, 256), np.ones((1, 2, 2, 2)))
