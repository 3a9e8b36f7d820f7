"""The memory pool: it reuses memory, keeps to its bound, and leaves the rest of the process alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import minigrad
import minigrad.functions as F
from minigrad.backends import memory
from minigrad.backends.dispatch import cpu_kernels
from minigrad.backends.memory import pooled

from .test_backends import python

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

START = """
    import os, numpy as np, minigrad.functions as F
    from minigrad.backends.memory import LIMIT, pooled
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
    F.linear(np.ones((4, 4), "f"), np.ones((4, 4), "f"))
"""


@pytest.fixture(autouse=True)
def started():
    assert cpu_kernels() == "numba"


def test_the_handler_is_current_only_inside_even_after_an_error():
    with pytest.raises(ZeroDivisionError):
        pooled(divmod, 1, 0)
    array = pooled(np.ones, memory.SMALLEST)
    assert (get_handler_name(array), get_handler_name()) == ("minigrad", "default_allocator")
    assert array.base is None and array.flags.owndata


def test_freed_memory_is_used_again_and_neighbours_join():
    code = """
    parts = [pooled(np.ones, 1 << 20, "u1") for _ in range(3)]
    first = parts[0].ctypes.data
    del parts
    zeros = pooled(np.zeros, 3 << 20, "u1")
    print(zeros.ctypes.data == first, first % 64, zeros.any())
    """
    assert python(START + code) == "True 0 False"


def test_arrays_that_threads_make_resize_and_free_never_overlap():
    def churn(seed):
        rng, kept = np.random.default_rng(seed), {}
        for step in range(400):
            slot, size = rng.integers(20), int(2 ** rng.uniform(8, 19))
            if slot in kept:
                array, value = kept.pop(slot)
                same = min(len(array), size)
                if step % 3 == 0:
                    array.resize(size, refcheck=False)
                assert (array[:same] == value).all()
            kept[slot] = np.full(size, 1000 * seed + step, np.int32), 1000 * seed + step

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda seed: pooled(churn, seed), range(3)))


def test_an_impossible_size_is_a_memory_error():
    for make in (np.empty, np.zeros):
        with pytest.raises(MemoryError):
            pooled(make, 1 << 62, "u1")


@linux
def test_the_pool_keeps_no_more_than_its_limit():
    code = """
    before = resident()
    arrays = [pooled(np.ones, 40 << 20, "u1") for _ in range(LIMIT // (40 << 20) + 3)]
    print(all(array.all() for array in arrays))
    del arrays
    print(resident() - before <= LIMIT)
    """
    assert python(START + code).split() == ["True", "True"]


@linux
def test_other_code_gives_back_what_it_frees():
    code = """
    before, large, small = resident(), [], []
    for _ in range(50):
        large.append(np.ones(500_000))
        small.append(np.ones(3000))
    del large
    print((resident() - before) >> 20)
    """
    assert int(python(START + code)) < 20  # of 200


@linux
def test_a_forked_child_has_its_own_copy():
    code = """
    array = pooled(np.ones, 1 << 20)
    if os.fork() == 0:
        array[:] = 2
        os._exit(0)
    os.wait()
    print(array.max())
    """
    assert python(START + code) == "1.0"


def test_forwards_and_backwards_use_the_pool():
    x = minigrad.Variable(np.ones(memory.SMALLEST))
    y = F.exp(x)
    (gx,) = minigrad.grad([y], [x], [x.array])
    F.sum(y).backward()
    assert {get_handler_name(a) for a in (y.array, gx.array, x.grad)} == {"minigrad"}


@linux
def test_the_pool_takes_a_small_share_of_a_limit_on_the_process():
    limit = """
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    """
    code = """
    from numpy._core.multiarray import get_handler_name
    arrays = [pooled(np.empty, 30 << 20, "u1") for _ in range(8)]
    gaps = np.diff([array.ctypes.data for array in arrays])
    print(get_handler_name(arrays[0]), list(gaps == gaps[0]).index(False) + 1)
    """
    assert python(limit + START + code) == "minigrad 4"
