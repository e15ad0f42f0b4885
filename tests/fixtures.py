"""Tiny nnU-Net datasets and a tiny trained model, created once for all tests."""

import json
import os
from dataclasses import dataclass, replace
from multiprocessing import dummy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

TRAINER = "nnUNetTrainerMambaFormer3D"
TINY_SETTINGS = {
    "widths": [8, 8, 16, 16],
    "depths": [1, 1, 1, 1],
    "decoder_depth": 1,
    "stem_width": 8,
    "state_size": 4,
    "epochs": 2,
    "steps_per_epoch": 2,
    "validation_steps": 1,
}


def replace_process_pools():
    """Return a context that replaces nnU-Net's process pools with a thread: a process takes seconds to import torch."""
    return mock.patch("multiprocessing.context.SpawnContext.Pool", lambda *args, **kwargs: dummy.Pool(1))


def limit_intensity_samples():
    """Return a context in which nnU-Net's fingerprint samples 10,000 voxels instead of 100 million."""
    extractor = "nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor.DatasetFingerprintExtractor"
    count = mock.PropertyMock(return_value=10_000)
    return mock.patch(f"{extractor}.num_foreground_voxels_for_intensitystats", count, create=True)


@dataclass(frozen=True)
class Workspace:
    """One preprocessed dataset, and a results directory to train into."""

    root: Path
    dataset: str
    results: Path

    @property
    def raw(self):
        return self.root / "raw" / self.dataset

    @property
    def preprocessed(self):
        return self.root / "preprocessed" / self.dataset

    @property
    def environment(self):
        directories = {"raw": self.raw.parent, "preprocessed": self.preprocessed.parent, "results": self.results}
        return {f"nnUNet_{name}": str(directory) for name, directory in directories.items()}

    def set_environment(self):
        """Return a context in which nnUNet_raw, nnUNet_preprocessed and nnUNet_results point to this workspace."""
        return mock.patch.dict(os.environ, self.environment)

    def write_configuration(self, name="tiny", settings=None, **keys):
        """Write a configuration with a tiny network, a 16³ patch and four steps into the plans."""
        path = self.preprocessed / "nnUNetPlans.json"
        plans = json.loads(path.read_text())
        block = {**TINY_SETTINGS, **(settings or {})}
        base = {"inherits_from": "3d_fullres", "patch_size": [16, 16, 16], "batch_size": 2, "mambaformer": block}
        plans["configurations"][name] = {**base, **keys}
        path.write_text(json.dumps(plans))

    def get_model_directory(self, trainer=TRAINER, configuration="tiny"):
        return self.results / self.dataset / f"{trainer}__nnUNetPlans__{configuration}"

    def train_fold(self, fold=0, trainer=TRAINER, configuration="tiny", **options):
        """Run nnUNetv2_train in this process. `options` are those of nnU-Net's `run_training`."""
        import torch
        from nnunetv2.run.run_training import run_training

        with self.set_environment():
            run_training(self.dataset, configuration, fold, trainer, device=torch.device("cpu"), **options)
        return self.get_model_directory(trainer, configuration)


def create_workspace(root, dataset_id, name, cases, dataset_json, spacing=(1, 1, 1)):
    """Write `cases`, a map of names to (images, labels), as a raw dataset. Plan and preprocess its 3d_fullres."""
    import SimpleITK as sitk
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    workspace = Workspace(root, f"Dataset{dataset_id:03d}_{name}", root / "results")
    for case, (images, labels) in cases.items():
        files = {f"imagesTr/{case}_{channel:04d}": image for channel, image in enumerate(images)}
        for stem, array in {**files, f"labelsTr/{case}": labels}.items():
            image = sitk.GetImageFromArray(array)
            image.SetSpacing(spacing[::-1])
            (workspace.raw / stem).parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, workspace.raw / f"{stem}.nii.gz")
    (workspace.raw / "dataset.json").write_text(json.dumps(dataset_json))
    with workspace.set_environment(), replace_process_pools(), limit_intensity_samples():
        DatasetFingerprintExtractor(dataset_id, num_processes=1).run()
        api.plan_experiments([dataset_id])
        api.preprocess([dataset_id], configurations=["3d_fullres"], num_processes=[1])
    workspace.write_configuration()
    return workspace


@pytest.fixture(scope="session")
def phantom_dataset(tmp_path_factory):
    """Five preprocessed BraTS-like phantoms of 24 × 28 × 26 voxels, with a configuration "tiny". Read-only."""
    from nnunet_mambaformer.brats.editions import EDITIONS, create_dataset_json
    from nnunet_mambaformer.datasets.phantoms import generate_phantom

    cases = {f"BraTS19_DRAWN_{n:03d}_1": generate_phantom((24, 28, 26), np.random.default_rng(n)) for n in range(1, 6)}
    dataset_json = create_dataset_json(EDITIONS["2019"], len(cases), {})
    return create_workspace(tmp_path_factory.mktemp("phantoms"), 901, "Phantoms", cases, dataset_json)


@pytest.fixture(scope="session")
def trained_model(phantom_dataset, tmp_path_factory):
    """A results directory with folds 0 and 1 of a tiny network, trained for 30 steps and validated. Read-only."""
    workspace = replace(phantom_dataset, results=tmp_path_factory.mktemp("results"))
    workspace.write_configuration("trained", {"steps_per_epoch": 15, "learning_rate": 0.02})
    workspace.train_fold(0, configuration="trained")
    return workspace.train_fold(1, configuration="trained")


@pytest.fixture
def small_baselines(monkeypatch):
    """Shrink MONAI's networks, whose checkpoints would take a gigabyte. VNet has no width, so its kernels shrink."""
    import torch

    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs torch<2.16; `make test-extras` runs this test")
    from monai.networks.nets import vnet

    from nnunet_mambaformer.model import baselines

    unetr = {"feature_size": 2, "hidden_size": 8, "mlp_dim": 8, "num_heads": 1}
    monkeypatch.setattr(baselines, "UNETR_OPTIONS", unetr)
    swin = {"feature_size": 12, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1), "window_size": 2}
    monkeypatch.setattr(baselines, "SWIN_UNETR_OPTIONS", swin)
    convolution = vnet.Convolution
    monkeypatch.setattr(vnet, "Convolution", lambda **options: convolution(**{**options, "kernel_size": 1}))
