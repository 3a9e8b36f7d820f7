"""Winograd's method: where it is used, how accurate it is, and that NaN stays where it belongs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.functions.convolution import jit, methods, winograd

from .guards import guard_programs
from .op_table import convolution
from .op_table.row import normal

FACES = ["convolve", "deconvolve", "weight_gradient"]


@pytest.fixture
def used(monkeypatch):
    """The faces that Winograd's method has given a result for."""
    names, planned = [], jit.planned

    def spy(plan, *arguments):
        if plan is winograd.plan_map:
            names.append(FACES[arguments[3]])
        elif plan is winograd.plan_weight_gradient:
            names.append(FACES[2])
        elif names:
            names.pop()  # It gave up.
        return planned(plan, *arguments)

    monkeypatch.setattr(jit, "planned", spy)
    return names


def faces(kernels, x, W, gy=None, **options):
    leaves = [Variable(x), Variable(W)]
    with minigrad.using_config("cpu_kernels", kernels), np.errstate(invalid="ignore"):
        y = F.convolution_2d(*leaves, **options)
        gy = normal(*y.shape, salt=3).astype("f").astype(y.dtype) if gy is None else gy
        return [v.array for v in (y, *grad([y], leaves, [gy]))]


def test_the_op_tables_samples_reach_all_three_faces(used, request):
    row = convolution.ROWS[0]
    faces("numba", *row.large[0].inputs[:2], **row.large[0].options)
    request.getfixturevalue("small_blocks")
    faces("numba", *row.samples[0].inputs[:2], **row.samples[0].options)
    assert used == 2 * FACES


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
    monkeypatch.setattr(methods, "choose", lambda problem, _: methods.candidates(problem)[points])
    size = max(height, ksize - sum(down)), max(width, ksize - sum(across))
    x, W, before = normal(batch, 8, *size), normal(16, 8, ksize, ksize), len(used)
    options = {"stride": stride, "pad": (down, across), "cover_all": cover_all}
    for actual, expected in zip(*(faces(kernels, x, W, **options) for kernels in ("numba", "numpy"))):
        np.testing.assert_allclose(actual, expected, 0, 1e-11)
    assert used[before:] == FACES


@pytest.mark.parametrize(
    ("shape", "ksize"), [((16, 256, 14, 14), 3), ((1, 64, 100, 100), 3), ((8, 128, 34, 34), 4)]
)
def test_the_float32_error(shape, ksize, used):
    x, W = normal(*shape).astype("f"), normal(shape[1], shape[1], ksize, ksize).astype("f")
    options = {"pad": 1, "stride": ksize - 2}
    for actual, exact in zip(
        faces("numba", x, W, **options), faces("numpy", x.astype("d"), W.astype("d"), **options)
    ):
        assert np.linalg.norm(actual - exact) < (4e-6 if ksize == 3 else 1e-5) * np.linalg.norm(exact)
    assert used == FACES


def test_the_float32_error_of_a_deep_sum(used):
    x, W = normal(8, 2048, 15, 15).astype("f"), normal(64, 2048, 3, 3).astype("f")
    with minigrad.using_config("cpu_kernels", "numpy"):
        exact = F.convolution_2d(x[:1].astype("d"), W, pad=1).array
    assert np.linalg.norm(F.convolution_2d(x, W, pad=1).array[:1] - exact) < 5e-6 * np.linalg.norm(exact)
    assert used == FACES[:1]


def test_with_the_setting_off_a_huge_value_disturbs_no_output_that_does_not_read_it(used):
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
    for actual, expected in zip(faces("numba", *arrays), faces("numpy", *arrays)):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        np.testing.assert_array_equal(np.isinf(actual), np.isinf(expected))
