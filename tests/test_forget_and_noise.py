"""What `forget` keeps and repeats, and what `dropout` draws."""

import weakref

import numpy as np
import pytest
from minigrad.cuda import to_cpu

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, grad
from minigrad.testing import assert_allclose


def call(func, *xs):
    return func(*xs)


def test_forget_frees_what_lies_between(rng):
    between = []

    def block(x):
        h = F.tanh(x * 2)
        between.append((weakref.ref(h.array), minigrad.config.in_recomputing))
        return link(h)

    link = L.Linear(3, 2)
    y = F.forget(block, rng.standard_normal((4, 3), np.float32))
    assert [(array(), again) for array, again in between] == [(None, False)]
    F.sum(y).backward()
    assert [(array(), again) for array, again in between] == [(None, False), (None, True)]


def test_forget_gives_parameters_the_gradient_of_a_penalty(rng, device):
    """The lazy link draws its weights before the mask, and only the first time."""
    data = rng.standard_normal((5, 3), np.float32)

    def gradients(wrapper):
        np.random.seed(0)
        link, x = L.Linear(4), Variable(device.send(data))
        link.to_device(device)
        y = wrapper(lambda x: F.dropout(F.tanh(wrapper(lambda h: F.dropout(link(h)), x))), x)
        (slope,) = grad([y], [x], enable_double_backprop=True)
        assert link.W.grad is None
        with minigrad.using_config("train", False):
            F.sum(slope**2).backward()
        return link.W.grad, link.b.grad, x.grad, np.random.rand(1)

    for actual, expected in zip(gradients(F.forget), gradients(call)):
        assert to_cpu(expected).any()
        assert_allclose(actual, expected)


def test_batch_norm_inside_forget_moves_its_statistics_once(rng, device):
    data = rng.standard_normal((6, 3), np.float32) + 5
    link, x = L.BatchNormalization(3, decay=0.75).to_device(device), Variable(device.send(data))
    (slope,) = grad([F.forget(link, x) ** 3], [x], enable_double_backprop=True)
    F.sum(slope**2).backward()
    assert to_cpu(link.gamma.grad).all()
    assert_allclose(link.avg_mean, data.mean(0) / 4)
    assert_allclose(link.avg_var, 0.75 + data.var(0, ddof=1) / 4)


def test_the_batch_norm_function_inside_forget_moves_its_statistics_once(rng, device):
    data = rng.standard_normal((6, 3), np.float32) + 5
    x, mean = Variable(device.send(data)), device.send(np.zeros(3, np.float32))
    y = F.forget(lambda x: F.batch_normalization(x, None, None, running_mean=mean, decay=0.75), x)
    F.sum(y**3).backward()
    assert_allclose(mean, data.mean(0) / 4)


def test_forget_with_integers_no_arguments_or_no_graph():
    W = Variable(np.arange(6.0).reshape(3, 2))
    y = F.forget(lambda ids: F.embed_id(ids, W) ** 2, np.array([2, 2])) + F.forget(lambda: W[0])
    assert grad([y], [W])[0].array.tolist() == [[2, 2], [0, 0], [16, 20]]
    with minigrad.no_backprop_mode():
        assert F.forget(F.square, W).creator is None


def test_forget_reaches_a_variable_that_func_stores():
    x, W, kept = Variable(np.array(2.0)), Variable(np.array(3.0)), {}

    def block(x):
        kept["scaled"] = W * W
        kept["h"] = x * kept["scaled"]
        return kept["h"] * W

    assert [g.item() for g in grad([F.forget(block, F.forget(block, x))], [x, W])] == [3**6, 12 * 3**5]


def test_forget_refuses_a_bad_func():
    x = Variable(np.ones(2))
    with pytest.raises(TypeError, match="forget: func must be callable, got int"):
        F.forget(1, x)
    with pytest.raises(TypeError, match="forget: func must return a Variable or a tuple of them, got list"):
        F.forget(lambda x: [x], x)
    for later in (F.dropout, lambda h: h * x):
        y = F.forget(lambda h, later=later: later(h) if minigrad.config.in_recomputing else h, x)
        with pytest.raises(ValueError, match="forget: func must do the same at every call"):
            grad([y], [x])


def test_dropout_follows_the_seed_and_drops_its_share(device):
    x = device.send(np.ones((200, 500), np.float32))
    np.random.seed(5)
    first, second = (to_cpu(F.dropout(x, 0.2).array) for _ in range(2))
    np.random.seed(5)
    np.testing.assert_array_equal(to_cpu(F.dropout(x, 0.2).array), first)
    assert np.unique(first).tolist() == [0, 1.25]
    a, b = (first == 0).ravel(), (second == 0).ravel()
    # Five standard deviations. Two masks are independent, and so are neighbours in one.
    assert a.mean() == pytest.approx(0.2, abs=0.0063)
    assert [(a & b).mean(), (a[1:] & a[:-1]).mean()] == pytest.approx([0.04, 0.04], abs=0.0036)


def test_dropout_keeps_its_mask_for_the_backward(device):
    x = Variable(device.send(np.ones(50, np.float16)))
    y, mask = F.dropout(x, return_mask=True)
    again = F.dropout(x, mask=mask)
    assert mask.dtype == y.dtype == np.float16
    with minigrad.using_device(device):
        mask.fill(7)
    with minigrad.using_config("train", False):
        for output in (y, again):
            assert_allclose(grad([output], [x])[0], y, 0, 0)
        same, no_mask = F.dropout(x, return_mask=True)
    assert same is x and no_mask is None
