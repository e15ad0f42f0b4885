"""The stages of `doctor`'s end-to-end test: nnU-Net's own pipeline on a tiny synthetic dataset.

Each function is a worker task. The worker's nnUNet_raw, nnUNet_preprocessed and nnUNet_results are temporary.
"""

import json
from pathlib import Path

import numpy as np
import torch
from nnunetv2 import paths
from nnunetv2.experiment_planning import plan_and_preprocess_api
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import run_training
from nnunetv2.utilities.file_path_utilities import get_output_folder

from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.inference.segmenter import Segmenter
from nnunet_mambaformer.ops import describe_kernel_choices
from nnunet_mambaformer.utils.progress import ProgressCallback

DATASET, TRAINER, CONFIGURATION = "Dataset001_Doctor", "nnUNetTrainerMambaFormer3D", "3d_fullres"
CASE_SHAPE = (24, 28, 26)
NETWORK = {"widths": [16, 16, 16, 16], "depths": [1, 1, 1, 1], "decoder_depth": 1}
SCHEDULE = {"epochs": 1, "steps_per_epoch": 4, "validation_steps": 1}


def plan_experiment(progress: ProgressCallback, device: str) -> None:
    source = Path(paths.nnUNet_raw).with_name("source")
    write_phantom_dataset(source, case_count=5, size=CASE_SHAPE, unlabelled_count=1)
    convert(source, 1, name="Doctor")
    extractor = DatasetFingerprintExtractor(DATASET, num_processes=1)
    extractor.num_foreground_voxels_for_intensitystats = 10_000  # The default, 1e8, takes gigabytes for any dataset.
    extractor.run()
    plan_and_preprocess_api.plan_experiments([1])


def preprocess_cases(progress: ProgressCallback, device: str) -> None:
    plan_and_preprocess_api.preprocess([1], configurations=[CONFIGURATION], num_processes=[1])


def train_fold(progress: ProgressCallback, device: str) -> list[str]:
    """Train and validate fold 0, and return a line for each kernel that was selected by measurement."""
    plans_path = Path(paths.nnUNet_preprocessed, DATASET, "nnUNetPlans.json")
    plans = json.loads(plans_path.read_text())
    plans["configurations"][CONFIGURATION].update(patch_size=[32] * 3, batch_size=2, mambaformer=NETWORK | SCHEDULE)
    plans_path.write_text(json.dumps(plans))
    run_training(DATASET, CONFIGURATION, 0, TRAINER, device=torch.device(device))
    return describe_kernel_choices(device)


def predict_case(progress: ProgressCallback, device: str) -> None:
    """Predict the unlabelled case as nnUNetv2_predict does, and as `segment` does."""
    model_directory = get_output_folder(DATASET, TRAINER, "nnUNetPlans", CONFIGURATION)
    input_directory = Path(paths.nnUNet_raw, DATASET, "imagesTs")
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device(device))
    predictor.initialize_from_trained_model_folder(model_directory, use_folds=[0])
    ((labels, probabilities),) = predictor.predict_from_files_sequential(str(input_directory), None, True)
    if not np.isfinite(probabilities).all():
        raise InputError("nnU-Net's predictor returned probabilities that are NaN or infinite.")
    shapes = [labels.shape, Segmenter(model_directory, device=device).segment(input_directory).labels.shape]
    if any(shape != CASE_SHAPE for shape in shapes):
        raise InputError(f"The predictions have shapes {shapes}; expected {CASE_SHAPE}, the shape of the input.")
