"""The sampling ops beside torch and torchvision, and through the bridge."""

import numpy as np
import pytest

import minigrad.functions as F
from minigrad.compat import mmcv
from minigrad.compat import torchvision as ours

from ..op_table import overlap, sampling
from .test_torchvision import random_rois

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("torchvision.ops")
bridge = pytest.importorskip("minigrad.torch")
nn = torch.nn.functional


def compare(op, peer, arrays, *options, gradients=True):
    """Values and first derivatives, in every array."""
    sides = []
    for function in (op, peer):
        xs = [torch.tensor(x, requires_grad=True) for x in arrays]
        y = function(*xs, *options)
        gy = torch.tensor(np.random.default_rng(0).standard_normal(y.shape)).to(y.dtype)
        sides.append([y, *(torch.autograd.grad(y, xs, gy) if gradients else [])])
    tolerance = 1e-10 if arrays[0].dtype == np.float64 else 1e-4
    torch.testing.assert_close(*sides, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(5, 9), (1, 4), (4, 5, 3)])
def test_grid_sample(mode, padding, corners, size, rng):
    x, grid = rng.standard_normal((2, 3, *size)), 2 * rng.standard_normal((2, *[6] * len(size), len(size)))
    grid[1] = np.round(4 * grid[1]) / 4  # On cells, on edges and half way between cells.
    compare(bridge.wrap(F.grid_sample), nn.grid_sample, [x, grid], mode, padding, corners)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 5, 4), (2, 3, 1, 4), (2, 1, 2, 3, 4)])
def test_affine_grid(corners, size, rng):
    theta = rng.standard_normal((2, len(size) - 2, len(size) - 1))
    compare(bridge.wrap(F.affine_grid), nn.affine_grid, [theta], size, corners)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("groups", "parts", "spread"), [(1, 1, 0), (2, 3, 2), (6, 2, 1)])
def test_deform_conv2d(dtype, groups, parts, spread, rng, implementation):
    shapes = (2, 6, 7, 8), (2, parts * 12, 4, 6), (6, 6 // groups, 3, 2), (6,), (2, parts * 6, 4, 6)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    arrays[1] *= spread

    def by(ops):
        return lambda x, offset, W, b, mask: ops.deform_conv2d(x, offset, W, b, (2, 1), (1, 0), (1, 2), mask)

    compare(by(bridge), by(theirs), arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_ps_roi_align(dtype, ratio, rng, implementation):
    rois = random_rois(rng, dtype, 0.5)
    if ratio < 0:  # torchvision divides by no samples.
        rois = rois[(rois[:, 3:] > rois[:, 1:3]).all(axis=1)]
    x, rois = rng.standard_normal((2, 12, 40, 70)).astype(dtype), torch.tensor(rois)
    compare(
        *(lambda x, ops=ops: ops.ps_roi_align(x, rois, (2, 3), 0.5, ratio) for ops in (bridge, theirs)), [x]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("inside", [False, True])
def test_ps_roi_pool(dtype, inside, rng, implementation):
    rois = random_rois(rng, dtype, 0.5)
    if inside:  # At the far edges, torchvision's gradient is not that of its forward.
        rois = rois[(rois[:, 1:] < [134, 74, 134, 74]).all(axis=1)]
    x, rois = rng.standard_normal((2, 42, 40, 70)).astype(dtype), torch.tensor(rois)
    sides = (lambda x, ops=ops: ops.ps_roi_pool(x, rois, (7, 3), 0.5) for ops in (bridge, theirs))
    compare(*sides, [x], gradients=inside)


@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
def test_box_iou(fmt, rng):
    a, b = (rng.integers(1, 6, (2, count, 4)).astype(float) for count in (9, 7))  # With many ties.
    for boxes in (a, b) if fmt == "xyxy" else ():
        boxes[..., 2:] += boxes[..., :2]
    compare(bridge.wrap(ours.box_iou), theirs.box_iou, [a, b], fmt)


@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_box_iou_of_rotated_boxes(fmt):
    a, b = (torch.tensor(overlap.random_rotated(9, 2, salt) * [1, 1, 1, 1, 60]).float() for salt in (0, 1))
    arrays = [theirs.box_convert(x, "cxcywhr", fmt).numpy() for x in (a, b)]
    compare(bridge.wrap(ours.box_iou), theirs.box_iou, arrays, fmt, gradients=False)


def test_batched_nms(rng):
    arrays = random_rois(rng, "float64", 1)[5:, 1:], rng.random(295), rng.integers(3, size=295)
    expected = theirs.batched_nms(*map(torch.tensor, arrays), 0.2)
    assert ours.batched_nms(*arrays, 0.2).tolist() == expected.tolist()


class Deforming(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.offsets, self.conv = torch.nn.Conv2d(4, 27, 3, 2, 1), layer(4, 6, 3, 2, 1, groups=2)

    def forward(self, x):
        offset, mask = self.offsets(x).split([18, 9], dim=1)
        return self.conv(x, offset, mask.sigmoid()).square().mean()


def test_a_model_with_torchvisions_layer_loads_and_gives_the_same_loss():
    models = []
    for layer in (theirs.DeformConv2d, bridge.DeformConv2d):
        torch.manual_seed(0)
        models.append(Deforming(layer).double())
    peer, model = models
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
    model.conv.reset_parameters()
    assert not torch.equal(model.conv.weight, peer.conv.weight)
    model.load_state_dict(peer.state_dict())
    x = torch.randn(2, 4, 9, 8, dtype=torch.float64)
    found, expected = (
        [loss := m(x), *torch.autograd.grad(loss, list(m.parameters()))] for m in (model, peer)
    )
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def batched(corners):
    return torch.cat([torch.tensor(sampling.IMAGES)[:, None], corners], 1)


X, PLANES, FIVE, SIX, SHIFTS = sampling.X, sampling.PLANES, sampling.FIVE, sampling.SIX, sampling.SHIFTS
BRIDGED = {
    "DeformConv2d": (
        lambda x, offset, W: bridge.deform_conv2d(x, offset, W, None, (3, 2), (1, 0), (2, 1)),
        sampling.DEFORMED[:3],
        lambda x, offset, W: ours.deform_conv2d(x, offset, W, None, (3, 2), (1, 0), (2, 1)),
    ),
    "PSRoIAlign": (
        lambda x, boxes: bridge.PSRoIAlign(2, 0.9, 2)(x, batched(boxes)),
        (PLANES, FIVE[:, 1:]),
        lambda x, _: ours.ps_roi_align(x, FIVE, 2, 0.9, 2),
    ),
    "PSRoIPool": (
        lambda x: bridge.PSRoIPool(2, 0.9)(x, torch.tensor(FIVE)),
        (PLANES,),
        lambda x: ours.ps_roi_pool(x, FIVE, 2, 0.9),
    ),
    "RoIAlignRotated": (
        lambda x, boxes: bridge.RoIAlignRotated(2, 0.9, 2, False, True)(x, batched(boxes)),
        (X, SIX[:, 1:]),
        lambda x, _: mmcv.roi_align_rotated(x, SIX, 2, 0.9, 2, False, True),
    ),
    "DeformRoIPool": (
        lambda x, boxes, offset: bridge.DeformRoIPool(2, 0.9, 2, 0.2)(x, batched(boxes), offset),
        (X, FIVE[:, 1:], SHIFTS),
        lambda x, _, offset: mmcv.deform_roi_pool(x, FIVE, offset, 2, 0.9, 2, 0.2),
    ),
    "box_iou_rotated": (bridge.box_iou_rotated, (overlap.A, overlap.B), mmcv.box_iou_rotated),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", BRIDGED)
def test_the_bridge_has_second_derivatives_and_tangents_in_every_input(name):
    op, arrays, plain = BRIDGED[name]
    xs = [torch.tensor(x, requires_grad=True) for x in arrays]
    torch.testing.assert_close(op(*xs), torch.tensor(plain(*arrays).array))
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(op, xs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, xs, fast_mode=True)
