"""Accuracy, running statistics and degenerate batches."""

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, grad
from minigrad.testing import assert_allclose

from ..op_table.normalization import standardized
from ..op_table.test_op_table import channels_last
from ..transfer import through

NORMS = {
    "batch": (lambda x: F.batch_normalization(x, None, None, eps=1e-5), (0, 2)),
    "group": (lambda x: F.group_normalization(x, 1, None, None), (1, 2)),
    "instance": (F.instance_normalization, 2),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("layout", [np.copy, channels_last])
@pytest.mark.parametrize(("dtype", "mean", "tolerance"), [("float32", 1e6, 3e-6), ("float64", 1e14, 1e-13)])
def test_a_mean_far_larger_than_the_std(name, layout, dtype, mean, tolerance, rng, implementation, device):
    norm, axes, shape = through(device, NORMS[name][0]), NORMS[name][1], (4, 9, 50)
    far = layout((mean + rng.standard_normal(shape)).astype(dtype))
    gy = rng.standard_normal(shape).astype(dtype)
    near = far - mean  # Exact, and a shift changes neither the norm nor its derivatives.

    def results(array):
        x = Variable(array)
        y = norm(x)
        (first,) = grad([y], [x], [gy], enable_double_backprop=True)
        return y, grad([y], [x], [gy])[0], first, grad([first], [x], [gy])[0]

    assert_allclose(norm(far), standardized(near.astype(float), axes, 1e-5), tolerance, 0)
    for actual, expected in zip(results(far), results(near)):
        assert_allclose(actual, expected, tolerance, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_an_outlier_in_the_first_place(dtype, tolerance, rng, ops):
    x = rng.standard_normal((1, 1, 20_000)).astype(dtype)
    x[0, 0, 0] = 1e7
    assert_allclose(ops.instance_normalization(x), standardized(x.astype(float), 2, 1e-5), 0, tolerance)


@pytest.mark.parametrize("kernels", ["numpy", pytest.param("numba", marks=pytest.mark.cpu_only)])
@pytest.mark.parametrize("layout", [np.copy, channels_last])
def test_a_very_long_float32_reduction(kernels, layout, rng, device):
    x = layout(rng.standard_normal((1, 2, 3_000_000), np.float32) + 100)
    with minigrad.using_config("cpu_kernels", kernels):
        y = through(device, F.instance_normalization)(x)
    assert_allclose(y, standardized(x.astype(float), 2, 1e-5), 2e-6, 0)


def test_constant_input_has_a_variance_of_exactly_zero(ops):
    var = np.ones(2, np.float32)
    y = ops.batch_normalization(np.full((7, 2, 3), 1e7 / 3, np.float32), None, None, running_var=var, decay=0)
    assert not var.any() and not y.array.any()


def test_float16_whose_squares_overflow(rng, ops):
    array, gy = (1000 * rng.standard_normal((2, 8, 3, 20))).astype(np.float16)

    def results(dtype):
        x = Variable(array.astype(dtype))
        y = ops.batch_normalization(x, None, None)
        (first,) = grad([y], [x], [gy.astype(dtype)], enable_double_backprop=True)
        return y, first, grad([first], [x], [x.array])[0]

    for actual, expected in zip(results(np.float16), results(np.float64)):
        assert_allclose(actual, expected, 1e-3, 1e-3)


def test_running_statistics_are_unbiased_and_hold_no_eps(rng, ops):
    x, mean, var = rng.standard_normal((3, 2, 4)), np.full(2, 5.0), np.full(2, 7.0)
    ops.batch_normalization(x, None, None, eps=10, running_mean=mean, running_var=var, decay=0.75)
    assert_allclose(mean, 3.75 + x.mean((0, 2)) / 4, 1e-14, 0)
    assert_allclose(var, 5.25 + x.var((0, 2), ddof=1) / 4, 1e-14, 0)


def test_an_empty_batch_or_a_refused_call_leaves_the_statistics_alone(implementation, device):
    link = L.BatchNormalization(2, initial_avg_mean=3).to_device(device)
    assert link(device.send(np.zeros((0, 2, 4), np.float32)), finetune=True).shape == (0, 2, 4)
    x, wrong = device.send([np.ones((3, 2)), np.ones(3)])
    with pytest.raises(ValueError, match="running_var must have shape"):
        F.batch_normalization(x, None, None, running_mean=link.avg_mean, running_var=wrong)
    assert (link.avg_mean.tolist(), link.avg_var.tolist(), link.N) == ([3, 3], [1, 1], 0)


def test_one_value_a_channel_warns_and_stays_finite(implementation, device):
    link = L.BatchNormalization(2, initial_beta=4).to_device(device)
    x = Variable(device.send(np.array([[1, 2]], np.float32)))
    with pytest.warns(UserWarning, match="one value a channel"):
        y = link(x)
    assert y.array.tolist() == [[4, 4]]
    assert_allclose(grad([y], [x])[0], 0)
    assert_allclose(link.avg_var, 0.9)


def test_the_link_follows_config_train_as_it_was_at_the_forward(rng):
    link = L.BatchNormalization(2, eps=0, initial_gamma=3, initial_avg_mean=1, initial_avg_var=4)
    x = Variable(rng.standard_normal((5, 2), np.float32))
    with minigrad.using_config("train", False):
        y = link(x)
    link(x)  # A training step in between moves the running statistics.
    gx, g_gamma = grad([y], [x, link.gamma])
    assert_allclose(y, 1.5 * (x.array - 1))
    assert_allclose(gx, 1.5)
    assert_allclose(g_gamma, (x.array - 1).sum(0) / 2)


def test_finetuning_averages_the_batches(rng):
    link = L.BatchNormalization(axis=(0, 1), use_gamma=False, dtype="d")
    batches = rng.standard_normal((3, 4, 5, 2))
    link(batches[0] + 9, finetune=True)
    link.start_finetuning()
    for batch in batches:
        link(batch, finetune=True)
    assert link.N == 3
    assert_allclose(link.avg_mean, batches.mean((0, 1, 2)), 1e-14)


def test_a_float16_link_keeps_a_variance_that_float16_cannot():
    link = L.BatchNormalization(1, decay=0, dtype=np.float16)
    link(np.array([[-1000], [1000]], np.float16))
    assert (link.gamma.dtype, link.avg_var.tolist()) == (np.float16, [2e6])


def test_an_instance_of_one_value_warns():
    with pytest.warns(UserWarning, match="instance_normalization: .* one value a channel"):
        assert not F.instance_normalization(np.ones((2, 3, 1, 1))).array.any()
