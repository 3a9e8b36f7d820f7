"""Each method of convolution on a GPU, against the CPU's. On the simulator, NumPy plays cuDNN."""

import threading

import pytest

import minigrad
import minigrad.functions as F
from minigrad.backends import blocks
from minigrad.testing import assert_allclose, assert_cpu_gpu_equal

from .. import simulator
from ..op_table.row import normal
from ..simulator.cudnn import Library
from ..transfer import through

# TF32 and float16 both have 10 bits, and a second derivative rounds several times.
TEN_BITS = 1e-2


@pytest.fixture
def cudnn_calls(gpu, monkeypatch):
    """The names of cuDNN's convolutions, as they are called. TF32 is on."""
    from minigrad.functions.convolution import cudnn

    if gpu.xp is simulator.cupy:
        monkeypatch.setattr(cudnn, "library", lambda library=Library(): library)  # noqa: B008
    elif cudnn.library() is None:
        pytest.skip("needs cuDNN 9")
    calls, run = [], cudnn.Plan._run
    monkeypatch.setattr(
        cudnn.Plan, "_run", lambda plan, call, *arrays: calls.append(call) or run(plan, call, *arrays)
    )
    monkeypatch.setattr(cudnn, "TF32", True)
    monkeypatch.setattr(cudnn, "_handles", threading.local())
    cudnn._plan.cache_clear()
    return calls


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((2, 8, 9, 7), (16, 8, 3, 3), {"pad": 1}),
        ((3, 3, 12, 11), (5, 3, 4, 3), {"stride": (2, 3), "pad": (1, 2)}),
        ((2, 16, 9, 9), (8, 8, 3, 2), {"groups": 2, "dilate": 2}),
        ((2, 8, 8, 8), (8, 8, 1, 1), {"stride": 2}),
        ((2, 8, 13), (8, 8, 3), {"pad": 2, "stride": 2}),
        ((1, 8, 5, 6, 4), (8, 8, 2, 3, 3), {"pad": 1}),
    ],
)
def test_cudnn_to_second_order(x, W, options, dtype, cudnn_calls, gpu):
    inputs = [(normal(*shape) / 4).astype(dtype) for shape in (x, W, W[:1])]
    assert_cpu_gpu_equal(
        lambda *inputs: F.convolution_nd(*inputs, **options), inputs, 2, device=gpu, rtol=TEN_BITS
    )
    assert set(cudnn_calls) == {"Forward", "BackwardData", "BackwardFilter"}


@pytest.mark.parametrize(
    ("options", "dtype", "use_cudnn"),
    [
        ({"pad": [(0, 1), (1, 1)]}, "float32", "auto"),
        ({"stride": 2, "cover_all": True}, "float32", "auto"),
        ({"pad": 3}, "float32", "auto"),
        ({}, "float64", "auto"),
        ({}, "float32", "never"),
    ],
)
def test_what_cudnn_does_not_serve(options, dtype, use_cudnn, cudnn_calls, gpu):
    inputs = [normal(2, 8, 6, 6).astype(dtype), normal(8, 8, 3, 3).astype(dtype)]
    with minigrad.using_config("use_cudnn", use_cudnn):
        assert_cpu_gpu_equal(lambda x, W: F.convolution_2d(x, W, **options), inputs, device=gpu)
    assert not cudnn_calls


def test_cudnn_keeps_to_the_workspace(cudnn_calls, gpu, machine, monkeypatch):
    monkeypatch.setattr(blocks, "WORKSPACE", 1000)
    assert_cpu_gpu_equal(
        F.convolution_2d, [normal(2, 8, 6, 6).astype("f"), normal(8, 8, 3, 3).astype("f")], device=gpu
    )
    assert not cudnn_calls


def test_tf32_is_off_by_default(gpu):
    x, W = normal(4, 64, 24, 24).astype("f"), normal(64, 64, 3, 3).astype("f")
    assert_allclose(through(gpu, F.convolution_2d)(x, W), F.convolution_2d(x.astype(float), W), 3e-4, 0)


def test_cudnns_rounding_stays_with_the_outputs_that_read_a_value(cudnn_calls, gpu):
    x, W = normal(4, 64, 24, 24).astype("f"), normal(64, 64, 3, 3).astype("f")
    x[:, :, 12:], x[0, 0, 0, 0] = 0, -1e9
    y, expected = through(gpu, F.convolution_2d)(x, W).array, F.convolution_2d(x.astype(float), W).array
    assert cudnn_calls and not y[:, :, 12:].any()
    assert_allclose(y[:, :, 1:], expected[:, :, 1:].astype("f"), 0.15, 0)  # The sums are about 24.


@pytest.mark.parametrize(("channels", "multiplier"), [(8, 1), (6, 1), (4, 3)])
@pytest.mark.parametrize(
    "options", [{"pad": 3}, {"stride": (2, 3), "dilate": 2, "pad": 4, "cover_all": True}]
)
def test_a_depthwise_convolution_of_many_runs(channels, multiplier, options, gpu):
    inputs = [normal(3, channels, 17, 12), normal(channels * multiplier, 1, 7, 5)]
    assert_cpu_gpu_equal(
        lambda x, W: F.convolution_2d(x, W, groups=channels, **options), inputs, 2, device=gpu
    )


def test_a_depthwise_convolution_needs_no_product(gpu, machine):
    through(gpu, F.convolution_2d)(normal(2, 8, 6, 6), normal(8, 1, 3, 3), groups=8)
    assert (machine.launches["depthwise_forward"], machine.launches["cupy.matmul"]) == (1, 0)
