"""Arrays, Variables, links, optimizers and files, between the host and a GPU."""

import copy
import pickle

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Parameter, Variable, cuda, grad, initializers
from minigrad.optimizers import Adam
from minigrad.serializers import load_npz
from minigrad.testing import assert_allclose

from ..links.test_links import Tied
from ..op_table.row import normal
from ..serializers.test_serializers import contents, saved

CPU = minigrad.get_device("cpu")


def places(model):
    """The devices of all the arrays that a Tied holds."""
    arrays = [model.bn.avg_mean, model.bn.avg_var]
    for param in model.params():
        arrays += [param.array, param.grad, *(param.update_rule.state.values() if param.update_rule else [])]
    return {Variable(array).device for array in arrays if array is not None}


def test_spellings_of_a_gpu(gpu):
    cupy, n = gpu.xp, gpu.id
    for spec in (f"cuda:{n}", f"@cupy:{n}", n, str(n), (cupy, n), cupy.cuda.Device(n)):
        assert minigrad.get_device(spec) == gpu
    assert (str(gpu), gpu.name, cuda.available) == (f"cuda:{n}", f"@cupy:{n}", True)
    with minigrad.using_device(gpu):
        assert minigrad.get_device("cuda") == Variable(cuda.to_gpu(np.ones(1))).device == gpu
    with pytest.raises(ValueError, match=r"the GPU must be one that is visible \(cuda:0.*got 'cuda:99'"):
        minigrad.get_device("cuda:99")


def test_arrays_go_and_come_back(gpu):
    host = normal(3, 4)[::-1, ::2]
    sent, nothing = cuda.to_gpu([host, None], gpu)
    assert isinstance(sent, gpu.xp.ndarray) and nothing is None and gpu.send(sent) is sent
    assert cuda.get_array_module(host, Variable(sent)) is gpu.xp
    np.testing.assert_array_equal(cuda.to_cpu(sent), host)


def test_from_one_gpu_to_another(gpu, machine):
    x, other = Variable(gpu.send(normal(2, 3)).T), Variable(cuda.to_gpu(normal(3, 2), 0))
    with pytest.raises(ValueError, match=r"add: the right operand must be on cuda:1.*got an array on cuda:0"):
        x + other
    x.to_gpu(0)
    assert_allclose(x + other, normal(2, 3).T + normal(3, 2))


def test_a_variable_takes_its_gradient_along(gpu):
    x = Variable(np.array([1.0, 2]), grad=np.array([10.0, 10]), name="x")
    x.to_gpu(gpu)
    F.sum(x * x).backward()
    assert (x.device, x.xp, x.grad_var.device, repr(x)) == (gpu, gpu.xp, gpu, "variable x([1., 2.])")
    with pytest.raises(ValueError, match=f"Variable: grad must be on {gpu}.*on cpu"):
        x.grad = np.ones(2)
    with pytest.raises(ValueError, match=rf"grad: grad_outputs\[0\] must be on {gpu}.*on cpu"):
        grad([x * 2], [x], [np.ones(2)])
    x.to_cpu()
    assert type(x.grad) is np.ndarray and x.grad.tolist() == [12, 14]


def test_a_backward_crosses_a_move(gpu):
    x = Variable(gpu.send(np.array([1.0, 2])))
    y = x * x
    y.to_cpu()
    F.sum(y * y).backward(retain_grad=True)
    assert (y.grad.tolist(), type(y.grad), x.grad.tolist(), x.grad_var.device) == (
        [2, 8],
        np.ndarray,
        [4, 32],
        gpu,
    )


def test_a_node_of_your_own_is_checked_and_runs_on_its_inputs_device(gpu):
    class Product(minigrad.FunctionNode):
        def forward_gpu(self, inputs):
            return (gpu.xp.ElementwiseKernel("T a, T b", "T y", "y = a * b", "product")(*inputs),)

    a = gpu.send(np.array([2.0, 3]))
    assert Product().apply((a, a))[0].array.tolist() == [4, 9]
    with pytest.raises(ValueError, match=f"Product: input 1 must be on {gpu}, as input 0 is.*on cpu"):
        Product().apply((a, np.ones(2)))


def test_training_goes_on_across_moves_as_if_there_were_none(gpu):
    def trained(*devices):
        np.random.seed(0)
        with minigrad.using_config("dtype", np.float64):
            model = Tied()
            optimizer = Adam(alpha=0.1, eps=1e-3).setup(model)
            for step, device in enumerate(devices):
                assert model.to_device(device) is model
                assert (places(model), model.layers[0].xp, model.late.W.device) == (
                    {device},
                    device.xp,
                    device,
                )
                optimizer.update(model, device.send(normal(4, 3)), late=step > 0)
        assert model.layers[0].W is model.layers[1].W
        return [*model.params(), model.bn.avg_var]

    for moved, still in zip(trained(CPU, gpu, gpu, CPU), trained(*[CPU] * 4), strict=True):
        assert_allclose(moved, still, 1e-10, 0)


@pytest.mark.parametrize("to_gpu", [True, False])
def test_files_do_not_depend_on_the_device(to_gpu, gpu):
    source, target = (CPU, gpu) if to_gpu else (gpu, CPU)
    model, fresh = Tied().to_device(source), Tied().to_device(target)
    fresh.bn = L.BatchNormalization().to_device(target)
    for link in (model, fresh):
        link.add_persistent("names", np.array(["a", "b"]))
    optimizer, resumed = Adam().setup(model.to_device(source)), Adam().setup(fresh)
    optimizer.update(model, source.send(normal(4, 3)), late=True)
    load_npz(saved(model), fresh)
    load_npz(saved(optimizer), resumed)
    assert (contents(fresh), contents(resumed), places(fresh)) == (
        contents(model),
        contents(optimizer),
        {target},
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: m.copy(), lambda m: m.copy("init")])
def test_a_copy_stays_on_its_device(duplicate, gpu):
    twin = duplicate(Tied().to_gpu(gpu))
    twin(gpu.send(normal(4, 3)), late=True).backward()
    assert (twin.device, places(twin)) == (gpu, {gpu})


def test_a_pickle_opens_on_the_current_gpu(gpu):
    data = pickle.dumps(Tied().to_gpu(gpu))
    with minigrad.using_device(gpu):
        assert places(pickle.loads(data)) == {gpu}


def test_initializers_take_and_fill_gpu_arrays(gpu):
    values = gpu.send(normal(3, 2)).T
    param = Parameter(values)
    assert param.device == gpu and param.array.flags.c_contiguous
    assert_allclose(L.Linear(3, 2, initialW=values).W, normal(3, 2).T)
    initializers.Normal(rng=np.random.default_rng(1))(param.array)
    assert_allclose(param, np.random.default_rng(1).normal(0, 0.05, (2, 3)))


@pytest.mark.parametrize(
    "index", [[3], np.s_[:, np.array([0, -5])], np.s_[None, ..., [[4]]], (normal(3) > 0, [4])]
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_an_index_out_of_range_does_not_wrap_around(index, on_gpu, gpu):
    parts = index if isinstance(index, tuple) else (index,)
    if on_gpu:
        parts = tuple(gpu.send(np.array(p)) if isinstance(p, list | np.ndarray) else p for p in parts)
    with pytest.raises(IndexError, match=r"get_item: .* \(3, 4\), got: index -?\d is out of bounds"):
        Variable(gpu.send(normal(3, 4)))[parts]


def test_an_index_on_a_gpu_into_a_host_array(gpu):
    with pytest.raises(ValueError, match=f"get_item: slices must be on cpu.*{gpu}"):
        Variable(np.ones(2))[gpu.send(np.array([0]))]


def test_debug_mode_finds_nan(gpu):
    with minigrad.using_config("debug", True), pytest.raises(RuntimeError, match="Log produced NaN"):
        F.log(gpu.send(np.array([1.0, -1])))
