"""The study that the first release left with fold 0 finished and fold 1 interrupted."""

import csv
import json
import os
import shutil
from unittest import mock

import numpy as np
import torch
from nnunetv2.run.run_training import run_training
from safetensors.numpy import load_file

from nnunet_mambaformer import Segmenter, run, segment
from tests.released.helpers import CASES, RESULTS, assert_same_image, snapshot_files

NETWORK = {"widths": [4, 4, 8, 8], "depths": [1] * 4, "decoder_depth": 1, "stem_width": 8, "state_size": 4}
SETTINGS = NETWORK | {"mlp_ratio": 1, "learning_rate": 0.02}
OPTIONS = {"epochs": 3, "steps": 20, "patch": 16, "device": "cpu", "settings": SETTINGS}


def load_checkpoint(fold_directory, name):
    (path,) = fold_directory.glob(f"checkpoint_{name}.*")
    if path.suffix == ".pth":
        return torch.load(path, weights_only=True)
    from nnunetv2.utilities.checkpoints import load_checkpoint_file

    return load_checkpoint_file(str(path))


def assert_resumed(fold_directory, interrupted):
    """A fold that trained again from the start would have new timestamps for its first two epochs."""
    final = load_checkpoint(fold_directory, "final")
    assert len(final["logging"]["epoch_end_timestamps"]) == 3
    assert final["logging"]["epoch_end_timestamps"][:2] == interrupted["logging"]["epoch_end_timestamps"]
    # The last 3 of 60 steps have a small learning rate, so they move the weights, but not far.
    changes = [
        (weight - interrupted["network_weights"][key]).abs().max() for key, weight in final["network_weights"].items()
    ]
    assert 0 < max(changes) < 0.02


def test_run_neither_trains_nor_preprocesses_the_finished_fold_again(released, tmp_path):
    study = released / "study"
    expected_submission = shutil.copytree(study / "submission", tmp_path / "submission")
    expected_weights = load_file(study / "model.safetensors")
    patterns = ("nnUNet_raw/**/*", "nnUNet_preprocessed/**/*.b2nd", "nnUNet_results/**/fold_?/**/*")
    before = [snapshot_files(study, pattern) for pattern in patterns]

    result = run(released / "source", study, folds=[0], **OPTIONS)
    assert [snapshot_files(study, pattern) for pattern in patterns] == before
    np.testing.assert_equal(load_file(result.model), expected_weights)
    assert_same_image(result.submission / f"{CASES[5]}.nii.gz", expected_submission / f"{CASES[5]}.nii.gz")


def test_run_resumes_the_interrupted_fold_on_the_old_preprocessed_data(released):
    study, results = released / "study", released / RESULTS
    interrupted = load_checkpoint(results / "fold_1", "latest")
    patterns = ("nnUNet_raw/**/*", "nnUNet_preprocessed/**/BraTS*.b2nd", "nnUNet_results/**/fold_0/**/*")
    before = [snapshot_files(study, pattern) for pattern in patterns]
    splits = json.loads((study / "splits_final.json").read_text())

    result = run(released / "source", study, folds=[0, 1], **OPTIONS)
    assert_resumed(results / "fold_1", interrupted)
    assert [snapshot_files(study, pattern) for pattern in patterns] == before
    assert json.loads((study / "splits_final.json").read_text()) == splits
    with (study / "cases.csv").open(encoding="utf-8-sig") as file:
        assert {row["case"] for row in csv.DictReader(file)} == {*splits[0]["val"], *splits[1]["val"]}
    assert len(load_file(result.model)) == 2 * len(load_file(released / "model.safetensors"))


def test_a_new_fold_is_trained_with_the_released_recipe(released):
    plans_path = released / RESULTS / "plans.json"
    released_block = json.loads(plans_path.read_text())["configurations"]["main"]["mambaformer"]
    run(released / "source", released / "study", folds=[2], **OPTIONS)
    block = json.loads(plans_path.read_text())["configurations"]["main"]["mambaformer"]
    assert block == released_block | {
        "version": block["version"],
        "augmentation": "nnunet",
        "batch_dice": None,
        "modality_dropout": 0,
        "patch_scales": [1],
        "scan_order": "raster",
        "thick_slices": 0,
        "weight_average": 0,
    }


def run_nnunet_training(study, fold, **options):
    variables = {name: str(study / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    with mock.patch.dict(os.environ, variables):
        run_training("1", "main", fold, "nnUNetTrainerMambaFormer3D", device=torch.device("cpu"), **options)


def test_nnunet_train_resumes_the_interrupted_fold(released):
    fold_directory = released / RESULTS / "fold_1"
    interrupted = load_checkpoint(fold_directory, "latest")
    run_nnunet_training(released / "study", 1, continue_training=True)
    assert_resumed(fold_directory, interrupted)
    assert not list(fold_directory.glob("checkpoint_latest.*"))


def test_nnunet_validation_reproduces_the_stored_prediction(released, tmp_path):
    validation = released / RESULTS / "fold_0/validation"
    (expected,) = shutil.move(validation, tmp_path / "expected").glob("*.nii.gz")
    run_nnunet_training(released / "study", 0, only_run_validation=True)
    assert_same_image(validation / expected.name, expected)


def test_segment_reads_the_interrupted_fold_on_request(released, tmp_path):
    source, output = released / "source/validation", tmp_path / "output"
    result = segment(source, Segmenter(released / RESULTS, folds=[1], unfinished=True, device="cpu"), output)
    assert (len(result.segmented), len(result.failed)) == (1, 0)
