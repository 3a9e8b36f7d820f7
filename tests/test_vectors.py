"""Replays outputs and gradients that Chainer and Paddle gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable
from minigrad.testing import assert_allclose

from .transfer import through

FOLDER = Path(__file__).parent / "vectors"


def five_column_align(x, rois, outh, outw, spatial_scale, sampling_ratio):
    boxes = F.get_item(rois, np.s_[:, [2, 1, 4, 3]])
    return F.roi_average_align_2d(x, boxes, rois[:, 0], (outh, outw), spatial_scale, sampling_ratio or None)


def channels_first(op):
    def adapted(x, data_format="NCHW", **arguments):
        if data_format[1] == "C":
            return op(x, **arguments)
        return op(x.transpose(0, -1, *range(1, x.ndim - 1)), **arguments).transpose(0, *range(2, x.ndim), 1)

    return adapted


def paddle_deconvolution(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1, output_size=None
):
    size, stride, ksize = np.array(x.shape[2:]), np.broadcast_to(stride, 2), np.array(weight.shape[2:])
    if padding == "SAME":
        # Paddle applies the forward convolution's rule to the input, and drops the dilation.
        total, dilation = np.maximum((-(-size // stride) - 1) * stride + ksize - size, 0), 1
        padding = [(n // 2, n - n // 2) for n in total]
    elif isinstance(padding, list):
        padding = padding[2:] if np.ndim(padding) == 2 else np.reshape(padding, (2, 2))
    if output_padding:
        output_size = stride * (size - 1) + ksize - 2 * padding + output_padding
    return F.deconvolution_2d(x, weight, bias, stride, padding, output_size, dilate=dilation, groups=groups)


def paddle_batch_norm(x, running_mean, running_var, training, weight=None, bias=None, use_global_stats=False):
    if training and not use_global_stats:
        return F.batch_normalization(x, weight, bias, eps=1e-5)
    return F.fixed_batch_normalization(x, weight, bias, running_mean, running_var, eps=1e-5)


OPS = {
    "chainer": {name: getattr(F, name) for name in F.__all__},
    "chainer5b4": {"roi_average_align_2d": five_column_align},
    "paddle": {
        "conv2d_transpose": channels_first(paddle_deconvolution),
        "batch_norm": channels_first(paddle_batch_norm),
        "instance_norm": lambda x, weight=None, bias=None, eps=1e-5, **_: F.instance_normalization(
            x, weight, bias, eps
        ),
    },
}
ALL = [(peer, case) for peer in OPS for case in json.loads((FOLDER / f"{peer}.json").read_text())]


def test_only_the_ops_that_minigrad_lacks_are_left_out():
    lacking = {"roi_max_align_2d", "roi_average_pooling_2d", "roi_max_pooling_2d", "roi_pooling_2d"}
    assert {case["op"] for peer, case in ALL if case["op"] not in OPS[peer]} == lacking


@pytest.mark.parametrize(
    ("peer", "case"), [pytest.param(p, c, id=f"{p}-{c['id']}") for p, c in ALL if c["op"] in OPS[p]]
)
def test_replay(peer, case, implementation, device):
    with np.load(FOLDER / f"{peer}.npz") as file:
        arrays = dict(file)
    # Paddle rounds eps to float32.
    tolerance = 1e-5 if case["dtype"] == "float32" else 1e-6 if peer == "paddle" else 1e-10

    def check(actual, key):
        assert actual.shape == arrays[key].shape
        assert_allclose(actual, arrays[key], tolerance, tolerance)

    inputs = [
        Variable(arrays[key]) if grad else arrays[key] for key, grad in zip(case["inputs"], case["grads"])
    ]
    named = dict(zip(case["input_names"], inputs))
    y = through(device, OPS[peer][case["op"]])(**named, **case["kwargs"])
    check(y, case["y"])

    wanted = [i for i, key in enumerate(case["grads"]) if key]
    leaves, gy = [inputs[i] for i in wanted], Variable(arrays[case["gy"]])
    gradients = minigrad.grad([y], leaves, [gy], enable_double_backprop=True)
    for i, gradient in zip(wanted, gradients):
        check(gradient, case["grads"][i])

    if second := case.get("second"):
        seeds = [arrays[second["u"][i]] for i in wanted]
        keys = [second["grads"][i] for i in wanted] + [second["grad_gy"]]
        for gradient, key in zip(minigrad.grad(gradients, [*leaves, gy], seeds, unused="zeros"), keys):
            if key:
                check(gradient, key)
    if peer == "chainer":  # Paddle's running variance is the biased one.
        for name, key in case.get("after", {}).items():
            check(named[name], key)
