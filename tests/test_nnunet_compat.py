"""Each function against the installed nnU-Net. CI runs this file with 2.8.1 and with 2.9."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mambaformer import nnunet_compat
from nnunet_mambaformer.errors import InputError, UnsupportedModelError
from nnunet_mambaformer.utils.filesystem import read_json
from tests.fixtures import limit_intensity_samples


def test_importing_loads_neither_torch_nor_nnunet():
    script = "import sys, nnunet_mambaformer.nnunet_compat; sys.exit(bool({'torch', 'nnunetv2'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_saving_replaces_the_other_format_and_truncation_is_detected(tmp_path):
    for suffix in nnunet_compat.CHECKPOINT_SUFFIXES:
        (tmp_path / f"checkpoint_best{suffix}").write_text("stale")
    weights = {"weight": torch.arange(6.0)}
    nnunet_compat.save_checkpoint({"network_weights": weights, "current_epoch": 3}, tmp_path / "checkpoint_best.pth")
    (path,) = tmp_path.iterdir()
    assert (
        path == nnunet_compat.find_checkpoint(tmp_path, "best") == nnunet_compat.get_checkpoint_path(tmp_path, "best")
    )
    assert nnunet_compat.find_checkpoint(tmp_path, "final") is None
    assert nnunet_compat.load_checkpoint(path, ["current_epoch", "absent"]) == {"current_epoch": 3}
    torch.testing.assert_close(nnunet_compat.load_checkpoint(path)["network_weights"], weights)

    content = path.read_bytes()
    for size in [0, *np.random.default_rng(0).integers(len(content), size=30)]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="is damaged"):
            nnunet_compat.load_checkpoint(path)


def test_numpy_scalars_load_and_other_objects_are_refused(tmp_path):
    path, values = tmp_path / "checkpoint_final.pth", [np.float32(0.5), np.float64(1), np.int64(2), np.True_]
    torch.save({"logging": values}, path)
    assert nnunet_compat.load_checkpoint(path) == {"logging": values}
    torch.save({"logging": tmp_path}, path)
    with pytest.raises(UnsupportedModelError, match="could run code"):
        nnunet_compat.load_checkpoint(path)


@pytest.fixture
def workspace(phantom_dataset, tmp_path):
    shutil.copytree(phantom_dataset.root, tmp_path, dirs_exist_ok=True)
    return replace(phantom_dataset, root=tmp_path)


def test_the_fingerprint_is_extracted_in_threads_with_progress(workspace, monkeypatch):
    monkeypatch.setattr("multiprocessing.context.SpawnContext.Pool", lambda *_: pytest.fail("a process was spawned"))
    path, calls = workspace.preprocessed / "dataset_fingerprint.json", []
    expected = read_json(path)
    path.unlink()
    with (
        workspace.set_environment(),
        limit_intensity_samples(),
        nnunet_compat.use_thread_pools(lambda: calls.append(1)),
    ):
        DatasetFingerprintExtractor(workspace.dataset, num_processes=2).run()
    assert (read_json(path), len(calls)) == (expected, 5)


def test_sampling_locations_are_rebuilt_and_lie_in_their_regions(workspace):
    directory = workspace.preprocessed / "nnUNetPlans_3d_fullres"
    plans = PlansManager(str(workspace.preprocessed / "nnUNetPlans.json"))
    label_manager = plans.get_label_manager(read_json(workspace.preprocessed / "dataset.json"))
    cases = nnUNetDatasetBlosc2.get_identifiers(str(directory))
    assert nnunet_compat.has_sampling_locations(directory, cases)
    if nnunet_compat.IS_NNUNET_2_9:
        assert not nnunet_compat.has_sampling_locations(directory, [*cases, "added"])
        (directory / "fg_sampling" / "count.npy").unlink()
        assert not nnunet_compat.has_sampling_locations(directory, cases)
        nnunet_compat.invalidate_sampling_locations(directory)
        assert not nnunet_compat.has_sampling_locations(directory, cases)
    nnunet_compat.update_sampling_locations(directory, label_manager, thread_count=2)
    assert nnunet_compat.has_sampling_locations(directory, cases)

    dataset = nnUNetDatasetBlosc2(str(directory))
    for case in cases:
        labels, locations = dataset.load_case(case)[1][0], nnunet_compat.load_sampling_locations(dataset, case)
        assert len(locations) == 3
        assert all(np.isin(labels[tuple(voxels.T)], region).all() for region, voxels in locations.items())
        assert nnunet_compat.load_case_properties(dataset, case)["shape_before_cropping"] == (24, 28, 26)


def test_preprocessing_for_inference_equals_run_case_npy(phantom_dataset):
    plans = PlansManager(str(phantom_dataset.preprocessed / "nnUNetPlans.json"))
    configuration, dataset_json = plans.get_configuration("3d_fullres"), read_json(phantom_dataset.raw / "dataset.json")
    preprocessor = configuration.preprocessor_class(verbose=False)
    images = np.pad(np.random.default_rng(0).uniform(1, 2, (4, 6, 7, 8)), [(0, 0), *[(2, 1)] * 3])
    arguments = plans, configuration, dataset_json
    expected, _, expected_properties = preprocessor.run_case_npy(images, None, {"spacing": [2, 1.5, 1]}, *arguments)
    actual, properties = nnunet_compat.preprocess_images(preprocessor, images, {"spacing": [2, 1.5, 1]}, *arguments, 2)
    np.testing.assert_equal((actual, properties), (expected, expected_properties))
