"""What `forget` keeps and repeats, and what `dropout` draws."""

import collections
import copy
import random
import threading
import weakref

import numpy as np
import pytest
from minigrad.cuda import to_cpu

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, grad
from minigrad.testing import assert_allclose

from ..op_table import ROWS
from ..op_table.test_op_table import variables
from ..transfer import through

MISMATCH = "forget: func must do the same at every call"


def call(func, *xs):
    return func(*xs)


def assert_refused(y, *xs):
    with pytest.raises(ValueError, match=MISMATCH):
        grad([y], xs)


def test_forget_frees_intermediate_arrays(rng):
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
        assert_refused(y, x)


@pytest.fixture(params=["alone", "beside a thread"])
def threads(request, monkeypatch):
    others = [threading.Thread()] * (request.param != "alone")
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), *others])


@pytest.mark.parametrize("nested", [False, True])
def test_forget_repeats_the_draws_of_the_global_generators(nested, threads, device):
    def noisy(h):
        h = F.dropout(h * device.send(np.random.rand(9))) * random.random()
        return F.sin(h * device.send(np.random.rand(9)))

    def results(wrapper):
        np.random.seed(1)
        random.seed(1)
        x = Variable(device.send(np.linspace(1, 2, 9)))
        y = wrapper(lambda h: wrapper(noisy, h * np.random.rand()), x) if nested else wrapper(noisy, x)
        between = np.random.rand()
        (slope,) = grad([y], [x], enable_double_backprop=True)
        return slope, grad([slope], [x])[0], between, np.random.rand(), random.random()

    for actual, expected in zip(results(F.forget), results(call)):
        assert_allclose(actual, expected, 1e-12, 0)


def test_dropout_in_forget_does_not_rewind_another_threads_draws(monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), threading.Thread()])
    drawn, x = [], Variable(np.ones(9))
    y = F.forget(lambda h: drawn.append(np.random.rand()) or F.dropout(h), x)
    assert_allclose(grad([y], [x])[0], y, 0, 0)
    assert len({*drawn, np.random.rand()}) == 3


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_is_repeated_as_an_argument_and_refused_in_a_closure(make):
    x, generator, replica = Variable(np.ones(())), make(0), make(0)
    y = F.forget(lambda h, source: h * source.random(), x, source=generator)
    assert [grad([y], [x])[0].item() for _ in range(2)] == [replica.random()] * 2
    assert generator.random() == replica.random()
    with pytest.raises(ValueError, match=MISMATCH):
        F.forget(lambda h: h * generator.random(), x).backward()


class OwnNoise(minigrad.FunctionNode):
    def __init__(self, rng):
        self.rng = rng

    def forward(self, inputs):
        self.mask = minigrad.backend.get_device_from_array(*inputs).send(self.rng.random(inputs[0].shape))
        return (inputs[0] * self.mask,)

    def backward(self, indexes, grads):
        return (grads[0] * self.mask,)


# At 0, the outputs of both calls are equal.
DIFFERENT = {
    "factor": lambda h, rng: h * h.device.send(rng.random(h.shape)),
    "mask": lambda h, rng: F.dropout(h, mask=h.device.send(rng.random(h.shape) < 0.5)),
    "order": lambda h, rng: h[rng.permutation(len(h))],
    "slope": lambda h, rng: F.leaky_relu(h, rng.random()),
    "wiring": lambda h, rng: (h * 2) - h if minigrad.config.in_recomputing else h - (h * 2),
    "own op": lambda h, rng: OwnNoise(rng).apply((h,))[0],
    "nested": lambda h, rng: F.forget(lambda h, factor: h * factor, h, rng.random()),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_forget_refuses_another_gradient_behind_equal_outputs(name, rng, device):
    x = Variable(device.send(np.zeros(40)))
    y = F.forget(lambda h: DIFFERENT[name](h, rng), x)
    assert_refused(y, x)


class ScaleGradient(minigrad.FunctionNode):
    def __init__(self, factor, calls):
        self.factor, self.calls = factor, calls

    def forward(self, inputs):
        self.calls += 1
        return inputs

    def backward(self, indexes, grads):
        return (grads[0] * self.factor,)


class ArrayScaleGradient(minigrad.Function):
    __init__, forward = ScaleGradient.__init__, ScaleGradient.forward

    def backward(self, inputs, grads):
        return (grads[0] * self.factor,)


@pytest.mark.parametrize("kind", ["integer", "array", "Function"])
def test_forget_sees_an_option_that_only_the_backward_reads(kind, device):
    x, calls = Variable(device.send(np.ones(2))), device.send(np.zeros(1))

    def scaled(h, k):
        if kind == "Function":
            return ArrayScaleGradient(k, 0)(h)
        factor = device.send(np.full(2, float(k))) if kind == "array" else k
        return ScaleGradient(factor, calls).apply((h,))[0]

    factors = [-1]
    y = F.forget(lambda h: scaled(h, factors[-1]), x)
    assert_allclose(grad([y], [x])[0], [-1, -1])
    factors.append(2)
    assert_refused(y, x)


def test_forget_in_a_loop(rng, device):
    blocks = [L.Linear(3, 3).to_device(device) for _ in range(2)]
    x = plain = late = passed = Variable(device.send(rng.standard_normal((2, 3), np.float32)))
    for block in blocks:
        plain = F.tanh(block(plain))
        late = F.forget(lambda h: F.tanh(block(h)), late)  # noqa: B023
        passed = F.forget(lambda link, h: F.tanh(link(h)), block, passed)
    wanted = [x, blocks[0].W, blocks[1].W]
    for actual, expected in zip(grad([passed], wanted), grad([plain], wanted)):
        assert_allclose(actual, expected, 0, 0)
    assert_refused(late, *wanted)


@pytest.mark.parametrize("change", ["weight", "frozen weight", "swap", "argument"])
def test_forget_refuses_values_that_have_changed(change, device):
    link, x = L.Linear(2, 2).to_device(device), Variable(device.send(np.ones((1, 2), np.float32)))
    link.W.requires_grad = change != "frozen weight"
    y = F.forget(lambda h: F.tanh(link(h)), x)
    grad([y], [x])
    with minigrad.using_device(device):
        if change == "swap":
            link.W.array = link.W.array[::-1].copy()
        else:
            (x if change == "argument" else link.W).array[0, 1] *= 1 + 1e-6
    assert_refused(y, x)


@pytest.mark.parametrize(
    "change", [np.negative, np.transpose, np.flipud, np.fliplr, lambda W: W * 2, lambda W: np.nextafter(W, 9)]
)
def test_forget_sees_a_change_in_large_weights(change, rng):
    x, W = Variable(np.ones((1, 509), np.float32)), rng.standard_normal((509, 509), np.float32)
    y = F.forget(lambda h: h @ W, x)
    grad([y], [x])
    W[...] = change(W)
    assert_refused(y, x)


def test_forget_takes_keywords_none_and_nested_containers(device):
    Pair = collections.namedtuple("Pair", "first second")
    a, b, c = (Variable(device.send(np.array(v))) for v in (2.0, 3.0, 5.0))

    def func(nothing, levels, power, *, named):
        assert nothing is None and named["plain"] is plain and type(levels[1]) is list
        return levels[0] * levels[1][0].first ** power * named["c"] * named["plain"]

    levels, plain = [a, [Pair(b, "text")]], device.send(np.array(0.5))
    y = F.forget(func, None, levels, 2, named={"c": c, "plain": plain})
    levels.clear()
    assert [g.item() for g in grad([y], [a, b, c])] == [22.5, 30, 9]
    assert F.forget(F.softmax, x=F.stack([a, a]), axis=0).array.tolist() == [0.5, 0.5]


def test_forget_repeats_under_the_settings_of_its_forward():
    x = Variable(np.ones(()))
    with minigrad.using_config("dtype", np.float64):
        y = F.forget(lambda h: h * minigrad.config.dtype.itemsize, x)
    assert grad([y], [x])[0].item() == 8


def test_forget_reads_nothing_back_without_value_checks(gpu, machine):
    link, x = L.Linear(2, 2).to_device(gpu), Variable(gpu.send(np.ones((1, 2), np.float32)))
    for check, reads in ((True, 1), (False, 0)):
        machine.reset()
        with minigrad.using_config("check_values", check):
            grad([F.forget(lambda h: F.dropout(F.tanh(link(h))), x)], [x])
        assert machine.reads == reads


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_op_does_the_same_twice(row, device):
    def gradients(wrapper):
        xs = variables(row.samples[0].inputs)
        op, options = through(device, row.op), copy.deepcopy(row.samples[0].options)
        y = wrapper(lambda xs: op(*xs, **options), xs)
        return grad([y], [x for x in xs if isinstance(x, Variable)], unused="zeros")

    for actual, expected in zip(gradients(F.forget), gradients(call), strict=True):
        assert_allclose(actual, expected, 1e-11, 1e-11)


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
