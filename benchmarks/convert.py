"""Time `convert` and the volume reader against nnU-Net's BraTS converter, SimpleITK and nibabel.

python benchmarks/convert.py [--cases 10] [--source DOWNLOAD_OF_2018_TO_2021]

nnU-Net's converter copies the images unread, so the comparable row adds the checks that it runs later.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nnunetv2.dataset_conversion.Dataset137_BraTS21 import copy_BraTS_segmentation_and_convert_labels_to_nnUNet
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases, verify_labels
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.imaging.image_io import read_image
from nnunet_mambaformer.resources import get_cpu_count


def convert_as_nnunet(cases: list[CaseFiles], directory: Path, check: bool) -> None:
    """The loop of nnU-Net's BraTS 2021 script, on as many threads as `convert`."""

    def convert_case(case: CaseFiles) -> None:
        images = [str(shutil.copy(path, directory)) for path in case.image_files]
        labels = str(directory / f"{case.name}.nii.gz")
        copy_BraTS_segmentation_and_convert_labels_to_nnUNet(str(case.labels), labels)
        if check:
            assert verify_labels(labels, SimpleITKIO, [0, 1, 2, 3]) and check_cases(images, labels, 4, SimpleITKIO)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(convert_case, cases))


def read_all(read: Callable[[Path], object], files: list[Path], _: Path) -> None:
    for path in files:
        read(path)


def compare_timings(title: str, count: int, repeats: int, jobs: dict[str, Callable[[Path], object]]) -> None:
    """Run the jobs in turn, each in a fresh directory, and print seconds per item against the first job."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            with tempfile.TemporaryDirectory() as directory:
                start = time.perf_counter()
                job(Path(directory))
                times[name].append((time.perf_counter() - start) / count)
    baseline = statistics.median(next(iter(times.values())))
    print(f"\n{title:<34}{'median':>8}{'range':>16}{'against first':>14}")
    for name, runs in times.items():
        median = statistics.median(runs)
        print(f"{name:<34}{median:>8.3f}{f'{min(runs):.3f}-{max(runs):.3f}':>16}{median / baseline:>13.1f}x")


@click.command(help=__doc__)
@click.option("--cases", "count", type=click.IntRange(1), default=10, show_default=True)
@click.option("--source", type=click.Path(exists=True, path_type=Path), help="By default, full-size phantoms.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
def main(count: int, source: Path | None, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        download = Path(temporary_directory)
        if source:
            for case in [case for case in find_cases(source).cases if case.labels][:count]:
                for path in (*case.image_files, case.labels):
                    shutil.copy(path, download)
        else:
            write_phantom_dataset(download, count, (155, 240, 240))
        cases = find_cases(download).cases
        print(f"{len(cases)} {'real' if source else 'synthetic'} cases, {get_cpu_count()} cores")
        converters = {
            "mambaformer convert": lambda directory: convert(download, 1, directory, progress=False),
            "nnU-Net's converter and its checks": partial(convert_as_nnunet, cases, check=True),
            "nnU-Net's converter, unchecked": partial(convert_as_nnunet, cases, check=False),
        }
        compare_timings("Converting, seconds a case", len(cases), repeats, converters)
        files = [path for case in cases for path in case.image_files]
        readers = {
            "read_image": read_image,
            "SimpleITK": lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)),
            "nibabel": lambda path: np.asarray(nib.load(path).dataobj),
        }
        jobs = {name: partial(read_all, read, files) for name, read in readers.items()}
        compare_timings("Reading, seconds a volume", len(files), repeats, jobs)


if __name__ == "__main__":
    main()
