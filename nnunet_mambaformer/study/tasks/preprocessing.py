"""nnU-Net's planning and preprocessing, with progress reports and resumable per case."""

import itertools
import math
import os
import shutil
from pathlib import Path
from typing import Any

import joblib
from filelock import FileLock
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mambaformer import nnunet_compat
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import read_header
from nnunet_mambaformer.resources import get_cpu_count, get_memory_limit
from nnunet_mambaformer.study.checksums import hash_json
from nnunet_mambaformer.study.configurations import BASE_CONFIGURATION, add_variant_configurations
from nnunet_mambaformer.study.study_directory import DATA_IDENTIFIER, DATASET_NAME, PLANS_NAME, StudyDirectory
from nnunet_mambaformer.utils.environment import override_environment
from nnunet_mambaformer.utils.filesystem import (
    archive_paths,
    atomic_path,
    create_staging_directory,
    read_json,
    read_json_or_none,
    remove_partial_files,
    write_json,
)
from nnunet_mambaformer.utils.progress import ProgressCallback

# nnU-Net samples 100 million intensities per channel even from ten small cases, which takes gigabytes.
MAX_INTENSITY_SAMPLES_PER_CASE = 300_000
BYTES_PER_VOXEL, BYTES_PER_VOXEL_AND_CHANNEL = 80, 4  # Measured peak memory of preprocessing one case.
PROCESS_BYTES = 2**30
MIN_VALUES_PER_PROCESS = 10**8  # Fewer are preprocessed before another process has imported torch.
FINGERPRINT_FILE = "dataset_fingerprint.json"


def open_study(study_path: str, scratch_path: str | None) -> StudyDirectory:
    """Open the study, and point nnU-Net's environment variables to its directories."""
    study = StudyDirectory(Path(study_path), Path(scratch_path) if scratch_path else None)
    os.environ.update(study.nnunet_environment)
    return study


def plan_dataset(progress: ProgressCallback, study_path: str, scratch_path: str | None) -> None:
    """Write the fingerprint and the plans to the study directory, where they survive a purged scratch disk."""
    study = open_study(study_path, scratch_path)
    staging_directory = study.create_staging_directory()
    # The planner uses nnUNet_n_proc_DA as its thread count, and 0 is valid only for data loaders.
    with override_environment(nnUNet_preprocessed=str(staging_directory), nnUNet_n_proc_DA=str(get_cpu_count())):
        _extract_fingerprint(progress)
        plans = ExperimentPlanner(DATASET_NAME).plan_experiment()
    if BASE_CONFIGURATION not in plans["configurations"]:
        raise InputError("nnU-Net planned only a 2D configuration; expected 3D volumes.")
    for name in (FINGERPRINT_FILE, f"{PLANS_NAME}.json", "dataset.json"):
        move_file(staging_directory / DATASET_NAME / name, staging_directory / "plans" / name)
    (staging_directory / "plans").rename(study.plans_directory)


def preprocess_dataset(progress: ProgressCallback, study_path: str, scratch_path: str | None) -> None:
    """Preprocess the missing cases. Every fold calls this too, because its node's scratch disk may be empty."""
    study = open_study(study_path, scratch_path)
    directory, dataset_json = study.preprocessed_directory, study.read_dataset_json()
    plans = add_variant_configurations(read_json(study.plans_path), study.state.variants)
    metadata = {
        f"{PLANS_NAME}.json": plans,
        "dataset.json": dataset_json,
        FINGERPRINT_FILE: read_json(study.plans_directory / FINGERPRINT_FILE),
        "splits_final.json": study.state.splits,
    }
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        remove_partial_files(directory, recursive=True)
        _write_metadata(directory, metadata)
        if cases := study.list_unprocessed_cases():
            nnunet_compat.invalidate_sampling_locations(directory / DATA_IDENTIFIER)
            _preprocess_cases(study, cases, plans, progress)
        if not nnunet_compat.has_sampling_locations(directory / DATA_IDENTIFIER, study.list_training_cases()):
            label_manager = PlansManager(plans).get_label_manager(dataset_json)
            thread_count = _get_worker_count(_estimate_voxel_count(study, plans), dataset_json)
            nnunet_compat.update_sampling_locations(directory / DATA_IDENTIFIER, label_manager, thread_count)


def move_file(source_path: Path, target_path: Path) -> None:
    """Rename a file after syncing it, so that a crash cannot leave an incomplete `target_path`."""
    target_path.parent.mkdir(exist_ok=True)
    with atomic_path(target_path) as partial_path:
        source_path.rename(partial_path)


def _extract_fingerprint(progress: ProgressCallback) -> None:
    extractor = DatasetFingerprintExtractor(DATASET_NAME)
    cases = extractor.dataset.values()
    voxel_count = max(math.prod(read_header(Path(case["label"]))[0].shape) for case in cases)
    extractor.num_processes = _get_worker_count(voxel_count, extractor.dataset_json)
    extractor.show_progress_bar = False
    extractor.num_foreground_voxels_for_intensitystats = min(
        extractor.num_foreground_voxels_for_intensitystats, MAX_INTENSITY_SAMPLES_PER_CASE * len(cases)
    )
    completed_counts = itertools.count(1)
    with nnunet_compat.use_thread_pools(lambda: progress("cases", next(completed_counts), len(cases))):
        extractor.run()


def _write_metadata(directory: Path, contents: dict[str, Any]) -> None:
    """Write the JSON files that trainers read. A version that was edited by hand is archived first."""
    hashes_path = directory / ".metadata_hashes.json"
    stored_hashes, hashes = read_json_or_none(hashes_path) or {}, {}
    for name, content in contents.items():
        hashes[name], existing_hash = hash_json(content), hash_json(read_json_or_none(directory / name))
        if existing_hash != hashes[name]:
            if existing_hash != stored_hashes.get(name):
                archive_paths([directory / name], directory, directory / "earlier")
            write_json(directory / name, content)
    write_json(hashes_path, hashes)


def _preprocess_cases(
    study: StudyDirectory, cases: list[str], plans: dict[str, Any], progress: ProgressCallback
) -> None:
    directory, dataset_json = study.preprocessed_directory, study.read_dataset_json()
    total_count, voxel_count = len(study.list_training_cases()), _estimate_voxel_count(study, plans)
    value_count = voxel_count * len(dataset_json["channel_names"]) * len(cases)
    process_count = min(_get_worker_count(voxel_count, dataset_json), 1 + value_count // MIN_VALUES_PER_PROCESS)
    # By default, each process would inherit all of OMP_NUM_THREADS.
    with joblib.parallel_config("loky", inner_max_num_threads=get_cpu_count() // process_count, idle_worker_timeout=1):
        parallel = joblib.Parallel(process_count, return_as="generator_unordered")
    progress("cases", total_count - len(cases), total_count)
    with create_staging_directory(directory) as staging_directory:
        preprocess_case = joblib.delayed(_preprocess_case)
        jobs = (preprocess_case(case, study.raw_directory, staging_directory, plans, dataset_json) for case in cases)
        for completed_count, case in enumerate(parallel(jobs), start=total_count - len(cases) + 1):
            label_name = f"{case}{dataset_json['file_ending']}"
            move_file(staging_directory / label_name, directory / "gt_segmentations" / label_name)
            for suffix in (".b2nd", "_seg.b2nd", nnunet_compat.PROPERTIES_SUFFIXES[0]):
                move_file(staging_directory / f"{case}{suffix}", directory / DATA_IDENTIFIER / f"{case}{suffix}")
            progress("cases", completed_count, total_count)


def _preprocess_case(
    case: str, raw_directory: Path, output_directory: Path, plans: dict[str, Any], dataset_json: dict[str, Any]
) -> str:
    plans_manager, suffix = PlansManager(plans), dataset_json["file_ending"]
    configuration = plans_manager.get_configuration(BASE_CONFIGURATION)
    channel_indices = range(len(dataset_json["channel_names"]))
    image_paths = [str(raw_directory / "imagesTr" / f"{case}_{index:04d}{suffix}") for index in channel_indices]
    label_path = raw_directory / "labelsTr" / f"{case}{suffix}"
    configuration.preprocessor_class(verbose=False).run_case_save(
        str(output_directory / case), image_paths, str(label_path), plans_manager, configuration, dataset_json
    )
    shutil.copyfile(label_path, output_directory / label_path.name)
    return case


def _estimate_voxel_count(study: StudyDirectory, plans: dict[str, Any]) -> int:
    """Return the size of the largest cropped case, or of the median resampled case if that is larger."""
    shapes = read_json(study.plans_directory / FINGERPRINT_FILE)["shapes_after_crop"]
    shapes.append(plans["configurations"][BASE_CONFIGURATION]["median_image_size_in_voxels"])
    return int(max(map(math.prod, shapes)))


def _get_worker_count(voxel_count: int, dataset_json: dict[str, Any]) -> int:
    """Return how many cases of `voxel_count` voxels fit the CPU and memory limits at once."""
    case_bytes = voxel_count * (BYTES_PER_VOXEL + BYTES_PER_VOXEL_AND_CHANNEL * len(dataset_json["channel_names"]))
    return max(min(get_cpu_count(), get_memory_limit() // (PROCESS_BYTES + case_bytes)), 1)
