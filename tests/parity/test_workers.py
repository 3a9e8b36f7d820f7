"""Transforms that draw from torch, in the processes of a MultiprocessIterator."""

import pytest
import torch

from ..backends.test_backends import python
from ..datasets.test_datasets import HOLDERS, noise

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class Uniform:
    def __init__(self, seed):
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def random(self, example=None):
        return torch.rand((), generator=self.generator).item()

    normal = random


@pytest.mark.parametrize("seed", [None, 1])
def test_each_example_of_each_iterator_has_new_noise(seed):
    assert len({*noise(Uniform(seed).random), *noise(Uniform(seed).random)}) == 32


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_transforms_own_generator_gives_the_same_noise_in_any_number_of_processes(holder):
    first, second, other = (
        noise(HOLDERS[holder](lambda seed=seed: Uniform(seed)), n, seed=0)
        for n, seed in [(1, 1), (2, 1), (2, 2)]
    )
    assert first == second and len({*first, *other}) == 32


def test_a_generator_that_an_example_seeds_keeps_its_seed():
    held = torch.Generator()
    for transform in (
        lambda i: Uniform(i).random(),
        lambda i: torch.rand((), generator=held.manual_seed(i)).item(),
    ):
        assert noise(transform) == list(map(transform, range(8))) * 2


def test_a_transform_that_imports_torch():
    code = """
        from tests.datasets.test_datasets import noise
        print(len(set(noise(lambda _: __import__("torch").rand(()).item()))))
    """
    assert python(code, PYTHONWARNINGS="ignore") == "16"
