"""The synthetic dataset of gpu_check.py, and the time to segment it. Each function runs in a separate process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import SimpleITK as sitk

DATASET_ID = 999


def create_dataset(directory: Path, case_count: int, head_shape: tuple[int, ...], margin: tuple[int, ...]) -> str:
    """Write `directory/download` with `margin` empty voxels (z, y, x) around each head, preprocess it, and name it."""
    os.environ.update({name: str(directory / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")})
    from nnunetv2.experiment_planning import plan_and_preprocess_api as nnunet

    from nnunet_mambaformer import convert
    from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
    from nnunet_mambaformer.resources import get_cpu_count

    def pad_image(path: Path) -> None:
        sitk.WriteImage(sitk.ConstantPad(sitk.ReadImage(path), margin[::-1], margin[::-1]), path)

    write_phantom_dataset(directory / "download", case_count, head_shape)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(pad_image, list((directory / "download").rglob("*.nii.gz"))))
    name = convert(directory / "download", DATASET_ID, progress=False).folder.name
    process_count = min(get_cpu_count(), case_count)
    nnunet.extract_fingerprint_dataset(DATASET_ID, num_processes=process_count, verbose=False, show_progress_bar=False)
    nnunet.plan_experiment_dataset(DATASET_ID)
    nnunet.preprocess_dataset(
        DATASET_ID, configurations=["3d_fullres"], num_processes=[process_count], show_progress_bar=False
    )
    return name


def time_segment(directory: Path, model: str, device: str) -> float:
    """Return the seconds per case, from files to files, of the second pass over the download."""
    from nnunet_mambaformer import Segmenter, segment

    segmenter = Segmenter(model, device=device)
    for output_name in ("cold", "warm"):
        start = time.perf_counter()
        result = segment(directory / "download", segmenter, directory / output_name)
        if result.failed:
            raise RuntimeError(next(iter(result.failed.values())))
    return (time.perf_counter() - start) / len(result.segmented)
