"""compat.paddle: its links, its running statistics, and double-backward checks in both precisions."""

import numpy as np
import pytest

import minigrad
from minigrad import Variable
from minigrad.compat import paddle
from minigrad.gradient_check import check_double_backward
from minigrad.testing import assert_allclose

from ..op_table import peers
from ..op_table.row import normal, positive
from ..serializers.test_serializers import contents
from ..transfer import through

PRECISIONS = pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("float32", {"eps": 0.005, "atol": 1e-4, "dtype": np.float64}),
        ("float64", {"eps": 1e-5, "atol": 1e-7, "rtol": 1e-7}),
    ],
)
ROWS = [row for row in peers.ROWS if row.name in paddle.__all__]


@PRECISIONS
@pytest.mark.parametrize(
    ("row", "case"), [pytest.param(r, c, id=f"{r.name}-{i}") for r in ROWS for i, c in enumerate(r.samples)]
)
def test_double_backward_of_the_functions(row, case, dtype, settings, device):
    inputs, op = [x.astype(dtype) for x in case.inputs], through(device, row.op)
    gy = normal(*op(*inputs, **case.options).shape, salt=7).astype(dtype)
    ggx = [normal(*x.shape, salt=8).astype(dtype) for x in inputs]
    check_double_backward(lambda *xs: op(*xs, **case.options), inputs, gy, ggx, **settings)


LINKS = [
    *(
        (kind, shape, {"data_format": data_format, "use_global_stats": fixed})
        for kind, shape, formats in [
            (paddle.BatchNorm2D, (2, 3, 4, 5), ["NCHW", "NHWC"]),
            (paddle.BatchNorm3D, (2, 2, 3, 4, 5), ["NCDHW", "NCHW", "NDHWC"]),
        ]
        for data_format in formats
        for fixed in (False, True)
    ),
    (paddle.InstanceNorm2D, (2, 3, 4, 5), {}),
    (paddle.InstanceNorm2D, (2, 3, 4, 5), {"weight_attr": False, "bias_attr": False}),
]


@PRECISIONS
@pytest.mark.parametrize(("kind", "shape", "options"), LINKS)
def test_values_and_double_backward_of_the_links(kind, shape, options, dtype, settings, device):
    data_format, x = options.get("data_format", "NCHW"), normal(*shape).astype(dtype)
    channels = shape[1 if data_format[1] == "C" else -1]
    options = {"weight_attr": positive(channels), "bias_attr": normal(channels), **options}
    with minigrad.using_config("dtype", dtype):
        link = kind(channels, **options).to_device(device)

    affine = [] if options["weight_attr"] is False else [options["weight_attr"], options["bias_attr"]]
    if kind is paddle.InstanceNorm2D:
        expected = peers.instance_reference(x, *affine)
    else:
        statistics = {"running_mean": 0, "running_var": 1, "use_global_stats": options["use_global_stats"]}
        expected = peers.batch_reference(x, *affine, data_format, **statistics)
    assert_allclose(link(device.send(x)), expected)

    params = list(link.params())
    x, gy, ggx, *ggp = device.send(
        [x, *(normal(*v.shape, salt=i).astype(dtype) for i, v in enumerate([x, x, *params], 1))]
    )
    assert len(params) == len(affine)
    check_double_backward(link, x, gy, ggx, params, ggp, **settings)


@pytest.mark.parametrize(
    ("train", "fixed", "moves"),
    [(True, None, True), (False, None, False), (True, True, False), (False, False, True)],
)
def test_when_the_running_statistics_move_and_that_the_variance_is_biased(train, fixed, moves, device):
    link, x = paddle.BatchNorm2D(3, 0.75, use_global_stats=fixed).to_device(device), normal(2, 3, 4, 5)
    with minigrad.using_config("train", train):
        link(device.send(x))
    assert_allclose(link._mean, x.mean((0, 2, 3)) / 4 * moves)
    assert_allclose(link._variance, 1 + (x.var((0, 2, 3)) - 1) / 4 * moves)


def test_state_has_paddles_names():
    assert sorted(contents(paddle.BatchNorm3D(2))) == ["_mean.npy", "_variance.npy", "bias.npy", "weight.npy"]
    assert sorted(contents(paddle.InstanceNorm2D(2))) == ["bias.npy", "scale.npy"]
    with pytest.raises(
        ValueError, match=r"BatchNorm3D: input must be 5-dimensional, got shape \(1, 2, 3, 4\)"
    ):
        paddle.BatchNorm3D(2)(normal(1, 2, 3, 4))


def test_the_arguments_that_paddle_ignores_are_followed(device):
    norm, x, mean, var = through(device, paddle.instance_norm), normal(2, 3, 8), np.zeros(3), np.ones(3)
    norm(x, mean, var, momentum=0.5)
    assert_allclose([mean, var], [x.mean((0, 2)) / 2, (1 + x.var(2).mean(0)) / 2], 1e-14, 0)
    expected = (x - mean[:, None]) / np.sqrt(var[:, None] + 1e-5)
    assert_allclose(norm(x, Variable(mean), var, use_input_stats=False), expected, 1e-14, 0)


@pytest.mark.parametrize(("stride", "sizes"), [(1, [3, 4, 5, 6]), (2, [5, 8, 9, 12]), (3, [9, 10, 14, 18])])
def test_same_padding_gives_paddles_sizes(stride, sizes):
    outputs = [
        paddle.conv2d_transpose(normal(1, 1, n, n), normal(1, 1, 3, 3), None, stride, "SAME")
        for n in (3, 4, 5, 6)
    ]
    assert [y.shape[2] for y in outputs] == sizes
