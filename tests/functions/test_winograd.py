"""Winograd's method: where it is used, how accurate it is, and that rounding and NaN do not spread."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.functions.convolution import jit, methods, positions, winograd

from ..backends.guards import guard_programs
from ..backends.test_vectors import force_winograd, results
from ..op_table import convolution
from ..op_table.row import normal

KERNELS = ["convolve", "deconvolve", "weight_gradient"]


@pytest.fixture
def used(monkeypatch):
    """The names of the kernels whose results came from Winograd's method."""
    names, planned = [], jit.planned

    def spy(plan, *arguments):
        if plan is winograd.plan_map:
            names.append(KERNELS[arguments[3]])
        elif plan is winograd.plan_weight_gradient:
            names.append(KERNELS[2])
        elif names:
            names.pop()  # It failed, and the direct method took over.
        return planned(plan, *arguments)

    monkeypatch.setattr(jit, "planned", spy)
    return names


def convolved(kernels, x, W, gy=None, **options):
    with np.errstate(invalid="ignore"):
        return results(kernels, F.convolution_2d, (x, W), gy, salt=3, **options)


def test_the_op_tables_samples_reach_all_three_kernels(used, request):
    row = convolution.ROWS[0]
    convolved("numba", *row.large[0].inputs[:2], **row.large[0].options)
    request.getfixturevalue("small_blocks")
    convolved("numba", *row.samples[0].inputs[:2], **row.samples[0].options)
    assert used == 2 * KERNELS


sides = st.tuples(st.integers(0, 7), st.integers(0, 7))


@pytest.fixture
def guarded(monkeypatch):
    guard_programs(monkeypatch)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("points", range(len(methods.POINTS)))
@pytest.mark.parametrize(("ksize", "stride"), [(3, 1), (2, 1), (3, 2), (4, 2), (7, 3)])
@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 45), sides, sides, st.booleans())
def test_any_size_and_padding(
    small_blocks, used, monkeypatch, points, ksize, stride, batch, height, width, down, across, cover_all
):
    force_winograd(monkeypatch, points)
    size = max(height, ksize - sum(down)), max(width, ksize - sum(across))
    x, W, before = normal(batch, 8, *size), normal(16, 8, ksize, ksize), len(used)
    options = {"stride": stride, "pad": (down, across), "cover_all": cover_all}
    for actual, expected in zip(*(convolved(kernels, x, W, **options) for kernels in ("numba", "numpy"))):
        np.testing.assert_allclose(actual, expected, 0, 1e-11)
    assert used[before:] == KERNELS


@pytest.mark.parametrize(
    ("shape", "ksize"), [((16, 256, 14, 14), 3), ((1, 64, 100, 100), 3), ((8, 128, 34, 34), 4)]
)
def test_the_float32_error(shape, ksize, used):
    x, W = normal(*shape).astype("f"), normal(shape[1], shape[1], ksize, ksize).astype("f")
    options = {"pad": 1, "stride": ksize - 2}
    wide = convolved("numpy", x.astype("d"), W.astype("d"), **options)
    for actual, exact in zip(convolved("numba", x, W, **options), wide):
        assert np.linalg.norm(actual - exact) < (4e-6 if ksize == 3 else 1e-5) * np.linalg.norm(exact)
    assert used == KERNELS


def test_the_float32_error_of_a_deep_sum(used):
    x, W = normal(8, 2048, 15, 15).astype("f"), normal(64, 2048, 3, 3).astype("f")
    with minigrad.using_config("cpu_kernels", "numpy"):
        exact = F.convolution_2d(x[:1].astype("d"), W, pad=1).array
    assert np.linalg.norm(F.convolution_2d(x, W, pad=1).array[:1] - exact) < 5e-6 * np.linalg.norm(exact)
    assert used == KERNELS[:1]


def test_with_the_setting_off_a_convolution_and_its_derivatives_sum_directly(used):
    x, W = normal(4, 64, 20, 20).astype("f"), normal(64, 64, 3, 3).astype("f")
    with minigrad.using_config("winograd", False):
        clean = F.convolution_2d(x, W, pad=1).array
        x[0, 0, 9, 9] = 1e9
        y = F.convolution_2d(*(leaves := [Variable(x), Variable(W)]), pad=1)
        forgotten = F.forget(lambda x: F.convolution_2d(x, W, pad=1), leaves[0])
    grad([y, forgotten], leaves, [clean, clean])
    changed = y.array != clean
    assert not used and changed[0, :, 8:11, 8:11].all() and changed.sum() == 64 * 9


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("operand", range(3))
def test_a_bad_value_reaches_only_what_the_direct_method_gives_it_to(poison, operand, small_blocks):
    arrays = [0.01 * normal(*shape).astype("f") for shape in [(2, 2, 9, 9), (3, 2, 3, 3), (2, 3, 7, 7)]]
    arrays[operand][1, 1, 2, 0] = poison
    for actual, expected in zip(convolved("numba", *arrays), convolved("numpy", *arrays)):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        np.testing.assert_array_equal(np.isinf(actual), np.isinf(expected))


def spots(rng, shape, share):
    """A random mask of that share of the cells, the same for all channels."""
    return rng.random((shape[0], 1, *shape[2:])) < share


MAPS = {
    "normal": lambda rng, s: rng.standard_normal(s),
    "mostly empty": lambda rng, s: rng.random(s) * spots(rng, s, 0.03),
    "sparse": lambda rng, s: rng.standard_normal(s) * (rng.random(s) < 0.02),
    "no data": lambda rng, s: np.where(spots(rng, s, 0.004), -1e9, rng.standard_normal(s)),
    "one channel's outliers": lambda rng, s: rng.standard_normal(s) + 1e7 * (rng.random(s) < 2e-4),
    "bright spots": lambda rng, s: rng.random(s) + 1e3 * spots(rng, s, 0.01),
    "exponential": lambda rng, s: rng.random(s) * 8.0 ** (np.arange(s[3]) - 12),
}
WEIGHTS = {
    "normal": lambda rng, s: rng.standard_normal(s),
    "positive": lambda rng, s: rng.random(s),
    "one-sided": lambda rng, s: rng.random(s) * (np.arange(s[3]) == 0),
    "sparse": lambda rng, s: rng.standard_normal(s) * (rng.random(s) < 0.02),
    "opposite in pairs of channels": lambda rng, s: np.kron(
        rng.standard_normal((s[0] // 2, s[1] // 2, *s[2:])), np.reshape([1, -1, -1, 1], (2, 2, 1, 1))
    ),
}


@pytest.fixture(params=[(3, 1, 0), (3, 1, 1), (3, 1, 2), (4, 2, 1), (3, 2, 0)], ids=str)
def geometry(request, monkeypatch):
    """A kernel's size and stride, with a method for it. Inexact positions are recomputed, however many."""
    ksize, stride, points = request.param
    force_winograd(monkeypatch, points)
    monkeypatch.setattr(positions, "is_faster", lambda *_: True)
    return ksize, stride


def assert_small_beside_the_terms(arrays, **options):
    """Check the result and both gradients. Where every term is 0, the bound is 0."""
    arrays = [array.astype("f") for array in arrays]
    wide = [array.astype("d") for array in arrays]
    exact, terms = convolved("numpy", *wide, **options), convolved("numpy", *map(abs, wide), **options)
    for name, actual, expected, size in zip(KERNELS, convolved("numba", *arrays, **options), exact, terms):
        assert (abs(actual - expected) <= 1e-3 * size).all(), name


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("maps", MAPS)
def test_each_error_is_small_beside_the_terms_of_its_own_sum(geometry, maps, weights, rng):
    (ksize, stride), make = geometry, MAPS[maps]
    x, W = make(rng, (2, 20, 18, 22)), WEIGHTS[weights](rng, (34, 20, ksize, ksize))
    gy = make(rng, (2, 34, 18 // stride, 22 // stride))
    assert_small_beside_the_terms([x, W, gy], pad=1, stride=stride)


@pytest.mark.parametrize("maps", ["mostly empty", "no data"])
@pytest.mark.parametrize(("shape", "outputs"), [((1, 70, 6, 6), 140), ((7, 18, 24, 20), 70)])
@pytest.mark.usefixtures("guarded")
def test_the_checks_in_each_partition_of_the_work(geometry, maps, shape, outputs, rng):
    (ksize, stride), (batch, inputs, height, width) = geometry, shape
    x, gy = (MAPS[maps](rng, s) for s in (shape, (batch, outputs, height // stride, width // stride)))
    assert_small_beside_the_terms([x, normal(outputs, inputs, ksize, ksize), gy], pad=1, stride=stride)


@pytest.mark.parametrize("blocked", [False, True])
def test_a_masked_no_data_value_is_in_no_tap_of_the_weight_gradient(blocked, request, rng):
    if blocked:
        request.getfixturevalue("small_blocks")
    x, gy = rng.standard_normal((2, 4, 32, 32, 32))
    x[1, 3, 13, 13], gy[1, :, 12:15, 12:15] = -1e9, 0
    assert_small_beside_the_terms([x, normal(32, 32, 3, 3), gy], pad=1)


def test_outliers_that_share_a_tile_but_few_taps_of_the_weight_gradient(rng):
    shapes = (4, 32, 32, 32), (4, 64, 16, 16)
    x, gy = (rng.standard_normal(s) + 1e4 * (rng.random(s) < 1e-3) for s in shapes)
    assert_small_beside_the_terms([x, normal(64, 32, 4, 4), gy], pad=1, stride=2)


def test_taps_that_meet_only_zeros_get_a_gradient_of_zero(used, rng):
    x, gy = rng.standard_normal((2, 4, 32, 32, 32), "f")
    x[:, :, :, 1::2] = gy[:, :, :, 1::2] = 0
    gW = convolved("numba", x, normal(32, 32, 3, 3).astype("f"), gy, pad=1)[2]
    assert used[-1] == KERNELS[2] and gW[..., 1].all() and not gW[..., ::2].any()


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_window_of_zeros_gives_exactly_the_bias(geometry, dtype, used, rng):
    (ksize, stride), x = geometry, MAPS["mostly empty"](rng, (2, 24, 20, 20)).astype(dtype)
    W, (b, scale) = normal(24, 24, ksize, ksize).astype(dtype), normal(2, 24).astype(dtype)
    options, by_channel = {"stride": stride, "pad": 1}, b[:, None, None]
    residual = normal(2, 24, 20 // stride, 20 // stride).astype(dtype)
    fused = {"scale": scale, "residual": residual, "slope": 0.25}
    for op, extra, expected in [
        (F.convolution_2d, {}, by_channel),
        (F.deconvolution_2d, {}, by_channel),
        (F.fused_convolution_2d, fused, F.leaky_relu(by_channel + residual, 0.25).array),
    ]:
        with minigrad.using_config("cpu_kernels", "numpy"):
            empty = op(x, abs(W), **options).array == 0
        y = op(x, W, b, **options, **extra).array
        assert empty.any() and (y == expected)[empty].all()
    assert used == [KERNELS[0], KERNELS[1], KERNELS[0]]


def test_positions_beside_an_outlier_are_recomputed_with_their_epilogue(geometry, used, rng):
    (ksize, stride), x = geometry, normal(2, 24, 20, 20).astype("f")
    W, (b, scale) = normal(24, 24, ksize, ksize).astype("f"), normal(2, 24).astype("f")
    residual = normal(2, 24, 20 // stride, 20 // stride).astype("f")
    options = {"scale": scale, "residual": residual, "slope": 0.25, "stride": stride, "pad": 1}
    x[1, :, 9, 9] = 1e9
    y = F.fused_convolution_2d(x, W, b, **options).array
    with minigrad.using_config("cpu_kernels", "numpy"):
        expected = F.fused_convolution_2d(x, W, b, **options).array
        is_far = F.convolution_2d(abs(x), abs(W), stride=stride, pad=1).array < 1e4
    np.testing.assert_allclose(y[is_far], expected[is_far], 0, 2e-3)
    assert used == KERNELS[:1]


@pytest.mark.parametrize("rectified", [False, True])
def test_ordinary_data_needs_nothing_recomputed(rectified, used, monkeypatch):
    monkeypatch.setattr(positions, "compute", None)
    x, gy = normal(2, 8, 64, 28, 28).astype("f").clip(0 if rectified else None, None)
    convolved("numba", x, normal(64, 64, 3, 3).astype("f"), gy, pad=1)
    assert used == KERNELS
