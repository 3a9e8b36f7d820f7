"""The methods of Link, Chain, ChainList and Sequential. test_programs.py compares more with Chainer."""

import copy
import functools
import pickle

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Chain, ChainList, Link, Sequential, Variable
from minigrad.testing import assert_allclose

from ..op_table.row import normal
from .test_links import Tied

X = normal(4, 3).astype(np.float32)


def values(link):
    return {
        key: copy.deepcopy(minigrad.cuda.to_cpu(field.value)) for key, field in link._state_fields().items()
    }


def test_copyparams_crosses_devices_fills_lazy_shapes_and_shares_nothing(device):
    source, target = Tied(), Tied().to_device(device)
    source(X, late=True)
    source.bn.N = 3
    target.copyparams(source, copy_persistent=False)
    assert_allclose(target.bn.avg_mean, np.zeros(3), 0, 0)
    target.copyparams(source)
    expected = values(source)
    source.bn.avg_mean += 1
    source.late.W.array += 1
    np.testing.assert_equal(values(target), expected)
    assert target.late.W.device == device


@pytest.mark.parametrize(
    ("last", "pattern"),
    [
        (lambda: L.Linear(3, 1), r"copyparams: /1/W must have shape \(2, 3\), got \(1, 3\)"),
        (lambda: L.Linear(3, 2, nobias=True), "copyparams: link must have /1/b"),
    ],
)
def test_a_copyparams_that_fails_changes_nothing(last, pattern):
    target = ChainList(L.Linear(2, 2), L.Linear(3, 2))
    before = values(target)
    with pytest.raises(ValueError, match=pattern):
        target.copyparams(ChainList(L.Linear(2, 2), last()))
    np.testing.assert_equal(values(target), before)


def test_addgrads_adds_a_tied_gradient_once_and_zerograds_leaves_zeros(device):
    source, target = Tied(), Tied().to_device(device)
    source(X).backward()
    target.addgrads(source)
    assert target.layers[0].W.grad is not source.layers[0].W.grad
    target.addgrads(source)
    assert_allclose(target.layers[0].W.grad, 2 * source.layers[0].W.grad, 0, 0)
    assert target.late.b.grad is None
    target.zerograds()
    for param in target.params(include_uninit=False):
        assert_allclose(param.grad, np.zeros(param.shape), 0, 0)


def test_disable_update():
    model = Sequential(L.Linear(3, 2), L.Linear(2, 1))
    optimizer, before = minigrad.optimizers.SGD().setup(model), values(model)
    model[0].disable_update()
    assert (model.update_enabled, model[0].update_enabled) == (True, False)
    optimizer.update(lambda: F.sum(model(X)))
    assert [key for key, value in values(model).items() if (value != before[key]).any()] == ["1/W", "1/b"]
    for twin in (model.copy(), model.copy("copy"), pickle.loads(pickle.dumps(model))):
        assert [layer.update_enabled for layer in twin] == [False, True]
    model.enable_update()
    assert model[0].update_enabled


def test_counting_warns_of_parameters_without_a_shape():
    with pytest.warns(UserWarning, match="leaves out /fc/W"):
        assert Chain(fc=L.Linear(2)).count_params() == 2


def test_registering_parameters_and_persistent_values():
    link = Link()
    assert not link.within_init_scope
    with link.init_scope():
        assert link.within_init_scope
    link.add_param("W", (1, 2))
    link.count = 3
    link.register_persistent("count")
    np.testing.assert_equal(values(link), {"W": [[np.nan] * 2], "count": 3})
    for call in (lambda: link.add_param("W"), lambda: Chain(a=link).add_link("a", link)):
        with pytest.raises(ValueError, match="name must be a new attribute"):
            call()
    with pytest.raises(ValueError, match="name must be an attribute, got 'u'"):
        link.register_persistent("u")


def test_a_chain_list_is_a_list():
    a, b, c, d = (L.Linear(1, n) for n in (1, 2, 3, 4))
    links = ChainList(a, b)
    links.insert(-2, c)
    links += [d]
    assert [link.name for link in (c, a, b, d)] == ["0", "1", "2", "3"]
    del links[1]
    links[:2] = [b, a]
    assert links.pop() is d and c not in links
    assert [(path, link.name) for path, link in links.namedlinks(True)] == [("/0", "0"), ("/1", "1")]
    assert list(links) == [b, a]
    with pytest.raises(TypeError, match="a child must be a Link, got function"):
        links[0] = F.relu


def test_a_sequential_is_a_list_of_links_and_functions():
    first, second = L.Linear(1, 1, initialW=2), L.Linear(1, 1, initialW=-3)
    model, x = Sequential(first, F.relu) + Sequential(second), np.ones((1, 1), np.float32)
    assert (len(model), model(x).item(), model.count_by_layer_type("Linear")) == (3, -6, 2)
    model.reverse()
    assert list(model) == [second, F.relu, first] and model(x).item() == 0
    model[-2] = F.absolute
    assert model(x).item() == 6
    model.remove_by_layer_type("Linear")
    assert list(model) == [F.absolute] and not list(model.params())
    model.clear()
    with pytest.raises(RuntimeError, match="no layers"):
        model(x)
    with pytest.raises(TypeError, match="a layer must be a link or a function, got int"):
        model.append(3)


@pytest.mark.parametrize(
    "duplicate",
    [Link.copy, copy.deepcopy, lambda m: m.substitute({}), lambda m: pickle.loads(pickle.dumps(m))],
)
def test_a_copy_of_a_sequential_calls_its_own_layers(duplicate):
    model = Sequential(L.Linear(3, 3), functools.partial(F.leaky_relu, slope=0.5), L.Linear(3, 2), F.tanh)
    twin = duplicate(model)
    assert_allclose(twin(X), model(X), 0, 0)
    assert list(twin.children()) == [twin[0], twin[2]] and twin[0] is not model[0]
    twin.pop()
    assert len(model) == 4


def test_printing_a_sequential_and_lazy_links():
    model = Sequential(
        Chain(bn=L.BatchNormalization(use_beta=False), ln=L.LayerNormalization()), F.relu, L.EmbedID(3, 2)
    )
    assert str(model).splitlines() == [
        "Sequential(",
        "  (0): Chain(",
        "    (bn): BatchNormalization(size=None, decay=0.9, eps=2e-05, dtype=float32, use_gamma=True, "
        "use_beta=False),",
        "    (ln): LayerNormalization(size=None, eps=1e-06),",
        "  ),",
        "  (1): relu,",
        "  (2): EmbedID(in_size=3, out_size=2),",
        ")",
    ]


def test_batch_norm_counts_a_recomputed_batch_once():
    plain, recomputed = L.BatchNormalization(3), L.BatchNormalization(3)
    F.sum(plain(X, finetune=True) ** 3).backward()
    F.sum(F.forget(lambda x: recomputed(x, finetune=True), Variable(X)) ** 3).backward()
    np.testing.assert_equal(values(recomputed), values(plain))
    assert_allclose(recomputed.gamma.grad, plain.gamma.grad)


@pytest.mark.parametrize("key", [0, -1, "t"])
def test_a_classifier_finds_its_labels(key, device):
    model = L.Classifier(F.identity, label_key=key)
    x, t = device.send((np.log(np.float32([[1, 3], [1, 1e-9]])), np.int32([1, 0])))
    loss = model(x, t=t) if key == "t" else model(*([x, t] if key else [t, x]))
    assert (loss.item(), model.accuracy.item()) == pytest.approx((-np.log(0.75) / 2, 1))
    with pytest.raises(ValueError, match="Classifier: the arguments must hold the labels"):
        model()


def test_scale_and_bias_take_a_second_input_where_they_have_no_shape():
    y = L.Scale(1, bias_term=True, bias_shape=3)(X, X[0])
    assert_allclose(L.Bias(0)(y, X[:, 0]), X * X[0] + X[:, :1])
    with pytest.raises(ValueError, match="Bias: the number of inputs must be 1, got 2"):
        L.Bias(1, 3)(X, X[0])


@pytest.mark.parametrize("name", ["forward", "__call__"])
def test_a_mixin_may_bring_the_forward(name):
    mixin = type("Mixin", (), {name: lambda self, x: 2 * x})
    assert type("Model", (Chain, mixin), {})()(3) == 6
    with pytest.raises(NotImplementedError, match="Chain defines no forward"):
        Chain()(3)
