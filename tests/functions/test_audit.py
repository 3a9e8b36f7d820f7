"""A derivative of a user's backward is right, or is an error that names the op."""

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import FunctionNode, Variable, as_variable, grad
from minigrad.functional import hessian, hvp, jacobian, jvp, vjp
from minigrad.testing import assert_allclose

REFUSAL = "Custom: backward must compute with the Variables"


def custom(value, gradient, stores=lambda x: None):
    """An op of one input. `gradient` gets the node, the input, the output and the output's gradient."""

    class Custom(FunctionNode):
        def forward(self, inputs):
            self.retain_inputs((0,))
            self.retain_outputs((0,))
            self.kept = stores(inputs[0])
            return (value(as_variable(inputs[0])).array,)

        def backward(self, indexes, grads):
            return (gradient(self, *self.get_retained_inputs(), *self.get_retained_outputs(), grads[0]),)

    return lambda x: Custom().apply((x,))[0]


def written(gx, factor):
    gx.array *= factor
    return gx


def unrecorded(func, x):
    with minigrad.no_backprop_mode():
        return func(x)


# Backwards of exp.
ON_ARRAYS_OF_GRADIENTS = {
    "all": lambda self, x, y, gy: Variable(gy.array * y.array),
    "gradient": lambda self, x, y, gy: y * gy.array,
    "a hundredth": lambda self, x, y, gy: y * (gy * 0.99 + gy.array * 0.01),
    "one value": lambda self, x, y, gy: y * F.concat([gy[:-1], gy.array[-1:]], 0),
}
ON_ARRAYS_OF_INPUTS = {
    "output": lambda self, x, y, gy: gy * y.array,
    "output_data": lambda self, x, y, gy: gy * self.output_data[0],
    "input": lambda self, x, y, gy: gy * F.exp(x.array),
    "a hundredth": lambda self, x, y, gy: gy * (y * 0.99 + y.array * 0.01),
    "a number": lambda self, x, y, gy: gy * F.exp(x - x[0]) * float(y.array[0]),
    "in place": lambda self, x, y, gy: written(gy * 1, y.array),
    "unrecorded": lambda self, x, y, gy: gy * unrecorded(F.exp, x),
}
SECOND = {
    "double backward": lambda f, x: F.sum(
        grad([f(v := Variable(x)) ** 2], [v], enable_double_backprop=True)[0]
    ).backward(),
    "hvp": lambda f, x: hvp(lambda x: F.sum(f(x) ** 2), x, x),
    "hessian": lambda f, x: hessian(lambda x: F.sum(f(x) ** 2), x),
    "jvp of jvp": lambda f, x: jvp(lambda z: jvp(f, z, x)[1], x, x),
    "in forget": lambda f, x: hvp(lambda x: F.sum(F.forget(f, x) ** 2), x, x),
}
FORWARD = {
    "jvp": lambda f, x: jvp(f, x, x)[1],
    "jacobian": lambda f, x: jacobian(f, x, strategy="forward-mode"),
    "in forget": lambda f, x: jvp(lambda x: F.forget(f, x), x, x)[1],
}
X = np.array([0.3, -0.8, 1.1])


@pytest.mark.parametrize("way", [*SECOND.values(), *FORWARD.values()], ids=[*SECOND, *FORWARD])
@pytest.mark.parametrize("name", ON_ARRAYS_OF_GRADIENTS)
def test_a_backward_on_the_arrays_of_its_gradients(name, way, device):
    op, x = custom(F.exp, ON_ARRAYS_OF_GRADIENTS[name]), device.send(X)
    assert_allclose(vjp(op, x, x, create_graph=True)[1], np.exp(X) * X)
    with pytest.raises(ValueError, match=REFUSAL + ".* made of their arrays"):
        way(op, x)


@pytest.mark.parametrize("way", SECOND)
@pytest.mark.parametrize("name", ON_ARRAYS_OF_INPUTS)
def test_a_backward_on_the_arrays_of_its_inputs(name, way, device):
    with pytest.raises(ValueError, match=REFUSAL + ".* made of their arrays"):
        SECOND[way](custom(F.exp, ON_ARRAYS_OF_INPUTS[name]), device.send(X))


@pytest.mark.parametrize("way", FORWARD)
def test_forward_mode_needs_no_derivative_of_the_slope(way, device):
    op, x = custom(F.exp, ON_ARRAYS_OF_INPUTS["output"]), device.send(X)
    assert_allclose(FORWARD[way](op, x), FORWARD[way](F.exp, x), 1e-12, 0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("x", [0.0, [0, 0], [1, 1], [1e-4, 2e-4], [5, -3]])
@pytest.mark.parametrize("store", [lambda y: y, lambda y: [{"y": y}], lambda y: lambda: y])
def test_a_slope_that_forward_stored(dtype, x, store):
    def gradient(self, x, y, gy):
        kept = self.kept() if callable(self.kept) else self.kept
        return gy * (kept[0]["y"] if isinstance(kept, list) else kept)

    op = custom(F.exp, gradient, lambda x: store(np.exp(x)))
    with pytest.raises(ValueError, match=REFUSAL + ".* stored on self"):
        hessian(lambda x: F.sum(op(x)), np.array(x, dtype))


def test_a_stored_slope_with_nothing_retained_and_state_that_forward_updates():
    class Custom(FunctionNode):
        def __init__(self, count):
            self.count = count

        def forward(self, inputs):
            self.count += 1
            self.y = np.exp(inputs[0])
            return (self.y,)

        def backward(self, indexes, grads):
            return (grads[0] * self.y,)

    count = np.zeros(1)
    with pytest.raises(ValueError, match=REFUSAL):
        hessian(lambda x: F.sum(Custom(count).apply((x,))[0]), X)
    assert count == 1


def test_only_the_inputs_that_are_wanted_count():
    class Custom(FunctionNode):
        def forward(self, inputs):
            self.retain_inputs((0, 1))
            return (inputs[0] * inputs[1],)

        def backward(self, indexes, grads):
            x, w = self.get_retained_inputs()
            return grads[0] * w.array, grads[0] * x

    x, w = Variable(X), Variable(X + 1)
    (gx,) = grad([Custom().apply((x, w))[0] ** 2], [x], enable_double_backprop=True)
    assert_allclose(grad([gx], [x])[0], 2 * (X + 1) ** 2)
    with pytest.raises(ValueError, match=REFUSAL):
        grad([gx], [w])


def softmax(x):
    powers = F.exp(x - x.array.max())
    return powers / F.sum(powers)


# The op, its backward, and what its forward stores.
HARMLESS = {
    "no arrays": (F.exp, lambda self, x, y, gy: gy * y),
    "mask": (lambda x: F.relu(x) ** 2, lambda self, x, y, gy: gy * 2 * x * (x.array > 0)),
    "mask of the output": (F.relu, lambda self, x, y, gy: gy * (y.array > 0)),
    "where": (F.relu, lambda self, x, y, gy: F.where(x.array > 0, gy, gy * 0)),
    "two slopes": (F.leaky_relu, lambda self, x, y, gy: gy * x.xp.where(x.array > 0, 1.0, 0.2)),
    "sign": (abs, lambda self, x, y, gy: gy * x.xp.sign(x.array)),
    "stored mask": (F.relu, lambda self, x, y, gy: gy * self.kept, lambda x: (x > 0).astype(x.dtype)),
    "tie": (F.max, lambda self, x, y, gy: gy * (x.array == y.array)),
    "shift": (F.logsumexp, lambda self, x, y, gy: gy * softmax(x)),
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", HARMLESS)
def test_masks_and_other_harmless_uses_of_arrays(name, dtype, rng, device):
    x = rng.uniform(-1, 1, 500).astype(dtype)
    x[:50], x[-1] = 0, 1.5
    x, op = device.send(x), custom(*HARMLESS[name])

    def results(op):
        def second(z):
            return hvp(lambda z: F.sum(F.sin(op(z))), z, x)[1]

        return jvp(op, x, x)[1], second(x), vjp(second, x, x)[1]

    for actual, expected in zip(results(op), results(HARMLESS[name][0])):
        assert_allclose(actual, expected, *[50 * np.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_jumps_of_masks_that_are_summed(dtype, rng):
    class Capped(FunctionNode):
        def forward(self, inputs):
            self.retain_inputs((0, 1))
            return (np.minimum(*inputs),)

        def backward(self, indexes, grads):
            x, cap = self.get_retained_inputs()
            return grads[0] * (x.array < cap.array), F.sum(grads[0] * (x.array >= cap.array), 0)

    inputs = rng.uniform(0, 0.4, (1000, 300)).astype(dtype), np.full(300, 0.2, dtype)
    found, expected = (
        hvp(lambda *xs, op=op: F.sum(op(*xs) ** 2), inputs, inputs)[1]
        for op in (lambda *xs: Capped().apply(xs)[0], F.minimum)
    )
    assert_allclose(found[1], expected[1])


def test_a_surrogate_or_clipped_gradient_is_differentiated_as_written():
    through_sign = custom(lambda x: as_variable(np.sign(x.array)), lambda self, x, y, gy: gy * (1 - x * x))
    assert_allclose(hessian(lambda x: F.sum(through_sign(x)), X), np.diag(-2 * X))
    clipped = custom(lambda x: x * 1, lambda self, x, y, gy: F.clip(gy, -1, 1))
    assert_allclose(jacobian(lambda v: vjp(clipped, X, v)[1], X), np.diag([1, 1, 0]))


def test_an_op_that_refuses_the_points_nearby():
    def strict(slope):
        def gradient(self, x, y, gy):
            assert np.array_equal(x.array, X)
            return gy * slope(y)

        op = custom(F.exp, gradient)
        return hessian(lambda x: F.sum(op(x)), X)

    assert_allclose(strict(lambda y: y * 1), np.diag(np.exp(X)))
    with pytest.raises(ValueError, match=REFUSAL + ".*AssertionError"):
        strict(lambda y: y.array)


def test_a_random_mask_is_kept_and_the_programs_draws_are_not_moved():
    class Dropout(FunctionNode):
        def forward(self, inputs):
            self.mask = np.random.rand(*inputs[0].shape)
            return (inputs[0] * self.mask,)

        def backward(self, indexes, grads):
            return (grads[0] * self.mask,)

    *mask, following = np.random.RandomState(0).rand(4)
    found = hessian(lambda x: F.sum(Dropout().apply((x,))[0] ** 2), X)
    assert_allclose(found, np.diag(2 * np.square(mask)))
    assert np.random.rand() == following


@pytest.mark.parametrize("name", ["no arrays", "two slopes"])
def test_one_audit_serves_every_step(name, rng):
    value, gradient = HARMLESS[name]
    audited = []
    op = custom(value, lambda *given: audited.append(minigrad.config.in_recomputing) or gradient(*given))
    for step in range(3):
        audited.clear()
        hvp(lambda x: F.sum(op(x) ** 2), rng.normal(size=20), np.ones(20))
        assert any(audited) == (step == 0)


def test_passing_where_the_slope_is_flat_does_not_skip_later_checks():
    op = custom(F.elu, lambda self, x, y, gy: gy * np.exp(np.minimum(x.array, 0)))
    assert not hessian(lambda x: F.sum(op(x)), X + 2).array.any()
    with pytest.raises(ValueError, match=REFUSAL):
        hessian(lambda x: F.sum(op(x)), X)


@pytest.mark.parametrize("way", [*SECOND.values(), *FORWARD.values()], ids=[*SECOND, *FORWARD])
def test_a_function_on_arrays(way):
    class Twice(minigrad.Function):
        def forward(self, inputs):
            return (inputs[0] * 2,)

        def backward(self, inputs, grads):
            return (grads[0] * 2,)

    with pytest.raises(RuntimeError, match="Twice cannot be differentiated twice"):
        way(lambda x: Twice()(x), X)


@pytest.mark.parametrize(
    ("value", "slope", "x"),
    [
        (lambda x: x + 1e-3 * x * x, lambda x, gy: gy * (1 + 2e-3 * x.array), X),
        (lambda x: F.sin(1e5 * x), lambda x, gy: gy * 1e5 * F.cos(1e5 * x.array), X),
        (lambda x: F.tanh(1e3 * x), lambda x, gy: gy * 1e3 * (1 - F.tanh(1e3 * x.array) ** 2), X / 1e4),
        (lambda x: x**5, lambda x, gy: gy * 5 * x**3 * x.array, X / 1e4),
    ],
    ids=["tiny", "fast", "sharp", "near zero"],
)
def test_a_slope_that_coarse_steps_miss(value, slope, x, device):
    op = custom(value, lambda self, x, y, gy: slope(x, gy))
    with pytest.raises(ValueError, match=REFUSAL):
        hessian(lambda x: F.sum(op(x)), device.send(x.astype("f")))


def test_a_slope_that_forward_stored_in_a_context_object():
    class Context:
        pass

    class Custom(FunctionNode):
        def __init__(self, ctx):
            self.ctx = ctx

        def forward(self, inputs):
            self.ctx.y = np.exp(inputs[0])
            return (self.ctx.y,)

        def backward(self, indexes, grads):
            return (grads[0] * self.ctx.y,)

    ctx = Context()
    with pytest.raises(ValueError, match=REFUSAL):
        hessian(lambda x: F.sum(Custom(ctx).apply((x,))[0]), X)
    assert_allclose(ctx.y, np.exp(X), 0, 0)
