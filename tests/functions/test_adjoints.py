"""<A x, y> = <x, A^T y>, for shapes and options that hypothesis chooses."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import minigrad
import minigrad.functions as F
from minigrad import Variable

from ..op_table import convolution, roi
from ..op_table.row import normal


def dot(a, b):
    return pytest.approx(np.vdot(getattr(a, "array", a), b), rel=1e-9, abs=1e-9)


def assert_adjoint(linear_op, x):
    x = Variable(x)
    y = linear_op(x)
    gy = normal(*y.shape, salt=5)
    (gx,) = minigrad.grad([y], [x], [gy])
    assert np.vdot(y.array, gy) == dot(gx, x.array)
    return y.array


@st.composite
def convolutions(draw):
    ndim, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(ndim))

    ksize, dilate, pad = each_axis(1, 3), each_axis(1, 3), tuple(zip(each_axis(0, 3), each_axis(0, 3)))
    size = [
        max(d * (k - 1) + 1 - sum(p), 1) + more for k, d, p, more in zip(ksize, dilate, pad, each_axis(0, 4))
    ]
    inputs, outputs = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    x, W = normal(draw(st.integers(0, 2)), groups * inputs, *size), normal(groups * outputs, inputs, *ksize)
    return x, W, {"stride": each_axis(1, 4), "pad": pad, "dilate": dilate, "groups": groups}


@given(convolutions(), st.booleans())
def test_a_convolution_agrees_with_its_input_and_weight_gradients(ops, problem, cover_all):
    x, W, options = problem
    y = assert_adjoint(lambda x: ops.convolution_nd(x, W, cover_all=cover_all, **options), x)
    assert_adjoint(lambda W: ops.convolution_nd(x, W, cover_all=cover_all, **options), W)
    np.testing.assert_allclose(y, convolution.convolution(x, W, cover_all=cover_all, **options), atol=1e-12)
    # Several sizes of x give this y, and outsize says which one it was.
    gy = normal(*y.shape, salt=1)
    assert np.vdot(y, gy) == dot(ops.deconvolution_nd(gy, W, outsize=x.shape[2:], **options), x)
    assert_adjoint(lambda gy: ops.deconvolution_nd(gy, W, outsize=x.shape[2:], **options), gy)


# Eighths of a cell land on cell edges and on the edge of the map, and the offset lands between them.
coordinates = st.builds(
    lambda n, offset: n / 8 + offset, st.integers(-80, 160), st.sampled_from([0, 0, 0.0137])
)


@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    boxes=st.lists(st.tuples(*[coordinates] * 4), max_size=6),
    outsize=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    spatial_scale=st.sampled_from([0.25, 1, 3]),
    sampling_ratio=st.sampled_from([None, 1, 2, (4, None)]),
    aligned=st.booleans(),
)
def test_roi_align_and_its_transpose(ops, size, boxes, outsize, spatial_scale, sampling_ratio, aligned):
    x, rois = normal(2, 3, *size), np.array(boxes, float).reshape(-1, 4)
    arguments = rois, np.arange(len(rois)) % 2, outsize, spatial_scale, sampling_ratio
    y = assert_adjoint(lambda x: ops.roi_average_align_2d(x, *arguments, aligned=aligned), x)
    np.testing.assert_allclose(y, roi.align(x, *arguments, aligned), atol=1e-12)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.integers(1, 9), st.integers(1, 9))
def test_unpooling_is_the_transpose_of_sum_pooling(ksize, stride, pad, height, width):
    assume(min(height, width) + 2 * pad >= ksize)
    x = normal(2, 2, height, width)
    y = assert_adjoint(lambda x: F.average_pooling_2d(x, ksize, stride, pad), x) * ksize**2
    gy = normal(*y.shape, salt=1)
    assert np.vdot(y, gy) == dot(F.unpooling_2d(gy, ksize, stride, pad, (height, width)), x)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(2, 7), st.booleans())
def test_the_jacobian_of_standardizing_is_symmetric(ops, batch, groups, width, length, across_batch):
    x = Variable(normal(batch, groups * width, length))
    y = (
        ops.batch_normalization(x, None, None)
        if across_batch
        else ops.group_normalization(x, groups, None, None)
    )
    u, v = normal(*x.shape, salt=1), normal(*x.shape, salt=2)
    assert np.vdot(minigrad.grad([y], [x], [u])[0].array, v) == dot(minigrad.grad([y], [x], [v])[0], u)


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4), st.integers(1, 2))
def test_same_padding_transposes_at_any_size(size, ksize, stride, dilate):
    x, W = normal(1, 2, size), normal(3, 2, ksize)
    options = {"stride": stride, "pad": "same", "dilate": dilate}
    y = F.convolution_nd(x, W, **options).array
    gy = normal(*y.shape, salt=1)
    assert np.vdot(y, gy) == dot(F.deconvolution_nd(gy, W, outsize=size, **options), x)
