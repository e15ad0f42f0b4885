"""The case cache, cropping and the buffer pool."""

import mmap
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.spatial.spatial import create_affine_matrix_3d
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy

from nnunet_mambaformer.nnunet_compat import load_sampling_locations
from nnunet_mambaformer.training.data.buffer_pool import BufferPool
from nnunet_mambaformer.training.data.case_cache import CaseCache, TrainingCase
from nnunet_mambaformer.training.data.cropping import read_crop
from tests.training.data.helpers import LABELS, collect_class_locations, create_loader, generate_case, write_dataset

CPU = torch.device("cpu")


def test_the_cache_stops_at_max_bytes(tmp_path):
    image, seg = case = generate_case((12, 12, 12), LABELS["plain"])
    dataset = write_dataset(tmp_path, [case] * 6)
    locations = load_sampling_locations(dataset, "case_0")
    size = image.nbytes + seg.nbytes + sum(voxels.nbytes for voxels in locations.values())
    cache = CaseCache(4 * size - 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: cache.open_case(dataset, name), sorted(dataset.identifiers * 4)))
    cases = [cache.open_case(dataset, name) for name in dataset.identifiers]
    assert sum(isinstance(case.image, np.ndarray) for case in cases) == 3
    assert cache.used_bytes == 3 * size
    assert all(np.array_equal(case.image[:], image) for case in cases)


def test_training_and_validation_share_the_cache(dataset):
    cache = CaseCache(2**30)
    training = create_loader(dataset, cache, batch_size=16)
    training.load_batch(0, 0)
    training.close()
    expected = create_loader(dataset, augmentation=None).load_batch(0, 0)
    for file in Path(dataset.source_folder).glob("case_*"):
        file.unlink()
    validation = nnUNetDatasetBlosc2(dataset.source_folder, list(dataset.identifiers))
    assert torch.equal(create_loader(validation, cache, augmentation=None).load_batch(0, 0)["data"], expected["data"])


@pytest.mark.parametrize("unpacked", [False, True])
def test_datasets_in_the_numpy_format(tmp_path, unpacked):
    image, seg = case = generate_case((20, 22, 18), LABELS["regions"])
    expected = create_loader(write_dataset(tmp_path, [case])).load_batch(0, 0)
    np.savez_compressed(tmp_path / "case_0.npz", data=image, seg=seg)
    if unpacked:
        np.save(tmp_path / "case_0.npy", image)
        np.save(tmp_path / "case_0_seg.npy", seg)
    dataset, cache = nnUNetDatasetNumpy(str(tmp_path)), CaseCache(2**30)
    array = cache.open_case(dataset, "case_0").image
    # A thousand mapped cases would run into the limit on open files.
    while array is not None:
        assert not isinstance(array, mmap.mmap)
        array = getattr(array, "base", None)
    for store in (cache, CaseCache(0)):
        assert torch.equal(create_loader(dataset, store).load_batch(0, 0)["data"], expected["data"])


def test_threads_get_their_own_cases_locations_from_a_directory_of_nnunet_2_8(tmp_path):
    expected = {}
    for index in range(4):
        seg = np.zeros((1, 4, 4, 4), np.int8)
        seg[0, index, 1, 2] = 1
        expected[f"case_{index}"] = [[index, 1, 2]]
        (tmp_path / f"case_{index}.pkl").write_bytes(pickle.dumps(collect_class_locations(seg, LABELS["plain"])))
    dataset, names = nnUNetDatasetBlosc2(str(tmp_path), list(expected)), list(expected) * 100
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda name: load_sampling_locations(dataset, name)[1].tolist(), names))
    finally:
        sys.setswitchinterval(switch_interval)
    assert actual == [expected[name] for name in names]


class CountingVolume:
    def __init__(self, shape):
        self.shape, self.voxels = shape, 0

    def __getitem__(self, key):
        part = np.broadcast_to(np.int8(0), self.shape)[key]
        self.voxels += part.size
        return part


@pytest.mark.parametrize(
    ("matrix", "max_shape"),
    [
        (None, (20, 20, 20)),
        # Sample points 0.7 apart span 13.3 voxels, which touches 16 at most.
        (np.eye(3) * 0.7, (16, 16, 16)),
        # Rotated by 30 degrees, a span of 19 grows to 25.95.
        (create_affine_matrix_3d([np.pi / 6, 0, 0], [1] * 3), (21, 28, 28)),
    ],
)
def test_only_the_voxels_under_the_patch_are_read(matrix, max_shape):
    case = TrainingCase(CountingVolume((1, 90, 90, 90)), CountingVolume((1, 90, 90, 90)), {})
    read_crop(case, np.full(3, 20), np.full(3, 40), np.full(3, 20), matrix, BufferPool(CPU))
    assert 0 < case.image.voxels == case.labels.voxels <= np.prod(max_shape)


def test_host_memory_is_reused_once_its_last_view_is_gone():
    buffers = BufferPool(CPU)
    first = buffers.allocate_host((10, 100), torch.float32)
    address, view = first.data_ptr(), first[3]
    del first
    second = buffers.allocate_host((10, 100), torch.float32)
    assert second.data_ptr() != address
    del view
    assert buffers.allocate_host((1900,), torch.int16).data_ptr() == address
