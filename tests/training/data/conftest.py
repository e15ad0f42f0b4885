import numpy as np
import pytest
import torch

from tests.training.data.helpers import LABELS, generate_case, write_dataset


@pytest.fixture(autouse=True)
def seed_global_generators():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def dataset(tmp_path):
    """Three cases: larger than the patch, about as large, and smaller."""
    shapes = [(30, 34, 27), (17, 20, 15), (11, 15, 9)]
    cases = [generate_case(shape, LABELS["regions"], seed) for seed, shape in enumerate(shapes)]
    return write_dataset(tmp_path, cases, LABELS["regions"])
