import pytest
import torch

from ..datasets.test_datasets import noise


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_transform_that_draws_from_torch_gets_new_noise():
    assert len(set(noise(lambda _: torch.rand(()).item()))) == 16
