"""The checkers accept right rules, and reject slightly wrong ones."""

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import FunctionNode
from minigrad.gradient_check import (
    NondifferentiableError,
    check_backward,
    check_double_backward,
    check_gradients,
    numerical_grad,
)

from ..engine.nodes import linear_op
from ..op_table.row import normal

X, GY, GGX = normal(3, 4), normal(3, 4, salt=1), normal(3, 4, salt=2)


class Sine(FunctionNode):
    """The n-th derivative of sine, whose rule for the derivative of order `wrong` is off by `error`."""

    def __init__(self, wrong, error, n=0):
        self.wrong, self.error, self.n = wrong, error, n

    def forward(self, inputs):
        self.retain_inputs((0,))
        return (np.sin(inputs[0] + self.n * np.pi / 2),)

    def backward(self, indexes, grads):
        (slope,) = Sine(self.wrong, self.error, self.n + 1).apply(self.get_retained_inputs())
        return (grads[0] * slope * (1 + self.error if self.n + 1 == self.wrong else 1),)


def sine(wrong=None, error=0.01):
    return lambda x: Sine(wrong, error).apply((x,))[0]


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_check_gradients_finds_one_part_in_a_thousand_at_its_own_order(order):
    check_gradients(sine(order + 1, 1e-3), [X], order)
    with pytest.raises(AssertionError, match=f"check_gradients: order {order}, input 0: backward gives"):
        check_gradients(sine(order, 1e-3), [X], order)


def test_check_gradients_names_the_wrong_input_even_beside_a_far_larger_one():
    with pytest.raises(AssertionError, match="order 2, input 2"):
        check_gradients(lambda a, n, b: 1e3 * a * a + sine(2)(b)[n], [X, np.array([2, 0, 1]), X])


def test_check_gradients_finds_a_rule_that_treats_a_saved_value_as_constant():
    class Exp(FunctionNode):
        def forward(self, inputs):
            self.y = np.exp(inputs[0])
            return (self.y,)

        def backward(self, indexes, grads):
            return (grads[0] * self.y,)

    check_gradients(lambda x: Exp().apply((x,)), X, order=1)
    with pytest.raises(AssertionError, match="order 2, input 0: backward gives a slope of 0 "):
        check_gradients(lambda x: Exp().apply((x,)), X, order=2)


def test_check_gradients_finds_a_backward_that_detaches_its_cotangent():
    with pytest.raises(AssertionError, match="order 2, cotangent 0 of order 1"):
        check_gradients(linear_op(2, lambda gy: minigrad.Variable(gy.array * 2)), X)


@np.errstate(invalid="ignore")
def test_nan_never_passes():
    for check in (lambda f: check_gradients(f, X), lambda f: check_backward(f, X, GY)):
        with pytest.raises(AssertionError, match="nan"):
            check(F.sqrt)


def test_check_backward_and_check_double_backward():
    check_backward(sine(2), X, GY)
    check_double_backward(sine(3), X, GY, GGX)
    with pytest.raises(AssertionError, match=r"^check_backward: "):
        check_backward(sine(1), X, GY)
    with pytest.raises(AssertionError, match=r"^check_double_backward: "):
        check_double_backward(sine(2), X, GY, GGX)


def test_float32_is_checked_against_float64_differences():
    x, gy, ggx = (array.astype(np.float32) for array in (X, GY, GGX))
    check_backward(sine(), x, gy, eps=1e-6, dtype=np.float64)
    check_double_backward(sine(), x, gy, ggx, eps=1e-6, dtype=np.float64)
    with pytest.raises(AssertionError):
        check_backward(sine(), x, gy, eps=1e-6)


def test_parameters_are_checked_and_left_as_they_were():
    link, x, gy = L.Linear(4, 4), X.astype("f"), GY.astype("f")
    weights, values, state = link.W.array, link.W.array.copy(), np.random.get_state()[1].copy()
    params = link.W, link.b
    check_backward(link, x, gy, params, dtype="d")
    check_double_backward(lambda x: F.tanh(link(x)), x, gy, GGX, params, (normal(4, 4), normal(4)), dtype="d")
    with pytest.raises(AssertionError):
        check_backward(lambda x: F.linear(x, sine(1, 0.1)(link.W)), x, gy, link.W, dtype="d")
    assert link.W.array is weights and link.W.grad is None
    np.testing.assert_array_equal(weights, values)
    np.testing.assert_array_equal(np.random.get_state()[1], state)


def test_a_loss_needs_no_y_grad_and_integer_inputs_are_passed_through():
    inputs = X, np.array([0, 3, 1])
    check_backward(F.softmax_cross_entropy, inputs, None)
    check_double_backward(F.softmax_cross_entropy, inputs, None, GGX)
    with pytest.raises(ValueError, match="y_grad must be given unless the output is one scalar"):
        check_backward(F.tanh, X, None)


def test_no_grads():
    check_backward(lambda x, scale: x * scale.array, (X, GGX), GY, no_grads=[False, True])
    check_double_backward(lambda x, s: x * x * s.array, (X, GGX), GY, GGX, no_grads=[False, True])
    with pytest.raises(RuntimeError, match="input 1 is marked in no_grads, but it got a gradient"):
        check_backward(lambda x, scale: x * scale, (X, GGX), GY, no_grads=[False, True])


def test_a_function_that_returns_a_view():
    x = X.copy()
    np.testing.assert_allclose(numerical_grad(lambda: (x.T,), [x], [GY.T])[0], GY)
    check_backward(lambda x: x.T, x, GY.T)
    check_gradients(lambda x: (x, x[1:]), x, order=3)


def test_numerical_grad_gives_each_element_and_restores_the_inputs():
    a, b = X.copy()[:, ::2], np.array(2.0)
    ga, gb = numerical_grad(lambda: (np.sin(a) * b, a), (a, b), (GY[:, :2], None), eps=1e-5)
    np.testing.assert_allclose(ga, 2 * np.cos(a) * GY[:, :2])
    np.testing.assert_allclose(gb, (np.sin(a) * GY[:, :2]).sum())
    with pytest.raises(ZeroDivisionError):
        numerical_grad(lambda: 1 / 0, [a], [GY])
    np.testing.assert_array_equal(a, X[:, ::2])


def test_kinks_are_detected_on_request():
    check_backward(F.relu, np.array([0.5, -0.5]), np.ones(2), detect_nondifferentiable=True)
    with pytest.raises(NondifferentiableError):
        check_backward(F.relu, np.zeros(2), np.ones(2), detect_nondifferentiable=True)
    x = np.zeros(1)
    assert numerical_grad(lambda: (x * x,), [x], [np.ones(1)], detect_nondifferentiable=True)[0] == 0
    with pytest.raises(NondifferentiableError):
        numerical_grad(lambda: (abs(x),), [x], [np.ones(1)], detect_nondifferentiable=True)


def test_a_check_of_nothing_is_refused():
    with pytest.raises(ValueError, match="order must be at least 1, got 0"):
        check_gradients(F.tanh, X, order=0)
    with pytest.raises(ValueError, match="inputs must hold a floating array"):
        check_gradients(F.tanh, np.arange(3))


def test_chainers_checks_refuse_what_they_could_not_check():
    with pytest.raises(ValueError, match="x_data or params must hold a floating array"):
        check_backward(lambda x: x * x, np.arange(3), np.ones(3, int))
    with pytest.raises(ValueError, match="y_grad must have an array for each of the 1 outputs, got 2"):
        check_double_backward(F.tanh, X, (GY, GY), GGX)
    with pytest.raises(ValueError, match=r"params\[0\] must require a gradient"):
        check_backward(F.tanh, X, GY, minigrad.as_variable(X))


def test_tied_parameters_and_large_outputs_pass():
    W = minigrad.Parameter(X.copy())
    check_backward(lambda x: F.tanh(x * W) * W, X, GY, (W, W))
    check_gradients(lambda x: F.tanh(x) + 1e6, X)
