"""Gradients are copied, and added to in place, only where nobody could tell the difference."""

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad

from .op_table.row import normal
from .test_op_table import channels_last
from .transfer import send_with_strides

SHAPE = (2, 8, 40, 40)  # Large enough to be added to in place.


class Giving(minigrad.FunctionNode):
    """The identity, whose backward gives whatever `make` does."""

    def __init__(self, make):
        self.make = make

    def forward(self, inputs):
        return (inputs[0][...],)

    def backward(self, indexes, grads):
        return (minigrad.as_variable(self.make()),)


def through(*makers, x=None):
    x = Variable(np.zeros(SHAPE)) if x is None else x
    return grad([Giving(make).apply((x,))[0] for make in makers], [x])[0].array


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.reshape(-1).reshape(SHAPE)])
@pytest.mark.parametrize("terms", [1, 3])
def test_a_fresh_gradient_is_handed_over_and_summed_into_as_it_is(view, terms):
    addresses = []

    def fresh():
        array = np.ones(SHAPE)
        addresses.append(array.ctypes.data)
        return view(array)

    gradient = through(*[fresh] * terms)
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
    gradient = through(make)
    assert gradient.flags.writeable and gradient.base is None and (through(make, make) == 2).all()


def test_one_array_for_both_operands_an_input_asked_for_twice_and_a_kept_gradient():
    x, z = Variable(normal(*SHAPE)), Variable(normal(*SHAPE))
    h = x + z
    arrays = [g.array for g in grad([F.sum((h + h + x) * 2)], [x, z, x, h])]
    assert [set(array.flat) for array in arrays] == [{6}, {4}, {6}, {4}]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize("given", [np.copy, channels_last])
@pytest.mark.parametrize("layout", [np.copy, channels_last])
def test_a_gradient_lies_in_memory_as_its_variable_does(given, layout, implementation, device):
    x = Variable(send_with_strides(layout(normal(*SHAPE)), device))
    gradient = through(lambda: send_with_strides(given(normal(*SHAPE, salt=1)), device), x=x)
    assert gradient.strides == x.array.strides
    np.testing.assert_array_equal(minigrad.cuda.to_cpu(gradient), normal(*SHAPE, salt=1))
