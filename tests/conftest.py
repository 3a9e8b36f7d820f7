import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import minigrad
from minigrad.backends import blocks, threads

# The same examples on every run, and no clock. The fixtures below hold no state between examples.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_initializers():
    np.random.seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks so small that test-sized inputs are cut into many, on three threads."""
    for name, value in {"STREAM": 16, "PRODUCT": 16, "SCRATCH": 64, "PANEL": 2}.items():
        monkeypatch.setattr(blocks, name, value)
    monkeypatch.setattr(threads, "pool", threads.Pool(3))


@pytest.fixture(params=["numpy", "numba", "numpy-blocks", "numba-blocks"])
def implementation(request):
    """Each CPU implementation, with the real block sizes and with small ones."""
    name, _, blocked = request.param.partition("-")
    if blocked:
        request.getfixturevalue("small_blocks")
    with minigrad.using_config("cpu_kernels", name):
        yield name
