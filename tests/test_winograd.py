"""Winograd's method: where it is used, how accurate it is, and that NaN stays where it belongs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad
import minigrad.functions as F
from minigrad import Variable, grad
from minigrad.functions.convolution import winograd

from .op_table import convolution
from .op_table.row import normal

FACES = ["convolve", "deconvolve", "weight_gradient"]


@pytest.fixture
def used(monkeypatch):
    """The faces that Winograd's method has given a result for."""
    names = []

    def spy(name, face):
        def watched(*arguments):
            result = face(*arguments)
            names.extend([name] * (result is not None))
            return result

        return watched

    for name in FACES:
        monkeypatch.setattr(winograd, name, spy(name, getattr(winograd, name)))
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


@pytest.mark.parametrize("method", winograd.METHODS, ids=["F(4, 3)", "F(5, 3)"])
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 11),
    st.integers(1, 45),
    sides,
    sides,
)
def test_any_size_and_padding(
    small_blocks, used, monkeypatch, method, batch, inputs, outputs, height, width, down, across
):
    monkeypatch.setattr(winograd, "METHODS", (method, method))
    size = max(height, 3 - sum(down)), max(width, 3 - sum(across))
    x, W, before = normal(batch, inputs, *size), normal(outputs, inputs, 3, 3), len(used)
    for actual, expected in zip(
        *(faces(kernels, x, W, pad=(down, across)) for kernels in ("numba", "numpy"))
    ):
        np.testing.assert_allclose(actual, expected, 0, 1e-11)
    assert used[before:] == FACES


@pytest.mark.parametrize("shape", [(16, 256, 14, 14), (1, 64, 100, 100)])
def test_the_float32_error(shape, used):
    x, W = normal(*shape).astype("f"), normal(shape[1], shape[1], 3, 3).astype("f")
    for actual, exact in zip(
        faces("numba", x, W, pad=1), faces("numpy", x.astype("d"), W.astype("d"), pad=1)
    ):
        assert np.linalg.norm(actual - exact) < 4e-6 * np.linalg.norm(exact)
    assert used == FACES


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("operand", range(3))
def test_a_bad_value_reaches_only_what_the_direct_method_gives_it_to(poison, operand, small_blocks):
    arrays = [0.01 * normal(*shape).astype("f") for shape in [(2, 2, 9, 9), (3, 2, 3, 3), (2, 3, 7, 7)]]
    arrays[operand][1, 1, 2, 0] = poison
    for actual, expected in zip(faces("numba", *arrays), faces("numpy", *arrays)):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        np.testing.assert_array_equal(np.isinf(actual), np.isinf(expected))
