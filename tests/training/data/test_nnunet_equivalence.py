"""With the random parameters that nnU-Net's loader sampled, the device loader returns the same batch."""

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from scipy import ndimage

from nnunet_mambaformer.training.data import resampling
from nnunet_mambaformer.training.data.augmentation import Augmentation
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.sampling import WindowSampler
from tests.training.data.helpers import (
    FLAT_PATCH,
    LABELS,
    PATCH,
    ParameterRecorder,
    create_augmentation,
    create_loader,
    create_nnunet_transforms,
    generate_case,
    write_dataset,
)


def replay_batches(dataset, monkeypatch, patch, labels, augmentation, count):
    """Yield nnU-Net's batch, the device loader's for the same parameters, those parameters, and the window start."""
    transforms = create_nnunet_transforms(patch, augmentation, labels)
    for step in transforms.transforms:
        for attribute in {"apply_probability", "p_rotation", "p_scaling"} & vars(step).keys():
            setattr(step, attribute, 0.5)
    recorder = ParameterRecorder(transforms)
    window = augmentation.initial_patch_size if augmentation else patch
    nnunet_loader = nnUNetDataLoader(dataset, 1, window, patch, labels, 0.5, None, None, True, transforms)
    get_bbox, starts = nnunet_loader.get_bbox, []
    nnunet_loader.get_bbox = lambda *args: starts.append(get_bbox(*args)) or starts[-1]
    monkeypatch.setattr("nnunetv2.training.dataloading.data_loader.threadpool_limits", lambda **_: torch.no_grad())
    monkeypatch.setattr(WindowSampler, "sample_start", lambda *_: np.array(starts[-1][0]))
    cache = CaseCache(2**30)
    for _ in range(count):
        expected, parameters = nnunet_loader.generate_train_batch(), recorder.pop_parameters()
        monkeypatch.setattr(Augmentation, "sample_parameters", lambda *_, parameters=parameters: parameters)
        settings = {"patch_size": patch, "label_manager": labels, "augmentation": augmentation}
        loader = create_loader(dataset, cache, batch_size=1, **settings)
        batch = loader.load_batch(0, 0)
        loader.close()
        yield expected, batch, parameters, np.array(starts[-1][0])


@pytest.mark.parametrize(
    ("patch", "shape", "kind", "masks", "slab"),
    [
        (PATCH, (40, 44, 37), "regions", (True, False, True), 2**21),
        (PATCH, (23, 20, 18), "plain", (True, True, True), 800),
        (PATCH, (11, 25, 8), "regions, ignore", (False, False, False), 100),
        (FLAT_PATCH, (9, 40, 33), "plain, ignore", (True, False, True), 1100),
    ],
)
def test_training_batch(tmp_path, monkeypatch, patch, shape, kind, masks, slab):
    monkeypatch.setattr(resampling, "_CPU_SLAB_VOXELS", slab)
    dataset = write_dataset(tmp_path, [generate_case(shape, LABELS[kind])], LABELS[kind])
    augmentation = create_augmentation(patch, use_mask_for_norm=masks)
    assert augmentation.dummy_2d == (patch == FLAT_PATCH)
    used_transforms, mismatch_count, voxel_count = set(), 0, 0
    for expected, batch, parameters, _ in replay_batches(dataset, monkeypatch, patch, LABELS[kind], augmentation, 30):
        used_transforms |= parameters.intensity.keys()
        assert batch["target"].dtype == expected["target"].dtype
        assert batch["target"].shape == expected["target"].shape
        differs = (batch["target"] != expected["target"]).any(1)
        # A voxel that only one loader puts outside the mask is 0 there, in every masked channel.
        differs |= ((batch["data"] == 0) != (expected["data"] == 0))[:, list(masks)].any(1) & (
            (batch["data"] - expected["data"]).abs().amax(1) > 1e-3
        )
        assert parameters.matrix is not None or not differs.any()
        same = ~differs[0]
        torch.testing.assert_close(batch["data"][..., same], expected["data"][..., same], atol=1e-3, rtol=0)
        mismatch_count, voxel_count = mismatch_count + differs.sum(), voxel_count + differs.numel()
    assert len(used_transforms) == 7
    # nnU-Net rounds the labels' weights to half precision, so near ties can fall the other way.
    assert mismatch_count / voxel_count < 2e-4


@pytest.mark.parametrize("kind", LABELS)
def test_validation_batch(tmp_path, monkeypatch, kind):
    dataset = write_dataset(tmp_path, [generate_case((25, 17, 14), LABELS[kind])], LABELS[kind])
    for expected, batch, *_ in replay_batches(dataset, monkeypatch, PATCH, LABELS[kind], None, 6):
        for key in ("data", "target"):
            torch.testing.assert_close(batch[key], expected[key], atol=0, rtol=0)


def test_small_structures_and_labels_above_127(tmp_path, monkeypatch):
    """Each label is interpolated only within its bounding box, which must not clip it."""
    image, seg = generate_case((20, 22, 18), LABELS["plain"])
    seg = np.zeros_like(seg, dtype=np.int16)
    for index, (d, h, w) in enumerate(np.random.randint(0, 17, (25, 3))):
        seg[0, d : d + 3, h : h + 2, w : w + 3] = 120 + index
    dataset = write_dataset(tmp_path, [(image, seg)])
    augmentation = create_augmentation(PATCH)
    padded = np.pad(seg[0], 40, constant_values=-1)
    max_label = 0
    for expected, batch, parameters, start in replay_batches(
        dataset, monkeypatch, PATCH, LABELS["plain"], augmentation, 15
    ):
        max_label = max(max_label, expected["target"].max())
        differs = np.flip((expected["target"] != batch["target"])[0, 0].numpy(), parameters.mirror_axes)
        centre = 40 + start + (np.array(augmentation.initial_patch_size) - 1) / 2
        for index in np.argwhere(differs):
            # nnU-Net rounds the weights to float16, so it may differ only where the two largest are within that error.
            position = centre + parameters.matrix @ (index - (np.array(PATCH) - 1) / 2)
            neighbours = padded[tuple(slice(int(value), int(value) + 2) for value in position)]
            weights = sorted(
                ndimage.map_coordinates(1.0 * (neighbours == label), position[:, None] % 1, order=1).item()
                for label in np.unique(neighbours)
            )
            assert weights[-1] - weights[-2] < 2**-10, weights
    assert max_label > 127
