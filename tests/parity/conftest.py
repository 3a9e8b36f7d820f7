import importlib.util

import pytest

# The test extra cannot hold torch, whose CUDA libraries clash with its own. .ci/check-parity runs these.
collect_ignore_glob = [] if all(map(importlib.util.find_spec, ["torch", "torchvision"])) else ["test_*.py"]


@pytest.fixture
def place(device):
    """`device`, as torch spells it."""
    return str(device)
