"""The RoI ops of `minigrad.torch`. `pytest --device cuda THIS_FILE` runs them on a GPU."""

import copy
import functools
import inspect

import numpy as np
import pytest

from .test_torchvision import random_rois

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("torchvision.ops")
ours = pytest.importorskip("minigrad.torch")

BOTH = pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
# No sample and no edge of a bin is on a cell.
ROIS = [[1, 0.63, 1.17, 4.39, 3.71], [0, 1.21, -0.57, 5.83, 2.49]]
ROIS_3D = [[1, 0.63, 1.17, 0.31, 3.39, 2.71, 1.93], [0, 1.21, -0.57, 0.83, 3.83, 2.49, 2.27]]


@pytest.fixture
def tensor(place):
    return lambda values, dtype=torch.float64: torch.tensor(values, dtype=dtype, device=place)


@pytest.fixture
def normal(rng, tensor):
    return lambda *shape: tensor(rng.standard_normal(shape)).requires_grad_()


def with_gradient(op, x, *arguments):
    y = op(x, *arguments)
    weights = torch.arange(y.numel(), device=y.device).reshape(y.shape).cos().to(y.dtype)
    return y, *torch.autograd.grad(y, x, weights)


@BOTH
def test_signatures_are_torchvisions(name):
    def described(op):
        return [(p.name, p.default) for p in inspect.signature(op).parameters.values()]

    assert described(getattr(ours, name)) == described(getattr(theirs, name))


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., 1::2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize(
    ("name", "options"), [("roi_align", (0.5,)), ("roi_align", (0.5, 2, True)), ("roi_pool", (0.5,))]
)
def test_values_and_gradients_are_torchvisions(name, options, dtype, tolerance, layout, rng, normal, tensor):
    x = LAYOUTS[layout](normal(2, 3, 40, 70).to(dtype))
    rois = tensor(random_rois(rng, "float64", 0.5), dtype).T.contiguous().T
    got, expected = (with_gradient(getattr(side, name), x, rois, (3, 5), *options) for side in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert got[0].is_contiguous()
    assert got[1].is_contiguous(memory_format=torch.channels_last) == (layout == "channels-last")


@BOTH
@pytest.mark.parametrize("counts", [(1, 1), (0, 2), (0, 0)])
def test_a_list_of_boxes_which_may_be_empty(name, counts, normal, tensor):
    x, boxes = normal(2, 3, 5, 6), list(tensor(ROIS)[: sum(counts), 1:].split(counts))
    torch.testing.assert_close(*(with_gradient(getattr(side, name), x, boxes, 2) for side in (ours, theirs)))
    assert getattr(ours, name)(x, [], 2).shape == (0, 3, 2, 2)


@BOTH
def test_settings_may_be_tensors_on_the_host(name, normal, tensor):
    arguments = normal(2, 3, 5, 6), tensor(ROIS), (torch.tensor(2), 3), torch.tensor(0.5)
    torch.testing.assert_close(*(getattr(side, name)(*arguments) for side in (ours, theirs)))


def smooth_ops():
    return {
        "align": (lambda x, rois: ours.roi_align(x, rois, (2, 3), 0.9, 2), ROIS),
        "automatic": (lambda x, rois: ours.roi_align(x, rois, 2, aligned=True), ROIS),
        "3-D": (lambda x, rois: ours.roi_align_3d(x, rois, (1, 2, 2), 0.9, 2, True), ROIS_3D),
        "precise": (lambda x, rois: ours.prroi_pool(x, rois, (2, 3), 0.9), ROIS),
        "pool": (lambda x, rois: ours.roi_pool(x, rois, 2), ROIS),
    }


@pytest.mark.parametrize("name", smooth_ops())
def test_gradcheck_and_gradgradcheck_in_the_boxes_too(name, normal, tensor):
    op, rows = smooth_ops()[name]
    x, rois = normal(2, 1, 3, 3, 4) if name == "3-D" else normal(2, 2, 4, 5), tensor(rows)

    def func(x, corners):
        return op(x, torch.cat([rois[:, :1], corners], 1))

    inputs = x, rois[:, 1:].clone().requires_grad_()
    torch.manual_seed(0)
    # A GPU's atomics add in any order.
    assert torch.autograd.gradcheck(func, inputs, atol=1e-7, rtol=1e-6, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(func, inputs, atol=1e-7, rtol=1e-6, nondet_tol=1e-12)
    (gradient,) = torch.autograd.grad(op(x, rois.requires_grad_()).sum(), rois)
    assert not gradient[:, 0].any() and gradient.any() == (name != "pool")


@pytest.mark.parametrize("name", smooth_ops())
def test_no_boxes_to_the_second_order(name, normal, tensor):
    op, rows = smooth_ops()[name]
    inputs = normal(2, 1, *[3] * (len(rows[0]) // 2)), tensor(rows)[:0].requires_grad_()
    first = torch.autograd.grad(op(*inputs).exp().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.exp().sum() for g in first), inputs)
    torch.testing.assert_close(first + second, tuple(map(torch.zeros_like, inputs)) * 2)


def test_boxes_in_a_list_get_their_gradients(normal, tensor):
    x, rois = normal(2, 2, 4, 5), tensor(ROIS).requires_grad_()
    expected = torch.autograd.grad(ours.roi_align(x, rois, 2).sum(), rois)
    got = torch.autograd.grad(ours.roi_align(x, [rois[1:, 1:], rois[:1, 1:]], 2).sum(), rois)
    torch.testing.assert_close(got, expected)


def test_a_volume_is_sampled_along_the_named_axes(tensor):
    z, y, x = tensor(np.indices((4, 5, 6)))
    ramp = (100 * z + 10 * y + x)[None, None]
    # The means over a ramp are its values at the centres: x at 2.5, y at 2, and z at 1 and 2.
    pooled = ours.roi_align_3d(ramp, [tensor([[1, 0.5, 0.5, 4, 3.5, 2.5]])], (2, 1, 1))
    torch.testing.assert_close(pooled, tensor([122.5, 222.5]).reshape(1, 1, 2, 1, 1))


def test_precise_pooling_is_the_limit_of_many_samples(normal, tensor):
    x, rois = normal(2, 3, 6, 7), tensor(ROIS).abs()
    many = functools.partial(theirs.roi_align, sampling_ratio=300)
    got, expected = (with_gradient(op, x, rois, (2, 3), 0.9) for op in (ours.prroi_pool, many))
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


def test_points(tensor):
    rois = tensor([[0, 0, 0, 4, 2, 2, 0]])
    pts = tensor([[-1, 0, 1], [-1.5, 0.5, 1], [1, 0, 1], [9, 0, 1]])
    features = tensor([[1], [5], [-2], [7]]).requires_grad_()
    for mode, most, expected in [("max", 128, 5), (0, 128, 5), ("avg", 128, 3), (1, 128, 3), ("max", 2, 1)]:
        func = functools.partial(ours.roiaware_pool3d, rois, pts, out_size=(2, 1, 1), mode=mode)
        pooled = func(features, max_pts_per_voxel=most)
        torch.testing.assert_close(pooled, tensor([expected, -2]).reshape(1, 2, 1, 1, 1))
        assert torch.autograd.gradcheck(func, features) and torch.autograd.gradgradcheck(func, features)
    assert ours.roiaware_pool3d(rois, pts, features.bfloat16(), 1).dtype == torch.bfloat16
    assert ours.roiaware_pool3d(rois[:0], pts, features, 2).shape == (0, 2, 2, 2, 1)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_narrow_dtypes_and_autocast(name, dtype, normal, tensor):
    x, rois = normal(2, 3, 5, 6).to(dtype), tensor(ROIS, torch.float32)
    plain = with_gradient(getattr(ours, name), x, rois, 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        got = with_gradient(getattr(ours, name), x, rois, 2)
    expected = with_gradient(lambda x: getattr(theirs, name)(x.float(), rois, 2).to(dtype), x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(plain, expected)


def test_the_result_may_be_changed_in_place_but_the_inputs_may_not(normal, tensor):
    x, rois = normal(2, 1, 5, 6), tensor(ROIS)
    sides = [lambda x, side=side: side.roi_align(x, rois, 2).relu_() for side in (ours, theirs)]
    torch.testing.assert_close(*(with_gradient(side, x) for side in sides))
    y = ours.roi_align(x, rois, 2)
    rois[:, 1:] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_modules_call_the_functions(normal, tensor):
    flat, solid = (normal(2, 2, 5, 6), tensor(ROIS)), (normal(2, 2, 4, 5, 6), tensor(ROIS_3D))
    cloud = tensor([[0, 0, -2, 4, 4, 4, 1]]), normal(30, 3), normal(30, 2)
    for module, function, inputs, settings in [
        (ours.RoIAlign, theirs.roi_align, flat, ((2, 3), 0.5, 3, True)),
        (ours.RoIPool, theirs.roi_pool, flat, (2, 0.5)),
        (ours.RoIAlign3d, ours.roi_align_3d, solid, (2, 0.5, 3, True)),
        (ours.PrRoIPool, ours.prroi_pool, flat, (2, 0.5)),
        (ours.RoIAwarePool3d, ours.roiaware_pool3d, cloud, (2, 3, "avg")),
    ]:
        torch.testing.assert_close(copy.deepcopy(module(*settings))(*inputs), function(*inputs, *settings))
    assert repr(ours.RoIAlign(7, 0.5, 2)) == repr(theirs.RoIAlign(7, 0.5, 2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, r: ours.roi_align(x, ROIS, 2), TypeError, r"roi_align: boxes\[0\] must be a tensor"),
        (lambda x, r: ours.roi_pool(None, r, 2), TypeError, "roi_pool: input must be a tensor, got NoneType"),
        (lambda x, r: ours.roi_align(x, r[:, 1:], 2), ValueError, r"boxes must be \(K, 5\) as \(batch, x1"),
        (lambda x, r: ours.roi_align(x, [r], 2), ValueError, r"boxes\[0\] must be \(L, 4\)"),
        (lambda x, r: ours.roi_align(x[:1], r, 2), ValueError, r"first column of boxes must .* \[0, 1\)"),
        (lambda x, r: ours.roi_align(x, r / 0, 2), ValueError, "roi_align: boxes must be finite"),
        (lambda x, r: ours.roi_align(x, r.to("meta"), 2), ValueError, "roi_align: all tensors must be on"),
        (lambda x, r: ours.roi_align(x.long(), r, 2), TypeError, "roi_align: input must"),
        (lambda x, r: ours.roi_align_3d(x[None], r, 2), ValueError, r"roi_align_3d: boxes must be \(K, 7\)"),
        (lambda x, r: ours.roi_align_3d(x[None], r[:, [0, *[1] * 6]], 2), ValueError, "column of boxes must"),
        (lambda x, r: ours.roi_align_3d(x[None], r[:, [1] * 7] / 0, 2), ValueError, "boxes must be finite"),
        (lambda x, r: ours.roi_align(x, r, 2, x.sum()), TypeError, "spatial_scale must be a real number"),
        (lambda x, r: ours.prroi_pool(x, r, 0), ValueError, "prroi_pool: output_size must be at least 1"),
        (lambda x, r: ours.roiaware_pool3d(r, r, r, 2, mode=2), ValueError, "mode must be one of"),
    ],
)
def test_bad_arguments(call, error, words, normal, tensor):
    with pytest.raises(error, match=words):
        call(normal(2, 1, 5, 6), tensor(ROIS))
