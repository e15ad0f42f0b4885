import numpy as np
import pytest
import torch

from nnunet_mambaformer.training.data import case_cache
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.patch_schedule import PatchSchedule, scale_patch_size
from tests.training.data.helpers import PATCH, create_loader

SMALL_PATCH = (8, 12, 8)


@pytest.mark.parametrize(
    ("patch_size", "scale", "multiples", "expected"),
    [
        ((128, 160, 112), 0.5, (16, 16, 16), (64, 80, 64)),
        ((64, 64, 64), 0.75, (16, 16, 16), (48, 48, 48)),
        ((64, 64, 64), 0.1, (16, 16, 16), (32, 32, 32)),
        ((20, 250, 250), 0.5, (16, 32, 32), (20, 128, 128)),
        ((50, 61, 47), 1, (16, 16, 16), (50, 61, 47)),
    ],
)
def test_scaled_sizes_fit_the_strides(patch_size, scale, multiples, expected):
    assert scale_patch_size(patch_size, scale, multiples) == expected


@pytest.mark.parametrize("step_count", [1, 2, 3, 7, 30])
def test_training_starts_and_ends_with_the_planned_size(step_count):
    sizes = [PatchSchedule([(1,), (2,), (3,)], step_count).get_size(step)[0] for step in range(step_count)]
    assert sizes[0] == sizes[-1] == 3 and sizes[1:] == sorted(sizes[1:])
    assert step_count < 30 or np.bincount(sizes).tolist() == [0, 9, 10, 11]


def test_a_stage_equals_a_loader_of_its_size_and_prefetching_crosses_stages(dataset):
    schedule = PatchSchedule([SMALL_PATCH, PATCH], 8)
    loader = create_loader(dataset, patch_schedule=schedule, augmentation=None)
    references = {size: create_loader(dataset, patch_size=size, augmentation=None) for size in schedule.sizes}
    for index, size in enumerate([PATCH, *[SMALL_PATCH] * 3, *[PATCH] * 4]):
        actual, expected = (each.load_batch(*divmod(index, 5)) for each in (loader, references[size]))
        assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_the_device_cache_waits_for_a_step_at_the_planned_size(dataset, monkeypatch):
    monkeypatch.setattr(case_cache, "get_spare_device_bytes", lambda device, cached_bytes: 2**30)
    cache = CaseCache(2**30)
    training = create_loader(dataset, cache, patch_schedule=PatchSchedule([SMALL_PATCH, PATCH], 10))
    validation = create_loader(dataset, cache, augmentation=None)
    for index in range(2, 7):  # As after resuming in the first stage.
        assert cache.device_bytes == 0
        training.load_batch(*divmod(index, 5))
        if index < 5:
            validation.load_batch(0, index)
    assert cache.device_bytes > 0
