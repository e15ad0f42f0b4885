"""The device loader's random parameters have the same distributions as those of nnU-Net's loader."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9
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


def assert_same_distribution(actual, expected, name):
    actual, expected = np.array(actual, float).round(5), np.array(expected, float).round(5)
    assert stats.ks_2samp(actual, expected, method="asymp").pvalue > 1e-4, name


def tabulate_parameters(samples):
    table = defaultdict(list)
    for sample in samples:
        table["mirror"].append(sum(2**axis for axis in sample.mirror_axes))
        table["warped"].append(sample.matrix is not None)
        table["intensity transforms"].append(len(sample.intensity))
        if sample.matrix is not None:
            table["volume"].append(np.linalg.det(sample.matrix))
            for index, entry in np.ndenumerate(sample.matrix):
                table[f"matrix {index}"].append(entry)
        for name, parameters in sample.intensity.items():
            table[name].append(1)
            for key in parameters.keys() - {"seed"}:
                values = np.array(np.asarray(parameters[key]), float, ndmin=1)
                table[name, key, "count"].append(len(values))
                for row in values.reshape(len(values), -1) if len(values) else []:
                    # The range distinguishes one value for all axes from one value per axis.
                    table[name, key, "spread"].append(np.ptp(row))
                    for axis, value in enumerate(row):
                        table[name, key, axis].append(value)
    return table


@pytest.mark.parametrize("patch", [PATCH, FLAT_PATCH])
def test_transform_parameters(patch):
    count, augmentation, rng = 4000, create_augmentation(patch), np.random.default_rng(0)
    transforms = create_nnunet_transforms((2, 2, 2), augmentation, LABELS["plain"])
    recorder, expected = ParameterRecorder(transforms), []
    for step in transforms.transforms:
        for method_name in ("_apply_to_image", "_apply_to_segmentation"):
            if "Convert" not in type(step).__name__:
                setattr(getattr(step, "transform", step), method_name, lambda volume, **_: volume)
    sample = {"image": torch.zeros(3, 2, 2, 2), "segmentation": torch.zeros(1, 2, 2, 2)}
    for _ in range(count):
        transforms(**sample)
        expected.append(recorder.pop_parameters())
    actual, expected = (
        tabulate_parameters(augmentation.sample_parameters(rng, 3) for _ in range(count)),
        tabulate_parameters(expected),
    )

    assert actual.keys() == expected.keys()
    for key in expected:
        assert_same_distribution(actual[key], expected[key], key)
        if isinstance(key, tuple):
            extremes = [[min(table[key]), max(table[key])] for table in (actual, expected)]
            np.testing.assert_allclose(*extremes, atol=0.1 * np.ptp(expected[key]), err_msg=str(key))
    for name in expected.keys() & {key[0] for key in expected if isinstance(key, tuple)}:
        counts = [[len(table[name]), count - len(table[name])] for table in (actual, expected)]
        assert stats.chi2_contingency(counts).pvalue > 1e-3, name


def test_no_mirroring_where_the_trainer_allows_none():
    augmentation, rng = create_augmentation(PATCH, mirror_axes=None), np.random.default_rng(0)
    assert {augmentation.sample_parameters(rng, 1).mirror_axes for _ in range(20)} == {()}


@pytest.mark.parametrize("kind", ["plain", "regions, ignore"])
@pytest.mark.parametrize("foreground", [False, True])
@pytest.mark.parametrize("content", ["tumour", "background", "unannotated"])
@pytest.mark.parametrize("window", [PATCH, (27, 30, 24)])
@pytest.mark.filterwarnings("ignore:.*No annotated pixels")
def test_window_positions(tmp_path, kind, foreground, content, window):
    labels, shape, rng = LABELS[kind], (22, 15, 13), np.random.default_rng(0)
    image, seg = generate_case(shape, labels)
    if content != "tumour":
        seg[:] = 0 if content == "background" else 4
    dataset = write_dataset(tmp_path, [(image, seg)], labels)
    case = CaseCache(0).open_case(dataset, "case_0")
    loader = nnUNetDataLoader(dataset, 1, window, PATCH, labels)
    sampler = WindowSampler(PATCH, window, labels)
    actual = np.array([sampler.sample_start(rng, case, foreground) for _ in range(600)])
    if IS_NNUNET_2_9:
        arguments = "case_0", shape, foreground
    else:
        arguments = shape, foreground, dataset.load_case("case_0")[3]["class_locations"]
        # 2.8.1 clamps windows at the lower border only; the sampler follows 2.9, which does not clamp.
        actual = actual.clip(min=(np.minimum(PATCH, shape) - window) // 2)
    expected = np.array([loader.get_bbox(*arguments)[0] for _ in range(600)])
    for axis in range(3):
        assert_same_distribution(actual[:, axis], expected[:, axis], axis)
    if content == "unannotated":
        assert np.array_equal([actual.min(0), actual.max(0)], [expected.min(0), expected.max(0)])


@pytest.mark.parametrize("corner", [0, 19])
def test_a_foreground_voxel_at_either_border_is_centred(tmp_path, corner):
    seg = np.zeros((1, 20, 20, 20), np.int8)
    seg[0, corner, corner, corner] = 1
    dataset = write_dataset(tmp_path, [(seg.astype(np.float32), seg)])
    assert load_centre_labels(dataset, 2, oversample_foreground_percent=1).all()


@pytest.fixture
def single_voxel_dataset(tmp_path):
    """A case with one foreground voxel, which is at a patch's centre only if foreground was oversampled."""
    seg = np.zeros((1, 40, 40, 40), np.int8)
    seg[0, 20, 21, 22] = 1
    return write_dataset(tmp_path, [(seg.astype(np.float32), seg)])


def load_centre_labels(dataset, steps, **settings):
    loader = create_loader(dataset, patch_size=(5, 5, 5), augmentation=None, **settings)
    return torch.stack([loader.load_batch(0, step)["target"][:, 0, 2, 2, 2] for step in range(steps)])


@pytest.mark.parametrize(("batch_size", "world_size"), [(2, 1), (5, 1), (2, 2), (7, 3), (12, 4)])
def test_oversampling_over_all_ranks(single_voxel_dataset, monkeypatch, batch_size, world_size):
    centre_labels = []
    for rank in range(world_size):
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: world_size)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        plans = SimpleNamespace(batch_size=batch_size)
        trainer = object.__new__(nnUNetTrainer)
        vars(trainer).update(
            is_ddp=world_size > 1, configuration_manager=plans, global_rank=rank, world_size=world_size
        )
        trainer.oversample_foreground_percent = 0.33
        trainer._set_batch_size_and_oversample()
        fraction = trainer.oversample_foreground_percent
        centre_labels.append(
            load_centre_labels(
                single_voxel_dataset,
                3,
                batch_size=trainer.batch_size,
                oversample_foreground_percent=fraction,
                rank=rank,
            )
        )
    expected = nnUNetDataLoader(single_voxel_dataset, batch_size, PATCH, PATCH, LABELS["plain"], 0.33)
    assert (
        torch.cat(centre_labels, 1).tolist() == [[expected.get_do_oversample(index) for index in range(batch_size)]] * 3
    )


def test_probabilistic_oversampling(single_voxel_dataset):
    fractions = (
        load_centre_labels(single_voxel_dataset, 200, probabilistic_oversampling=True, steps_per_epoch=200)
        .float()
        .mean(0)
    )
    assert fractions.tolist() == pytest.approx([0.33, 0.33], abs=0.1)


def test_cases_are_sampled_uniformly(tmp_path):
    seg = np.zeros((1, 5, 5, 5), np.int8)
    cases = [(np.full(seg.shape, index, np.float32), seg) for index in range(4)]
    loader = create_loader(write_dataset(tmp_path, cases), patch_size=(5, 5, 5), augmentation=None, batch_size=200)
    counts = loader.load_batch(0, 0)["data"][:, 0, 2, 2, 2].long().bincount(minlength=4)
    assert stats.chisquare(counts).pvalue > 1e-3
