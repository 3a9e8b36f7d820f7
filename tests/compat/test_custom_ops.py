"""The array-level Function, type checks and kernels of the user's own."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from minigrad.utils import type_check

import minigrad
import minigrad.functions as F
from minigrad import Function, FunctionNode, Variable, cuda
from minigrad.testing import assert_allclose


class Exp(Function):
    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 1, in_types[0].ndim == 1)

    def forward_cpu(self, inputs):
        self.retain_inputs(())
        self.retain_outputs((0,))
        return (np.exp(inputs[0]),)

    def forward_gpu(self, inputs):
        self.retain_inputs(())
        self.retain_outputs((0,))
        return (cuda.elementwise("T x", "T y", "y = exp(x)", "my_exp")(*inputs),)

    def backward(self, inputs, grads):
        return (grads[0] * self.output_data[0],)


def test_one_instance_serves_several_calls(device):
    x, exp = Variable(device.send(np.array([0.0, -1.0]))), Exp()
    F.sum(exp(exp(x))).backward()
    assert_allclose(x.grad, np.exp(np.exp([0, -1]) + np.array([0, -1])), 1e-12, 0)
    assert isinstance(pickle.loads(pickle.dumps(exp)), Exp)


def test_each_call_of_one_instance_keeps_what_it_stored():
    class Square(Function):
        calls = 0

        def forward(self, inputs):
            self.slope, self.calls = 2 * inputs[0], self.calls + 1
            return (inputs[0] ** 2,)

        def backward(self, inputs, grads):
            return (grads[0] * self.slope,)

    x, square = Variable(np.array(3.0)), Square()
    square(square(x)).backward()
    assert (x.grad, square.calls) == (108, 2)


def test_a_backward_for_the_other_device_alone_is_no_zero_gradient(device):
    class Half(Function):
        def forward(self, inputs):
            return inputs

    x = Variable(device.send(np.ones(2)))
    assert minigrad.grad([Half()(x)], [x]) == [None]
    other = "backward_gpu" if device.xp is np else "backward_cpu"
    setattr(Half, other, lambda self, inputs, grads: grads)
    with pytest.raises(NotImplementedError, match=f"Half defines {other}, but neither"):
        minigrad.grad([Half()(x)], [x])


def test_the_second_derivative_raises_even_with_no_input_retained():
    x = Variable(np.ones(2))
    (first,) = minigrad.grad([Exp()(x)], [x], enable_double_backprop=True)
    assert_allclose(first, [np.e] * 2)
    with pytest.raises(RuntimeError, match="Exp cannot be differentiated twice"):
        F.sum(first + x).backward()


def test_a_function_makes_no_cycle():
    gc.disable()
    try:
        exp = Exp()
        array = weakref.ref(exp(Variable(np.ones(2))).array)
        assert array() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("result", "error", "pattern"),
    [
        ((np.ones(3),), ValueError, r"Wrong: the gradient of input 0 must have shape \(2,\), got \(3,\)"),
        ((np.ones(2, "f"),), TypeError, "Wrong: the gradient of input 0 must have dtype float64"),
        (np.ones(2), TypeError, "Wrong: backward must return a tuple or list"),
        ((), ValueError, "Wrong: backward must return a gradient for each input"),
        ((Variable(np.ones(2)),), TypeError, "Wrong: backward must return arrays"),
        ((1.0,), TypeError, "Wrong: backward must return arrays"),
    ],
)
def test_a_wrong_backward_is_reported_under_its_ops_name(result, error, pattern):
    class Wrong(Exp):
        def backward(self, inputs, grads):
            return result

    x = Variable(np.ones(2))
    with pytest.raises(error, match=pattern):
        F.sum(Wrong()(x)).backward()


def test_a_failed_type_check_names_the_op_and_the_inputs():
    with pytest.raises(type_check.InvalidType, match=r"Exp: condition 2 of 2 .* float64 \(1, 2\)") as caught:
        Exp()(np.zeros((1, 2)))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with minigrad.using_config("type_check", False):
        assert_allclose(Exp()(np.zeros((1, 2))), [[1, 1]])


def test_a_check_is_inherited_from_a_mixin():
    class Broadcasts:
        def check_type_forward(self, in_types):
            type_check.expect_broadcast_shapes(*(x.shape for x in in_types))

    class Add(Broadcasts, FunctionNode):
        def forward(self, inputs):
            return (inputs[0] + inputs[1],)

    assert_allclose(Add().apply((np.ones(2), np.ones(1)))[0], [2, 2])
    with pytest.raises(type_check.InvalidType, match="Add: expected shapes that broadcast"):
        Add().apply((np.ones(2), np.ones(3)))
