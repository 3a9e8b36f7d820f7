import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Parameter
from minigrad.cuda import to_cpu
from minigrad.optimizers import SGD, Adam, MomentumSGD
from minigrad.testing import assert_allclose

from .op_table.row import normal
from .test_links import Tied
from .transfer import send_with_strides


def holder(array):
    link = minigrad.Link()
    with link.init_scope():
        link.w = Parameter(array)
    return link


def sgd(w, gradients, rates):
    return w - sum(rate * g for g, rate in zip(gradients, rates))


def momentum(w, gradients, rates):
    v = 0
    for g, rate in zip(gradients, rates):
        v = 0.8 * v - rate * g
        w = w + v
    return w


def adam(w, gradients, rates):
    m = v = 0
    for t, (g, alpha) in enumerate(zip(gradients, rates), 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        w = w - 0.5 * (alpha * np.sqrt(1 - 0.9**t) / (1 - 0.8**t) * m / (np.sqrt(v) + 0.01) + 0.02 * w)
    return w


METHODS = [
    (SGD, "lr", sgd),
    (lambda: MomentumSGD(momentum=0.8), "lr", momentum),
    (lambda: Adam(beta1=0.8, beta2=0.9, eps=0.01, eta=0.5, weight_decay_rate=0.02), "alpha", adam),
]


@pytest.mark.parametrize(("make", "rate_name", "reference"), METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("float32", 1e-6), ("float64", 1e-14)])
@pytest.mark.parametrize("shape", [(), (9, 11)])
def test_updates_follow_their_formulas(
    make, rate_name, reference, dtype, tolerance, shape, implementation, device
):
    start, rates = normal(*shape).astype(dtype), [0.1, 0.3, 0.2, 0.1]
    gradients = [
        normal(*shape, salt=1).astype(dtype),
        None,
        *(normal(*shape, salt=i).astype(dtype) for i in (2, 3)),
    ]
    link = holder(start)
    link.w.array = array = send_with_strides(start.copy(order="F"), device)
    optimizer = make().setup(link)
    for gradient, rate in zip(gradients, rates):
        link.w.grad = device.send(gradient)
        setattr(optimizer, rate_name, rate)
        optimizer.update()
    expected = reference(start.astype(float), [0 if g is None else g.astype(float) for g in gradients], rates)
    assert link.w.array is array and optimizer.t == 4
    assert_allclose(array, expected, tolerance, 0)


@pytest.mark.parametrize("make", [method[0] for method in METHODS])
def test_numba_and_numpy_are_bit_equal(make):
    results = []
    for kernels in ("numpy", "numba"):
        link = holder(normal(400_000).astype(np.float32))
        optimizer = make().setup(link)
        with minigrad.using_config("cpu_kernels", kernels):
            for _ in range(3):
                optimizer.update(lambda w: F.sum(w**3), link.w)
        results.append(link.w.array)
    np.testing.assert_array_equal(*results)


def test_adam_moves_float16_weights_with_tiny_gradients(implementation, device):
    link = holder(device.send(np.zeros(1, np.float16)))
    link.w.grad = device.send(np.array([1e-4], np.float16))
    Adam().setup(link).update()
    assert_allclose(link.w, -1e-3, 1e-5, 0)


def test_tied_weights_are_updated_once_and_a_late_link_starts_at_its_own_first_step(device):
    model, x = Tied().to_device(device), device.send(normal(4, 3))
    W, optimizer = model.layers[0].W, Adam(eps=1e-20).setup(model)
    before = to_cpu(W.array).copy()
    optimizer.update(model, x)
    assert_allclose(
        abs(to_cpu(W.array) - before), 1e-3, 1e-6, 0
    )  # Adam's first step is alpha in every element.
    optimizer.update(model, x)
    model(x, late=True)
    before = to_cpu(model.late.W.array).copy()
    optimizer.update(model, x, late=True)
    assert_allclose(abs(to_cpu(model.late.W.array) - before), 1e-3, 1e-6, 0)
    assert (W.update_rule.t, model.late.W.update_rule.t) == (3, 1)


def test_a_disabled_parameter_stays_and_a_loss_scale_is_divided_out(device):
    link = holder(np.ones(1)).to_device(device)
    optimizer = SGD(0.25).setup(link)
    (link.w * link.w).backward(loss_scale=128)
    link.w.update_rule.enabled = False
    optimizer.update()
    assert (link.w.item(), link.w.grad.item()) == (1, 256)
    link.w.update_rule.enabled = True
    optimizer.update()
    assert link.w.item() == 0.5


def test_bad_use_changes_nothing():
    model = Tied()
    with pytest.raises(RuntimeError, match=r"call setup\(link\) first"):
        SGD().update()
    with pytest.raises(ValueError, match=r"Adam: beta2 must be in \[0, 1\), got 1"):
        Adam(beta2=1)
    with pytest.raises(TypeError, match="SGD: link must be a Link, got generator"):
        SGD().setup(model.params())
    optimizer = MomentumSGD().setup(model)
    optimizer.lr = float("nan")
    with pytest.raises(ValueError, match="MomentumSGD: lr must be finite"):
        optimizer.update(model, normal(4, 3))
    optimizer.lr, model.layers[0].b.array.flags.writeable = 1, False
    with pytest.raises(ValueError, match="/layers/0/b must be writable"):
        optimizer.update(model, normal(4, 3))
    assert (optimizer.t, model.bn.gamma.array.tolist()) == (0, [1, 1, 1])


def test_a_loss_scale_survives_clipping_and_accumulation():
    link = holder(np.ones(1))
    optimizer = SGD(np.array(0.125)).setup(link)
    (link.w * 2).backward(loss_scale=128)
    link.w.grad = link.w.grad.clip(-1000, 1000)
    optimizer.update()
    assert link.w.item() == 0.75
    (link.w * 2).backward()  # Adds to the scaled gradient.
    optimizer.update()
    assert link.w.item() == 0.25
