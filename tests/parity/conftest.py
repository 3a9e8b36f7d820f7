import pytest


@pytest.fixture
def place(device):
    """`device`, as torch spells it."""
    return str(device)
