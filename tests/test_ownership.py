"""Gradients are copied, and added to in place, only where nobody could tell the difference."""

import subprocess
import sys

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad

from .op_table.row import normal
from .pages import ROOT
from .test_op_table import channels_last
from .transfer import send_with_strides

SHAPE = (2, 8, 40, 40)


class Giving(minigrad.FunctionNode):
    """The identity, whose backward gives whatever `make` does."""

    def __init__(self, make, gives_up):
        self.make, self.gives_up_gradients = make, gives_up

    def forward(self, inputs):
        return (inputs[0][...],)

    def backward(self, indexes, grads):
        return (minigrad.as_variable(self.make()),)


def through(*makers, x=None, gives_up=False):
    x = Variable(np.zeros(SHAPE)) if x is None else x
    return grad([Giving(make, gives_up).apply((x,))[0] for make in makers], [x])[0].array


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.reshape(-1).reshape(SHAPE)])
@pytest.mark.parametrize("terms", [1, 3])
def test_a_gradient_that_is_given_up_is_handed_over_and_summed_into_as_it_is(view, terms):
    addresses = []

    def fresh():
        array = np.ones(SHAPE)
        addresses.append(array.ctypes.data)
        return view(array)

    gradient = through(*[fresh] * terms, gives_up=True)
    assert gradient.ctypes.data == addresses[0] and (gradient == terms).all()


@pytest.mark.parametrize(
    "give",
    [
        lambda kept: kept,
        lambda kept: kept.array,
        lambda kept: kept.array[...],
        lambda kept: np.asarray(memoryview(kept.array)),
    ],
)
@pytest.mark.parametrize("terms", [1, 2])
def test_a_gradient_that_somebody_else_can_reach_is_neither_handed_over_nor_written(give, terms):
    kept = Variable(np.ones(SHAPE))
    gradient = through(*[lambda: give(kept)] * terms)
    assert not np.shares_memory(gradient, kept.array)
    assert (kept.array == 1).all() and (gradient == terms).all()


@pytest.mark.parametrize(
    "make", [lambda: np.broadcast_to(np.ones(40), SHAPE), lambda: np.ones((9, *SHAPE))[0]]
)
def test_a_gradient_is_writable_and_pins_no_larger_array(make):
    gradient = through(make, gives_up=True)
    assert (
        gradient.flags.writeable and gradient.base is None and (through(make, make, gives_up=True) == 2).all()
    )


def test_one_array_for_both_operands_an_input_asked_for_twice_and_a_kept_gradient():
    x, z = Variable(normal(*SHAPE)), Variable(normal(*SHAPE))
    h = x + z
    arrays = [g.array for g in grad([F.sum((h + h + x) * 2)], [x, z, x, h])]
    assert [set(array.flat) for array in arrays] == [{6}, {4}, {6}, {4}]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


class Keeping(minigrad.FunctionNode):
    """Keeps the gradient that it gets, and passes it on."""

    def forward(self, inputs):
        return (inputs[0] * 1,)

    def backward(self, indexes, grads):
        (self.kept,) = grads
        return grads


def test_views_of_a_kept_gradient_or_of_the_callers_are_not_written():
    x, node, gy = Variable(np.ones(SHAPE)), Keeping(), np.ones(SHAPE)
    other = x * 5
    (y,) = node.apply((x.reshape(-1),))
    (gx,) = grad([y * 2, other, x.T.T], [x], [None, None, gy])
    assert (gx.array == 8).all() and (node.kept.array == 2).all() and (gy == 1).all()


def test_a_gradient_that_was_asked_for_on_the_way_is_not_written():
    x = Variable(np.ones(SHAPE))
    other, h = x * 5, x.reshape(-1)
    gx, gh = grad([h * 2, other], [x, h])
    assert (gx.array == 7).all() and (gh.array == 2).all()


def test_an_import_under_a_tracer_changes_nothing():
    code = """
import sys
def tracer(frame, event, arg):
    if "minigrad" in frame.f_code.co_filename:
        frame.f_locals
        return tracer
sys.settrace(tracer)
import minigrad, numpy as np
sys.settrace(None)
p, q = minigrad.Variable(np.ones((200, 100))), minigrad.Variable(np.ones(20000))
u, v = p * 5, q * 7
minigrad.functions.sum((p.reshape(-1) + q) * 2 + u.reshape(-1) + v).backward()
gy = np.ones(20000)
print(p.grad[0, 0], q.grad[0], minigrad.grad([q + 1], [q], [gy])[0].array is gy)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split() == [
        b"7.0",
        b"9.0",
        b"False",
    ]


@pytest.mark.parametrize("given", [np.copy, channels_last])
@pytest.mark.parametrize("layout", [np.copy, channels_last])
def test_a_gradient_lies_in_memory_as_its_variable_does(given, layout, implementation, device):
    x = Variable(send_with_strides(layout(normal(*SHAPE)), device))
    gradient = through(lambda: send_with_strides(given(normal(*SHAPE, salt=1)), device), x=x)
    assert gradient.strides == x.array.strides
    np.testing.assert_array_equal(minigrad.cuda.to_cpu(gradient), normal(*SHAPE, salt=1))
