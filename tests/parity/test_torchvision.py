"""compat.torchvision beside the installed torchvision, on seeded boxes inside and outside the map."""

import numpy as np
import pytest

import minigrad
from minigrad.compat import torchvision as ours
from minigrad.testing import assert_allclose

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("torchvision.ops")

# torchvision's float32 geometry is good to about 1e-7 of a coordinate, which is up to 100 here.
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-11)])


def random_rois(rng, dtype, scale, whole=False):
    """Small, large, inverted and empty boxes, around a map of 40x70."""
    starts = rng.uniform(-15, [80, 50], (300, 2))
    sides = rng.uniform(-3, 1, (300, 2)) + rng.exponential(15, (300, 2)) * (rng.random((300, 1)) < 0.9)
    sides[:5] = 0
    corners = np.hstack([starts, starts + sides]) / scale
    return np.column_stack([rng.integers(2, size=300), corners.round() if whole else corners]).astype(dtype)


def compare(name, rng, rois, tolerance, *options):
    dtype = rois[0].dtype
    x = rng.standard_normal((2, 3, 40, 70)).astype(dtype)
    variable, tensor = minigrad.Variable(x), torch.tensor(x, requires_grad=True)
    tensors = [torch.tensor(part) for part in rois] if isinstance(rois, list) else torch.tensor(rois)
    y = getattr(ours, name)(variable, rois, *options)
    expected = getattr(theirs, name)(tensor, tensors, *options)
    assert (y.shape, y.dtype) == (tuple(expected.shape), dtype)
    assert_allclose(y, expected.detach().numpy(), tolerance, 0)
    y.grad = rng.standard_normal(y.shape).astype(dtype)
    expected.backward(torch.tensor(y.grad))
    y.backward()
    assert_allclose(variable.grad, tensor.grad.numpy(), tolerance, tolerance)


@DTYPES
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 3])
@pytest.mark.parametrize(("size", "scale"), [(7, 1.0), ((2, 5), 0.3)])
def test_roi_align(dtype, tolerance, aligned, ratio, size, scale, rng, implementation):
    rois = random_rois(rng, dtype, scale)
    if aligned and ratio <= 0:
        # torchvision raises if one side alone has a negative number of samples.
        rois = rois[(rois[:, 3] < rois[:, 1]) == (rois[:, 4] < rois[:, 2])]
    compare("roi_align", rng, rois, tolerance, size, scale, ratio, aligned)


@DTYPES
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("size", "scale"), [(7, 1.0), ((14, 3), 0.5), ((2, 5), 0.3)])
def test_roi_pool(dtype, tolerance, whole, size, scale, rng, implementation):
    compare("roi_pool", rng, random_rois(rng, dtype, scale, whole), tolerance, size, scale)


@DTYPES
def test_roi_pool_at_every_width(dtype, tolerance, rng, implementation):
    rois = np.array([[0, 1, 2, width, 30] for width in range(1, 70)], dtype)
    compare("roi_pool", rng, rois, tolerance, 7)


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_a_list_of_boxes_and_no_boxes(name, rng):
    rois = random_rois(rng, "float64", 1)
    compare(name, rng, [rois[:9, 1:], rois[9:, 1:]], 1e-11, 3)
    compare(name, rng, [rois[:0, 1:], rois[:0, 1:]], 0, 3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 0.9])
def test_nms(dtype, threshold, rng, implementation):
    boxes, scores = random_rois(rng, dtype, 1)[:, 1:], rng.integers(60, size=300).astype(dtype)
    expected = theirs.nms(torch.tensor(boxes), torch.tensor(scores), threshold)
    kept = ours.nms(boxes, scores, threshold)
    assert (kept.dtype, kept.tolist()) == (np.int64, expected.tolist())
