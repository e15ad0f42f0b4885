"""Fit the constants of `datasets/quality_checks.py`, and measure its detection rates on real cases.

    python benchmarks/quality_checks.py BRATS2019 [OTHER ...]

Every second case of the first directory, in name order, is used for fitting. The remaining cases and those of the
other directories are corrupted in each way below and checked with the constants in the package.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_mambaformer.datasets import quality_checks
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import read_image

SUFFIXES = (("_t1", "_t1ce", "_t2", "_flair"), ("-t1n", "-t1c", "-t2w", "-t2f"))
NAMES = quality_checks.SEQUENCE_NAMES


def list_cases(directory: Path) -> list[list[Path]]:
    cases = [
        [path.with_name(path.name.replace(f"{suffixes[1]}.", f"{suffix}.")) for suffix in suffixes]
        for suffixes in SUFFIXES
        for path in directory.rglob(f"*{suffixes[1]}.nii*")
    ]
    return sorted(cases, key=lambda paths: paths[0].name)


def read_case(paths: list[Path]) -> tuple[list[np.ndarray], Grid]:
    images, grids = zip(*map(read_image, paths), strict=True)
    return list(images), grids[0]


def print_fitted_constants(cases: list[list[Path]]) -> None:
    samples = (quality_checks.VoxelSample(*read_case(paths)).read_values() for paths in cases)
    features = np.array([quality_checks.compute_pair_features(values)[np.triu_indices(4, 1)] for values in samples])
    print("PAIR_FEATURE_MEANS", features.mean(axis=0).round(2).tolist())
    print("PAIR_FEATURE_DEVIATIONS", np.sqrt(features.var(axis=0, ddof=1).mean(axis=0)).round(2).tolist())


def generate_variants(
    images: list[np.ndarray], other_images: list[np.ndarray], rng: np.random.Generator
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yield (description, images) for a case with 1 mm voxels. `other_images` belong to another patient."""
    yield "clean", images
    yield "clean, scaled by 1e-12 and 1e18", [image * np.float32(rng.choice([1e-12, 1e18])) for image in images]
    for first, second in itertools.combinations(range(4), 2):
        swapped = list(images)
        swapped[first], swapped[second] = images[second], images[first]
        yield f"{NAMES[first]} and {NAMES[second]} swapped", swapped
    yield "another random order", list(itertools.permutations(images))[rng.integers(1, 24)]
    yield "two sequences from another patient", images[:2] + other_images[2:]
    for channel, image in enumerate(images):
        direction = rng.standard_normal(3)
        direction /= np.linalg.norm(direction)
        shifts = {mm: np.roll(image, np.rint(direction * mm).astype(int), (0, 1, 2)) for mm in (2, 5, 10, 13)}
        replacements = {f"shifted by {mm} mm": shifted for mm, shifted in shifts.items()} | {
            "shifted by 10 mm before masking": shifts[10] * (image != 0),
            "rotated by 10 degrees": ndimage.rotate(image, 10, (1, 2), reshape=False, order=0),
            "mirrored left to right": image[:, :, ::-1],
            "from another patient": other_images[channel],
            "from another patient, masked again": other_images[channel] * (image != 0),
            "replaced by noise": rng.integers(1, 1000, image.shape, np.int16) * (image != 0),
            "replaced by a mask": (image != 0).astype(np.uint8),
        }
        for description, replacement in replacements.items():
            yield f"one sequence {description}", [*images[:channel], replacement, *images[channel + 1 :]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path, help="skull-stripped cases on the BraTS grid")
    first_cases, *other_cases = map(list_cases, parser.parse_args().directories)
    print_fitted_constants(first_cases[::2])
    test_cases = [*first_cases[1::2], *itertools.chain(*other_cases)]

    refusals, seconds = defaultdict(list), []
    rng, other_images = np.random.default_rng(0), read_case(test_cases[-1])[0]
    for paths in test_cases:
        images, grid = read_case(paths)
        for description, variant in generate_variants(images, other_images, rng):
            start_time = time.process_time()
            errors = quality_checks.find_quality_errors(variant, grid, NAMES, [path.name for path in paths])
            refusals[description].append(bool(errors))
            if description == "clean":
                seconds.append(time.process_time() - start_time)
                print(*errors, sep="\n", end="\n" * bool(errors))
        other_images = images
    print(
        f"Fitted to {len(first_cases[::2])} cases, tested on {len(test_cases)}.\n\n| input | refused |\n| --- | --- |"
    )
    for description, results in refusals.items():
        print(f"| {description} | {sum(results)} of {len(results)} |")
    print(f"\nMedian CPU time per clean case: {statistics.median(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
