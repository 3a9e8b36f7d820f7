"""Gradients are returned without a copy, and added to in place, only if nothing else refers to them."""

import mmap
import pickle
import subprocess
import sys

import numpy as np
import pytest
from minigrad.cuda import to_cpu

import minigrad
import minigrad.functions as F
from minigrad import Variable, as_variable, grad

from ..op_table.row import normal
from ..op_table.test_op_table import channels_last, flipped, fortran, with_gaps
from ..pages import ROOT
from ..transfer import send_with_strides
from .nodes import linear_op

SHAPE = (2, 8, 40, 40)


def gradient_from(*makers, x=None, gives_up=False):
    """The gradient of `x` through one op for each of `makers`, whose backward returns what that makes."""
    x = Variable(np.zeros(SHAPE)) if x is None else x
    ops = [linear_op(1, lambda _, f=f: as_variable(f()), gives_up_gradients=gives_up) for f in makers]
    return grad([op(x) for op in ops], [x])[0].array


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.reshape(-1).reshape(SHAPE)])
@pytest.mark.parametrize("terms", [1, 3])
def test_an_owned_gradient_is_summed_in_place_and_not_copied(view, terms):
    addresses = []

    def fresh():
        array = np.ones(SHAPE)
        addresses.append(array.ctypes.data)
        return view(array)

    gradient = gradient_from(*[fresh] * terms, gives_up=True)
    assert gradient.ctypes.data == addresses[0] and (gradient == terms).all()


@pytest.mark.parametrize(
    "give",
    [
        lambda kept: kept,
        lambda kept: kept.array,
        lambda kept: kept.array[...],
        lambda kept: np.asarray(memoryview(kept.array)),
    ],
)
@pytest.mark.parametrize("terms", [1, 2])
def test_a_shared_gradient_is_copied_and_not_written(give, terms):
    kept = Variable(np.ones(SHAPE))
    gradient = gradient_from(*[lambda: give(kept)] * terms)
    assert not np.shares_memory(gradient, kept.array)
    assert (kept.array == 1).all() and (gradient == terms).all()


@pytest.mark.parametrize(
    "make", [lambda: np.broadcast_to(np.ones(40), SHAPE), lambda: np.ones((9, *SHAPE))[0]]
)
def test_a_gradient_is_writable_and_pins_no_larger_array(make):
    gradient = gradient_from(make, gives_up=True)
    assert gradient.flags.writeable and gradient.base is None
    assert (gradient_from(make, make, gives_up=True) == 2).all()


def test_one_array_for_both_operands_an_input_asked_for_twice_and_a_kept_gradient():
    x, z = Variable(normal(*SHAPE)), Variable(normal(*SHAPE))
    h = x + z
    arrays = [g.array for g in grad([F.sum((h + h + x) * 2)], [x, z, x, h])]
    assert [set(array.flat) for array in arrays] == [{6}, {4}, {6}, {4}]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_views_of_a_kept_gradient_or_of_the_callers_are_not_written():
    x, kept, gy = Variable(np.ones(SHAPE)), [], np.ones(SHAPE)
    other = x * 5
    y = linear_op(1, lambda g: kept.append(g) or g)(x.reshape(-1))
    (gx,) = grad([y * 2, other, x.T.T], [x], [None, None, gy])
    assert (gx.array == 8).all() and (kept[0].array == 2).all() and (gy == 1).all()


def test_a_gradient_that_was_asked_for_on_the_way_is_not_written():
    x = Variable(np.ones(SHAPE))
    other, h = x * 5, x.reshape(-1)
    gx, gh = grad([h * 2, other], [x, h])
    assert (gx.array == 7).all() and (gh.array == 2).all()


def mapped(values, path):
    np.save(path / "seed.npy", values)
    return np.load(path / "seed.npy", mmap_mode="r+")


def in_buffer(buffer, values):
    array = np.ndarray(values.shape, values.dtype, buffer)
    array[...] = values
    return array


# Arrays whose `base` does not lead to their memory's owner.
FOREIGN = {
    "plain": lambda a, path: a.copy(),
    "pickle": lambda a, path: pickle.loads(pickle.dumps(a, 4)),
    "pickle 5": lambda a, path: pickle.loads(pickle.dumps(a, 5)),
    "dlpack": lambda a, path: np.from_dlpack(a.copy()),
    "memoryview": lambda a, path: np.asarray(memoryview(a.copy())),
    "bytearray": lambda a, path: in_buffer(bytearray(a.nbytes), a),
    "mmap": lambda a, path: in_buffer(mmap.mmap(-1, a.nbytes), a),
    "file": mapped,
    "as_strided": lambda a, path: np.lib.stride_tricks.as_strided(a.copy()),
    "subclass": lambda a, path: a.copy().view(np.recarray),
    "slice": lambda a, path: np.stack([a, a])[1],
}
# Linear ops, for arrays (m is numpy) and Variables (m is F) of shape (12, 12).
LINEAR = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - b,
    lambda m, a, b: a * 3,
    lambda m, a, b: a.T,
    lambda m, a, b: a[::-1],
    lambda m, a, b: (a.reshape(-1) + b.reshape(-1)).reshape(12, 12),
    lambda m, a, b: a.reshape(3, 48).reshape(12, 12) + b,
    lambda m, a, b: m.vstack([a[:5], b[5:]]),
    lambda m, a, b: m.vstack([a, b]).reshape(2, 12, 12)[1],
    lambda m, a, b: m.broadcast_to(a[3], (12, 12)),
]


def check_random_graphs(rng, device, make_seed):
    """Whole numbers through linear ops, so `<seed, f(v)> = <gradient, v>` holds exactly."""

    def run(m, values):
        for op, a, b in program:
            values.append(LINEAR[op](m, values[a], values[b]))
        return values[-2:]

    for _ in range(25):
        program = [
            (rng.integers(len(LINEAR)), *rng.integers(n, size=2)) for n in range(2, rng.integers(4, 9))
        ]
        values, vs = rng.integers(-99, 100, (2, 2, 12, 12)).astype(float)
        expected = (values * run(np, list(vs))).sum()
        xs, seeds = [Variable(device.send(v)) for v in vs], [make_seed(v, i) for i, v in enumerate(values)]
        ys, found = run(F, list(xs)), []
        found.append([g.array for g in grad(ys, xs, seeds, unused="zeros")])
        for y, seed in zip(ys, seeds):
            y.grad = seed
            y.backward()
        found.append([x.grad for x in xs])
        for gradients in found:
            assert sum((to_cpu(g) * v).sum() for g, v in zip(gradients, vs) if g is not None) == expected
            with minigrad.using_device(device):
                for gradient in gradients:
                    if gradient is not None:
                        gradient.fill(np.nan)
        np.testing.assert_array_equal([to_cpu(seed) for seed in seeds], values)


@pytest.mark.parametrize("kind", FOREIGN)
def test_random_graphs_never_write_to_a_seed(kind, rng, tmp_path):
    for name in "01":
        (tmp_path / name).mkdir()
    check_random_graphs(rng, minigrad.get_device("cpu"), lambda a, i: FOREIGN[kind](a, tmp_path / str(i)))


@pytest.mark.parametrize("layout", [np.copy, fortran, flipped, with_gaps])
def test_random_graphs_never_write_to_a_view(layout, rng, device):
    check_random_graphs(rng, device, lambda a, i: send_with_strides(layout(a), device))


def test_a_view_with_another_base_is_still_the_callers():
    view = linear_op(1, lambda g: Variable(np.asarray(memoryview(g.array))), gives_up_gradients=True)
    x, gy = Variable(np.zeros(4)), np.ones(4)
    (gx,) = grad([view(x), x * 2], [x], [gy, gy])
    assert (gx.array == 3).all() and (gy == 1).all()


def test_an_import_under_a_tracer_changes_nothing():
    code = """
import sys
def tracer(frame, event, arg):
    if "minigrad" in frame.f_code.co_filename:
        frame.f_locals
        return tracer
sys.settrace(tracer)
import minigrad, numpy as np
sys.settrace(None)
p, q = minigrad.Variable(np.ones((200, 100))), minigrad.Variable(np.ones(20000))
u, v = p * 5, q * 7
minigrad.functions.sum((p.reshape(-1) + q) * 2 + u.reshape(-1) + v).backward()
gy = np.ones(20000)
print(p.grad[0, 0], q.grad[0], minigrad.grad([q + 1], [q], [gy])[0].array is gy)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).decode().strip() == "7.0 9.0 False"


@pytest.mark.parametrize("given", [np.copy, channels_last])
@pytest.mark.parametrize("layout", [np.copy, channels_last])
def test_a_gradient_has_the_layout_of_its_variable(given, layout, implementation, device):
    x = Variable(send_with_strides(layout(normal(*SHAPE)), device))
    gradient = gradient_from(lambda: send_with_strides(given(normal(*SHAPE, salt=1)), device), x=x)
    assert gradient.strides == x.array.strides
    np.testing.assert_array_equal(minigrad.cuda.to_cpu(gradient), normal(*SHAPE, salt=1))
