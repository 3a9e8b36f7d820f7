"""Every kind of NumPy index, in every mixture."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from minigrad.cuda import to_cpu

import minigrad.functions as F
from minigrad import Variable, grad

SHAPE = (3, 3, 2, 3)
places = st.integers(-3, 3)
shapes = st.sampled_from([(), (0,), (1,), (3,), (2, 1), (3, 2), (3, 3)])
integer_arrays = arrays.arrays(st.sampled_from([np.int8, np.int64]), shapes, elements=st.integers(-2, 2))
masks = arrays.arrays(bool, shapes)
parts = st.one_of(
    places,
    places.map(np.int16),
    st.slices(3),
    st.sampled_from([None, Ellipsis, True, False, np.True_, range(2), (1, 0), 0.5]),
    integer_arrays,
    arrays.arrays(np.uint64, shapes, elements=st.integers(0, 3)),
    masks,
    (integer_arrays | masks).map(np.ndarray.tolist),
)


@settings(max_examples=400)
@given(parts | st.lists(parts, max_size=5).map(tuple), st.booleans())
def test_any_index_reads_and_adds_as_in_numpy(device, index, as_variables):
    cells = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    x, ours = Variable(device.send(cells + 0.5)), index
    if as_variables and isinstance(index, tuple):
        ours = tuple(Variable(device.send(part)) if isinstance(part, np.ndarray) else part for part in index)
    try:
        picked = np.asarray(cells[index])
    except IndexError:
        with pytest.raises(IndexError, match=r"^get_item: slices must fit"):
            x[ours]
        return
    except DeprecationWarning:  # Older NumPy, for an index out of range beside an empty one.
        assume(False)
    y = x[ours]
    assert y.shape == picked.shape
    np.testing.assert_array_equal(to_cpu(y.array), picked + 0.5)
    sums = np.bincount(picked.ravel(), picked.ravel() + 0.5, cells.size).reshape(SHAPE)
    np.testing.assert_array_equal(to_cpu(grad([y], [x], [y.array])[0].array), sums)
    np.testing.assert_array_equal(to_cpu(F.scatter_add(x, ours, y).array), sums + cells + 0.5)


def test_a_slice_with_a_fraction_is_refused_on_every_device(device):
    with pytest.raises(TypeError, match="slice indices must be integers"):
        F.get_item(device.send(np.ones(4)), slice(1.5, None))
