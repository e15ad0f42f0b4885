"""Time scoring against MedPy on full-size files, then with isolated false positives, and measure peak memory.

    python benchmarks/scoring.py [--cases 6] [--data REFERENCE PREDICTIONS]

Without --data the cases are synthetic. The comparison with MedPy times discovery, validation and scoring. The full
command, which adds the statistics and the report at a nearly constant cost, is timed separately.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import nibabel as nib
import numpy as np
from medpy.metric import binary

from nnunet_mambaformer.brats.editions import NUMBERINGS
from nnunet_mambaformer.datasets.phantoms import generate_phantom
from nnunet_mambaformer.evaluation.evaluate import PredictionSet, evaluate
from nnunet_mambaformer.evaluation.input_matching import match_inputs
from nnunet_mambaformer.evaluation.scoring import score_models
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid
from nnunet_mambaformer.imaging.image_io import read_labels, write_image
from nnunet_mambaformer.resources import get_cpu_count

GRID = Grid((155, 240, 240), LPS_TO_RAS)
NOISE_VOXEL_COUNT = 10_000


def write_references(directory, case_count):
    """Write tumours of realistic size in the centre of a full-size grid."""
    directory.mkdir()
    for index in range(case_count):
        labels = np.zeros(GRID.shape, np.uint8)
        labels[15:139, 58:182, 58:182] = generate_phantom((124, 124, 124), np.random.default_rng(index))[1]
        write_image(directory / f"BraTS-GLI-{index:05d}-000-seg.nii.gz", labels, GRID)
    return directory


def write_shifted_predictions(directory, inputs, noise_count):
    """Write the references shifted by up to two voxels, with `noise_count` ET voxels at random positions."""
    directory.mkdir()
    for index, case in enumerate(inputs.cases):
        labels, grid = read_labels(inputs.reference.files[case])
        labels = np.roll(labels, (1, 2, 1), (0, 1, 2))
        labels.flat[np.random.default_rng(index).choice(labels.size, noise_count)] = (
            inputs.reference.schema.numbering.et
        )
        write_image(directory / f"{case}.nii.gz", labels, grid)
    return directory


def match_directories(reference, predictions, rules="2020"):
    return match_inputs(reference, [PredictionSet(predictions)], rules=rules)


def score_with_plugin(reference, predictions, rules):
    return score_models(match_directories(reference, predictions, rules))[0][0].metrics["hd95"]


def score_with_medpy(inputs):
    """Compute the same four metrics with MedPy, which has no HD95 for an empty mask. Return the HD95 values."""
    model, distances = inputs.models[0], []
    for case in inputs.cases:
        image = nib.load(inputs.reference.files[case])
        expected, predicted = np.asarray(image.dataobj), np.asarray(nib.load(model.files[case]).dataobj)
        for region, values in inputs.reference.schema.regions.items():
            pair = np.isin(predicted, model.schema.regions[region]), np.isin(expected, values)
            binary.dc(*pair), binary.sensitivity(*pair), binary.specificity(*pair)
            distances.append(binary.hd95(*pair, image.header.get_zooms()) if all(map(np.any, pair)) else np.nan)
    return np.reshape(distances, (len(inputs.cases), -1))


def measure_time(function, case_count, repeats):
    """Return the result of `function`, and the median CPU and wall seconds per case."""
    cpu, wall = [], []
    for _ in range(repeats):
        start_time = time.process_time(), time.perf_counter()
        result = function()
        cpu.append((time.process_time() - start_time[0]) / case_count)
        wall.append((time.perf_counter() - start_time[1]) / case_count)
    return result, statistics.median(cpu), statistics.median(wall)


def link_cases(directory, inputs, case_count):
    """Create a reference and predictions with `case_count` cases, as symbolic links to the existing files."""
    for name, source in (("reference", inputs.reference), ("predictions", inputs.models[0])):
        (directory / name).mkdir(parents=True)
        for index in range(case_count):
            case = inputs.cases[index % len(inputs.cases)]
            file = source.files[case]
            (directory / name / f"case{index:05d}{''.join(file.suffixes)}").symlink_to(file.resolve())
    return directory


def measure_full_command(directory, numberings):
    """Return the peak memory in MB, the CPU seconds and the report size in MB. Requires a fresh process."""
    start_time = time.process_time()
    model = PredictionSet(directory / "predictions", numbering=numberings[1])
    evaluate(directory / "reference", model, directory, rules="2023", reference_numbering=numberings[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return peak, time.process_time() - start_time, (directory / "report.html").stat().st_size / 1e6


@click.command(help=__doc__)
@click.option(
    "--cases",
    "synthetic_count",
    type=click.IntRange(1),
    default=6,
    show_default=True,
    help="Number of synthetic cases.",
)
@click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    nargs=2,
    metavar="REFERENCE PREDICTIONS",
    help="Real label maps to score.",
)
@click.option(
    "--many",
    "large_count",
    type=click.IntRange(1),
    default=335,
    show_default=True,
    help="Number of cases in the memory table.",
)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True, help="Timed runs per figure.")
def main(synthetic_count: int, data: tuple[Path, Path] | None, large_count: int, repeats: int) -> None:
    # A child's peak memory starts from its parent's, so the pools are created before any case is loaded.
    pools = [multiprocessing.get_context("spawn").Pool(1) for _ in range(2)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        reference = data[0] if data else write_references(scratch / "reference", synthetic_count)
        reference_inputs = match_directories(reference, reference)
        clean, noisy = (
            write_shifted_predictions(scratch / "clean", reference_inputs, 0),
            write_shifted_predictions(scratch / "noisy", reference_inputs, NOISE_VOXEL_COUNT),
        )
        predictions = data[1] if data else clean
        inputs = match_directories(reference, predictions)
        case_count = len(inputs.cases)
        score_with_plugin(reference, predictions, "2023")  # Compiles the kernels, or loads them.

        print(f"{case_count} {'real' if data else 'synthetic'} cases, {get_cpu_count()} cores; s per case")
        print(f"{'':24}{'core':>8}{'wall':>8}{'MedPy / plugin, core':>22}")
        expected, medpy_cpu, wall = measure_time(partial(score_with_medpy, inputs), case_count, 1)
        print(f"{'MedPy':24}{medpy_cpu:8.3f}{wall:8.3f}")
        for rules in ("2020", "2023"):
            hd95, cpu, wall = measure_time(
                partial(score_with_plugin, reference, predictions, rules), case_count, repeats
            )
            print(f"{'rules ' + rules:24}{cpu:8.3f}{wall:8.3f}{medpy_cpu / cpu:22.1f}")
            if rules == "2020":
                difference = np.nanmax(np.abs(hd95 - expected))
        print(f"Largest difference from MedPy's HD95: {difference:.1e} mm")

        print(f"\n{'CPU s per case':24}{'clean':>8}{'noisy':>8}{'ratio':>8}   (+{NOISE_VOXEL_COUNT:,} voxels)")
        for title, function in {
            "rules 2020": partial(score_with_plugin, reference, rules="2020"),
            "rules 2023": partial(score_with_plugin, reference, rules="2023"),
            "rules 2023, with report": partial(evaluate, reference, output=scratch / "report", rules="2023"),
        }.items():
            clean_cpu, noisy_cpu = (
                measure_time(partial(function, directory), case_count, repeats)[1] for directory in (clean, noisy)
            )
            print(f"{title:24}{clean_cpu:8.3f}{noisy_cpu:8.3f}{noisy_cpu / clean_cpu:8.2f}")

        print(f"\n{'full command, rules 2023':26}{'peak MB':>8}{'core-s':>8}{'report MB':>11}")
        numberings = [
            next(name for name, numbering in NUMBERINGS.items() if numbering == source.schema.numbering)
            for source in (inputs.reference, inputs.models[0])
        ]
        for pool, count in zip(pools, (2 * case_count, large_count), strict=True):
            directory = link_cases(Path(tempfile.mkdtemp(dir=scratch)), inputs, count)
            peak, cpu, size = pool.apply(measure_full_command, (directory, numberings))
            pool.close()
            pool.join()
            print(f"{f'{count} cases':26}{peak:8.0f}{cpu:8.1f}{size:11.2f}")


if __name__ == "__main__":
    main()
