import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9
from nnunet_mambaformer.training.data import case_cache
from nnunet_mambaformer.training.data.augmentation import Augmentation, AugmentationParameters
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.device_loader import DeviceLoader
from tests.training.data.helpers import FLAT_PATCH, LABELS, PATCH, create_augmentation, create_loader

LOCATIONS_FILE = "fg_sampling/locations.b2nd" if IS_NNUNET_2_9 else "case_1.pkl"


def are_equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in ("data", "target"))


def test_layout(dataset):
    batch = create_loader(dataset).load_batch(0, 0)
    assert batch["data"].shape == batch["target"].shape == (2, 3, *PATCH)
    assert batch["data"].is_contiguous(memory_format=torch.channels_last_3d)
    assert batch["target"].is_contiguous()


def test_a_batch_depends_on_neither_order_threads_nor_cache(dataset):
    steps = [(epoch, step) for epoch in range(6) for step in range(5)]
    loader = create_loader(dataset, thread_count=1)
    # Kept without a copy, so this also fails if a later batch reuses an earlier one's memory.
    expected = {key: loader.load_batch(*key) for key in steps}
    other = create_loader(dataset, CaseCache(0), thread_count=5, steps_per_epoch=7)
    for key in [*random.Random(0).sample(steps, len(steps)), steps[0], steps[0]]:
        assert are_equal(other.load_batch(*key), expected[key]), key


@pytest.mark.parametrize("case_count", [1, 2])
def test_a_batch_does_not_depend_on_which_cases_are_on_the_device(dataset, monkeypatch, case_count):
    uncached = create_loader(dataset, CaseCache(0, torch.float16))
    expected = [uncached.load_batch(0, step) for step in range(30)]
    sizes = sorted(2 * np.prod(dataset.load_case(name)[0].shape) for name in dataset.identifiers)[:case_count]
    monkeypatch.setattr(case_cache, "get_spare_device_bytes", lambda device, cached_bytes: sum(sizes) - cached_bytes)
    loader = create_loader(dataset, cache := CaseCache(2**30, torch.float16))
    for step, batch in enumerate(expected):
        assert are_equal(loader.load_batch(0, step), batch), step
        assert step > 0 or cache.device_bytes == 0
    assert 0 < cache.device_bytes <= sum(sizes)


def test_modifying_a_batch_does_not_modify_the_cache(dataset):
    loader = create_loader(dataset, augmentation=None, label_manager=LABELS["plain"])
    first = loader.load_batch(0, 0)
    expected = {key: tensor.clone() for key, tensor in first.items()}
    for tensor in first.values():
        tensor.fill_(9)
    assert are_equal(loader.load_batch(0, 0), expected)


def test_every_part_of_the_key_matters(dataset):
    changes = [{}, {"seed": 1}, {"fold": 1}, {"fold": "all"}, {"rank": 1}, {"augmentation": None}]
    batches = [create_loader(dataset, **change).load_batch(0, 0) for change in changes]
    batches += [create_loader(dataset).load_batch(*key) for key in [(0, 1), (1, 0)]]
    assert len({batch["data"].abs().sum().item() for batch in batches}) == len(batches)


def test_global_generators_are_not_used(dataset):
    def get_states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before, loader = get_states(), create_loader(dataset, batch_size=40)
    loader.load_batch(0, 0)
    loader.close()
    assert get_states() == before


class NoHostTensors(TorchDispatchMode):
    """Fails where a tensor would cross between host and device, which makes the host wait for a GPU.

    Reading a value, or a shape that depends on values, already fails on the meta device.
    """

    uploads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device.type for tensor in tensors}) > 1:
            assert function is torch.ops.aten._to_copy.default, function
            self.uploads += 1
        return result


@pytest.mark.parametrize(("patch", "kind"), [(PATCH, "regions, ignore"), (FLAT_PATCH, "plain")])
def test_the_host_never_waits_for_the_device(dataset, monkeypatch, patch, kind):
    augmentation, rng = create_augmentation(patch), np.random.default_rng(0)
    samples = [augmentation.sample_parameters(rng, 3) for _ in range(200)]
    intensity = {
        name: p for sample in samples for name, p in sample.intensity.items() if all(np.size(v) for v in p.values())
    }
    assert len(intensity) == 7
    all_transforms = AugmentationParameters(
        next(sample.matrix for sample in samples if sample.matrix is not None), intensity, (0, 2)
    )
    monkeypatch.setattr(Augmentation, "sample_parameters", lambda *_: all_transforms)
    # The meta device has no generator, and a list given to torch.tensor bypasses the dispatcher.
    monkeypatch.setattr(torch, "Generator", lambda _: torch.default_generator)
    for name in ("tensor", "as_tensor"):
        monkeypatch.setattr(torch, name, lambda *_, **__: pytest.fail("a tensor was built on the host"))
    loader = create_loader(dataset, patch_size=patch, label_manager=LABELS[kind], device=torch.device("meta"))
    with NoHostTensors() as mode:
        batch = loader.load_batch(0, 0)
    loader.close()
    assert batch["data"].is_meta and batch["target"].is_meta
    assert mode.uploads == 4  # The image and the labels of two samples.


def test_prefetching_continues_into_the_next_epoch(dataset, monkeypatch):
    read, next_epoch_started = DeviceLoader._read_sample, threading.Event()

    def read_and_notify(self, epoch, step, index):
        if (epoch, step) == (1, 0):
            next_epoch_started.set()
        return read(self, epoch, step, index)

    monkeypatch.setattr(DeviceLoader, "_read_sample", read_and_notify)
    create_loader(dataset).load_batch(0, 4)
    assert next_epoch_started.wait(30)


def test_close_ends_the_threads(dataset):
    before, loader = set(threading.enumerate()), create_loader(dataset)
    loader.load_batch(0, 0)
    assert set(threading.enumerate()) - before
    loader.close()
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("max_bytes", [0, 2**30])
@pytest.mark.parametrize("file_name", ["case_1.b2nd", "case_1_seg.b2nd", LOCATIONS_FILE])
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated"])
def test_a_damaged_case_is_named_with_the_cause(dataset, max_bytes, file_name, damage):
    file = Path(dataset.source_folder) / file_name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[: 0 if damage == "empty" else len(content) // 2])
    loader = create_loader(nnUNetDatasetBlosc2(dataset.source_folder, ["case_1"]), CaseCache(max_bytes))
    with pytest.raises(InputError, match=r"Case case_1: .*nnUNetv2_preprocess") as caught:
        loader.load_batch(0, 0)
    loader.close()
    assert f"{type(caught.value.__cause__).__name__}: {caught.value.__cause__}" in str(caught.value)


def test_labels_of_another_shape_are_refused(dataset):
    directory = Path(dataset.source_folder)
    (directory / "case_0_seg.b2nd").replace(directory / "case_1_seg.b2nd")
    with pytest.raises(InputError, match=r"case_1.*\(17, 20, 15\).*\(30, 34, 27\)"):
        create_loader(nnUNetDatasetBlosc2(str(directory), ["case_1"])).load_batch(0, 0)
