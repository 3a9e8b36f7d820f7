"""Graphs are freed by reference counting alone, and hold only what their ops ask for."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_chain_of_100_000_ops(no_collector):
    x = Variable(np.zeros(1))
    y = F.tanh(x)
    first = weakref.ref(y.creator)
    for _ in range(100_000):
        y = -y
    y.backward()
    assert x.grad.item() == 1
    del y
    assert first() is None


def test_an_activation_that_no_op_keeps_is_freed_during_the_forward(no_collector):
    h = Variable(np.ones(3)) * 2
    array = weakref.ref(h.array)
    y = F.relu(h + 1)
    del h
    assert array() is None and y.creator is not None


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.cpu_only
def test_training_without_the_collector_stays_flat(double, rng, implementation, no_collector, request):
    model = minigrad.ChainList(
        L.Convolution2D(4, 4, 3), L.BatchNormalization(4), L.Deconvolution2D(4, 4, 2, 2)
    )
    optimizer = minigrad.optimizers.Adam().setup(model)
    data = rng.standard_normal((2, 4, 12, 12), np.float32)

    def loss():
        x = Variable(data.copy())
        h = F.tanh(model[2](model[1](model[0](x))))
        y = F.sum(F.roi_average_align_2d(h, np.array([[1, 1, 9, 9]]), np.array([1]), 2, 1) ** 2)
        return F.norm(minigrad.grad([y], [x], enable_double_backprop=True)[0]) if double else y

    def arrays_held_after(steps):
        for _ in range(steps):
            model.cleargrads()
            loss().backward(enable_double_backprop=double)
            optimizer.update()
        only_numpy = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([only_numpy]).traces)

    # One step first, since compiling is slow while it is traced.
    loss().backward(enable_double_backprop=double)
    optimizer.update()
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    assert -arrays_held_after(2) + arrays_held_after(6) < data.nbytes


@pytest.mark.parametrize("kernels", ["numpy", "numba"])
def test_convolution_never_runs_im2col_on_a_whole_map(kernels, monkeypatch):
    monkeypatch.setattr(minigrad.backends.threads, "pool", minigrad.backends.threads.Pool(2))
    x, W = Variable(np.ones((1, 8, 400, 400), np.float32)), Variable(np.ones((8, 8, 7, 7), np.float32))
    with minigrad.using_config("cpu_kernels", kernels):
        F.sum(F.convolution_2d(x[:, :, :20], W)).backward()
        tracemalloc.start()
        F.sum(F.convolution_2d(x, W)).backward()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 8 * x.array.nbytes  # The im2col matrix would be 49 times x.
