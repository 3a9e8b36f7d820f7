"""Corners in which Chainer 7.8.1 was run, and gave what is asserted here."""

import copy
import io
import pickle

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable
from minigrad.serializers import load_npz, save_npz

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("first", range(3))
def test_sharing_copies_of_a_lazy_link_share_its_weights(first):
    a = L.Linear(2)
    b = a.copy()
    links = [a, b, b.copy()]
    apart = [a.copy("copy"), a.copy("init"), copy.deepcopy(b), pickle.loads(pickle.dumps(b))]
    y = links[first](X)
    F.sum(y).backward()
    assert all(link.W.array is a.W.array and (link(X).array == y.array).all() for link in links)
    assert [link.W.grad is not None for link in links] == [i == first for i in range(3)]
    assert all(link.W.array is None for link in apart)


def test_repeated_lazy_layers_share_also_what_is_loaded():
    layers, loaded = (L.Linear(4).repeat(2, "share") for _ in range(2))
    layers(X)
    save_npz(file := io.BytesIO(), layers)
    load_npz(file, loaded)
    assert layers[0].W.array is layers[1].W.array and loaded[0].W.array is loaded[1].W.array
    assert (loaded(X).array == layers(X).array).all()


def test_group_norm_of_rows():
    y = L.GroupNormalization(2)(X)
    np.testing.assert_allclose(y.array, np.tile([-1, 1], (3, 2)) * 0.5 / np.sqrt(0.25 + 1e-5), rtol=1e-6)


def test_a_lazy_group_norm_has_the_dtype_of_its_making():
    with minigrad.using_config("dtype", np.float64):
        link = L.GroupNormalization(2)
    link(X.astype(np.float64))
    assert link.gamma.dtype == link.beta.dtype == np.float64


def test_retain_grad_reaches_an_input_that_is_no_leaf():
    x = Variable(X)
    h = x * 2
    minigrad.grad([3 * h], [h, x], [X], retain_grad=True)
    assert (h.grad == 3 * X).all() and x.grad is None


def test_zerograds_waits_for_the_shape():
    zeroed, cleared = L.Linear(2), L.Linear(2)
    for link in (zeroed, cleared):
        link.zerograds()
    cleared.cleargrads()
    zeroed(X), cleared(X)
    assert zeroed.W.grad.tolist() == [[0] * 4] * 2 and cleared.W.grad is None


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("keep_outputs", [False, True])
def test_none_passes_through_a_node(debug, keep_outputs, device):
    class Square(minigrad.FunctionNode):
        def forward(self, inputs):
            assert inputs[0] is None
            self.retain_inputs((0, 1))
            self.retain_outputs((0, 1))
            return None, inputs[1] ** 2

        def backward(self, indexes, grads):
            (no_x, x), (no_y, y) = self.get_retained_inputs(), self.get_retained_outputs()
            assert no_x is no_y is grads[0] is None and y.shape == x.shape
            return None, 2 * x * grads[1]

    x = Variable(device.send(X))
    with minigrad.using_config("debug", debug):
        outputs = Square().apply(Square().apply((None, x)))
        assert outputs[0].array is None
        outputs = outputs if keep_outputs else outputs[1:]
        F.sum(outputs[-1]).backward()
    assert (minigrad.cuda.to_cpu(x.grad) == 4 * X**3).all()
    with pytest.raises(ValueError, match="hold an array"):
        Square().apply((None, minigrad.Parameter()))


@pytest.mark.parametrize("container", [minigrad.ChainList, minigrad.Sequential])
def test_a_list_refuses_a_link_in_its_scope(container):
    links = container()
    with links.init_scope(), pytest.raises(TypeError, match="fc must be added with append"):
        links.scale = minigrad.Parameter(1, 1)
        links.fc = L.Linear(2)
    assert [path for path, _ in links.namedparams()] == ["/scale"]
