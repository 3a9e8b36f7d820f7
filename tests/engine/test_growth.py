"""A backward's work is linear in the number of inputs, outputs and pieces."""

import sys

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.functions.indexing import GetItemGrad

from .nodes import node


class Identity(minigrad.Function):
    def forward(self, inputs):
        return inputs

    def backward(self, inputs, grads):
        return grads


PIECES = {
    "iteration": list,
    "indexing": lambda x: [x[i] for i in range(len(x))],
    "index arrays": lambda x: [F.embed_id(np.array(i), x) for i in range(len(x))],
    "separate": F.separate,
    "split_axis": lambda x: [piece[0] for piece in F.split_axis(x, len(x), 0)],
    "identity": lambda x: F.identity(*x),
    "Function": lambda x: Identity()(*x),
    "FunctionNode": lambda x: node(Identity.forward, Identity.backward).apply(list(x)),
    "forget": lambda x: F.forget(lambda *rows: rows, *x),
}


def work(call, monkeypatch):
    """Calls of Python and C functions, items that `list.count` and its like compare, and values filled."""
    total, forward = 0, GetItemGrad.forward

    def filling(self, inputs):
        nonlocal total
        total += np.prod(self.shape)
        return forward(self, inputs)

    def profile(frame, event, function):
        nonlocal total
        searches = event == "c_call" and function.__qualname__ in ("list.count", "list.index", "list.remove")
        total += len(function.__self__) if searches else 1

    with monkeypatch.context() as patch:
        patch.setattr(GetItemGrad, "forward", filling)
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return total


@pytest.mark.parametrize(
    ("name", "order"),
    [(name, order) for name in PIECES for order in (1, 2) if (name, order) != ("Function", 2)],
)
def test_splitting_and_joining_takes_linear_work(name, order, monkeypatch):
    def cost(count):
        x = Variable(np.arange(count * 4.0).reshape(count, 4))
        y = F.stack(PIECES[name](x)) ** 2

        def differentiate():
            (found,) = grad([y], [x], enable_double_backprop=order == 2)
            assert np.array_equal(found.array, 2 * x.array)
            assert order == 1 or (grad([found], [x])[0].array == 2).all()

        return work(differentiate, monkeypatch)

    assert cost(400) < 4.2 * cost(100)


def test_unchaining_an_op_of_many_inputs_and_outputs(monkeypatch):
    def cost(count):
        return work(F.stack(F.identity(*Variable(np.zeros(count)))).unchain_backward, monkeypatch)

    assert cost(400) < 4.2 * cost(100)


def test_overlapping_slices_and_the_whole_input(device):
    def func(x):
        h = x * 2
        return F.sin(h[1:4]) * h[:3] * h[np.array([0, 0, 7])] * h[2] + F.sum(h * h) * h[::-3] * x[0]

    minigrad.gradient_check.check_gradients(func, [device.send(np.linspace(-1, 1, 9))], order=3)


def test_an_odd_reflection_of_a_long_signal():
    x = Variable(np.arange(200_000.0))
    y = F.pad(x, 2, "reflect", reflect_type="odd")
    assert np.array_equal(y.array, np.arange(-2, 200_002))
    assert grad([y], [x])[0].array[:4].tolist() == [5, 0, 0, 1]
