"""The accuracy of `segment --prepare` on moved BraTS cases, and its time and brain mask on a patient as scanned.

python benchmarks/prepare.py model.safetensors --brats BraTS2019 --patient raw_patient --patient-mask mask.nii.gz

Each sequence of a BraTS case is rotated by 10 degrees and shifted by 15 mm, both in random directions, and is resampled
by SciPy onto a grid of its own. Dice is measured on the T1ce's grid. BraTS must have the model's label numbering.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunet_mambaformer import Segmenter, segment
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS
from nnunet_mambaformer.imaging.image_io import read_labels
from nnunet_mambaformer.resources import get_cpu_count

SHIFT_MM, ANGLE_DEGREES, FIELD_OF_VIEW_MM = 15, 10, (200, 230, 200)
PATH = click.Path(exists=True, path_type=Path)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else 1.0


def write_moved_case(
    case: CaseFiles, directory: Path, slice_mm: float, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return each sequence's RAS motion, homogeneous RAS points of the brain, and the labels on the T1ce's grid."""
    directory.mkdir(parents=True)
    t1ce = nib.load(case.images[case.channels.index("T1ce")])
    indices = np.argwhere(np.asarray(t1ce.dataobj))[::50]
    points = np.c_[indices, np.ones(len(indices))] @ t1ce.affine.T
    centre, motions = points.mean(axis=0)[:3], {}
    for channel, path in zip(case.channels, case.images, strict=True):
        axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
        motion = motions[channel] = np.eye(4)
        motion[:3, :3] = Rotation.from_rotvec(axis * ANGLE_DEGREES, degrees=True).as_matrix()
        motion[:3, 3] = centre - motion[:3, :3] @ centre + direction * SHIFT_MM
        spacing = np.r_[[rng.uniform(0.85, 1.15)] * 2, rng.uniform(slice_mm * 0.8, slice_mm)]
        shape = np.rint(FIELD_OF_VIEW_MM / spacing).astype(int)
        affine = np.diag([*spacing * rng.choice([-1, 1], 3), 1])
        affine[:3, 3] = centre - affine[:3, :3] @ (shape - 1) / 2
        index_map = np.linalg.inv(motion @ t1ce.affine) @ affine
        voxels = nib.load(path).get_fdata(dtype=np.float32)
        voxels = ndimage.uniform_filter1d(voxels, round(spacing[2]), axis=2)  # A slice averages over its thickness.
        moved = ndimage.affine_transform(voxels, index_map, output_shape=shape, output=np.int32, order=1)
        nib.save(nib.Nifti1Image(moved, affine), directory / f"{case.name}_{channel.lower()}.nii")
        if channel == "T1ce":
            labels = ndimage.affine_transform(read_labels(case.labels)[0].T, index_map, output_shape=shape, order=0).T
    return motions, points, labels


def measure_registration_error(
    transform_path: Path, motion: np.ndarray, t1ce_motion: np.ndarray, points: np.ndarray
) -> float:
    """Return the largest distance in mm between where the stored and the true transform put a point of the brain."""
    transform = sitk.ReadTransform(transform_path)
    actual = [transform.TransformPoint(point[:3]) for point in (points @ (LPS_TO_RAS @ t1ce_motion).T).tolist()]
    return float(np.linalg.norm(actual - (points @ (LPS_TO_RAS @ motion).T)[:, :3], axis=1).max())


def measure_moved_cases(model: Path, brats: Path, case_count: int, slice_mm: float, directory: Path) -> None:
    segmenter, rng = Segmenter(model), np.random.default_rng(0)
    regions = segmenter.card.output_numbering.regions.values()
    cases = [case for case in find_cases(brats).cases if case.labels]
    print(f"{'case':28}{'clean Dice':>12}{'moved Dice':>12}{'largest error, mm':>20}")
    rows = []
    for index in np.unique(np.linspace(0, len(cases) - 1, case_count).astype(int)):
        case, output = cases[index], directory / "moved_output"
        motions, points, moved_labels = write_moved_case(case, directory / case.name, slice_mm, rng)
        if failed := segment(directory / case.name, segmenter, output, prepare=True).failed:
            raise click.ClickException(failed[case.name])
        pairs = [
            (segmenter.segment(case.images).labels, read_labels(case.labels)[0]),
            (read_labels(output / f"{case.name}.nii.gz")[0], moved_labels),
        ]
        scores = [np.mean([compute_dice(np.isin(a, v), np.isin(b, v)) for v in regions]) for a, b in pairs]
        error_mm = max(
            measure_registration_error(
                output / "prepared" / case.name / f"{case.name}_{channel.lower()}.tfm", motion, motions["T1ce"], points
            )
            for channel, motion in motions.items()
        )
        rows.append((*scores, error_mm))
        print(f"{case.name:28}{scores[0]:12.3f}{scores[1]:12.3f}{error_mm:20.2f}", flush=True)
    clean_dice, moved_dice, errors_mm = np.transpose(rows)
    print(f"{'mean; largest':28}{clean_dice.mean():12.3f}{moved_dice.mean():12.3f}{errors_mm.max():20.2f}")


def measure_patient(model: Path, patient: Path, mask: Path | None, run_count: int, directory: Path) -> None:
    program, seconds = Path(sys.executable).with_name("mambaformer"), []
    for index in range(1 + run_count):  # The first run fills the kernels' cache.
        output, start_time = directory / f"patient_output_{index}", time.perf_counter()
        command = [program, "segment", patient, "-m", model, "-o", output, "--prepare", "--device", "cpu"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start_time)
    print(
        f"segment --prepare, whole process on {get_cpu_count()} cores: median {statistics.median(seconds[1:]):.1f} s, "
        f"range {min(seconds[1:]):.1f} to {max(seconds[1:]):.1f} s; first run {seconds[0]:.1f} s"
    )
    if mask:
        (mask_path,) = output.glob("prepared/*/*_brainmask.nii.gz")
        print(f"Dice of the brain mask: {compute_dice(read_labels(mask_path)[0] != 0, read_labels(mask)[0] != 0):.3f}")


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.option("--brats", type=PATH, help="Labelled BraTS cases, for the accuracy.")
@click.option("--cases", type=click.IntRange(1), default=4, show_default=True, help="The number of BraTS cases.")
@click.option("--slice-mm", type=click.FloatRange(1), default=1.5, show_default=True, help="The thickest slices.")
@click.option("--patient", type=PATH, help="One case with its skull, for the time.")
@click.option("--patient-mask", type=PATH, help="A reference brain mask on that case's T1ce grid.")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="The number of timed runs.")
def main(
    model: Path,
    brats: Path | None,
    cases: int,
    slice_mm: float,
    patient: Path | None,
    patient_mask: Path | None,
    runs: int,
) -> None:
    if not (brats or patient):
        raise click.UsageError("Pass --brats, --patient or both.")
    with tempfile.TemporaryDirectory() as directory:
        if patient:
            measure_patient(model, patient, patient_mask, runs, Path(directory))
        if brats:
            measure_moved_cases(model, brats, cases, slice_mm, Path(directory))


if __name__ == "__main__":
    main()
