import itertools

import numpy as np
import pytest

from nnunet_mambaformer.datasets.phantoms import generate_phantom
from nnunet_mambaformer.datasets.quality_checks import SEQUENCE_NAMES, find_quality_errors
from nnunet_mambaformer.imaging.geometry import Grid, reorient_array
from nnunet_mambaformer.imaging.image_io import read_image

FILE_NAMES = ["a.nii", "b.nii", "c.nii", "d.nii"]
PHANTOM_GRID = Grid((64, 64, 64), np.diag([2.5, 2.5, 2.5, 1]))  # The size of a brain.


def create_phantom(seed, **options):
    return list(generate_phantom(PHANTOM_GRID.shape, np.random.default_rng(seed), **options)[0])


def check_images(images, grid=PHANTOM_GRID, channel_names=SEQUENCE_NAMES):
    return "\n".join(find_quality_errors(images, grid, channel_names, FILE_NAMES) or [])


@pytest.fixture
def real_case(real_data):
    """A case that the constants were not fitted to."""
    paths = [next((real_data / "brats2023").rglob(f"*-{name}.nii.gz")) for name in ("t1n", "t1c", "t2w", "t2f")]
    images, grids = zip(*map(read_image, paths), strict=True)
    return list(images), grids[0]


@pytest.mark.parametrize("seed", range(8))
def test_phantoms_pass(seed):
    assert check_images(create_phantom(seed, grade="LGG" if seed % 2 else "HGG", has_enhancement=seed < 4)) == ""


@pytest.mark.parametrize("channel", range(4))
def test_only_the_invalid_file_is_named(channel):
    images, rng = create_phantom(0), np.random.default_rng(0)
    mask = images[channel] != 0
    for replacement, message in (
        (np.roll(images[channel], 5, axis=channel % 3), "misalignment"),
        (create_phantom(1)[channel], "another patient"),
        (rng.uniform(1, 100, mask.shape) * mask, "not MRI"),
        (rng.integers(4, size=mask.shape) * mask, "label map"),
    ):
        text = check_images([*images[:channel], replacement, *images[channel + 1 :]])
        assert message in text
        assert [name for name in FILE_NAMES if name in text] == [FILE_NAMES[channel]]


def test_two_sequences_from_each_of_two_patients_are_refused():
    assert "another patient" in check_images(create_phantom(0)[:2] + create_phantom(1)[2:])


def test_other_channels_and_small_volumes_are_not_checked():
    noise = np.random.default_rng(0).uniform(size=(4, *PHANTOM_GRID.shape))
    assert all(name in check_images(noise) for name in FILE_NAMES)
    assert find_quality_errors(noise, PHANTOM_GRID, ["CT", "PET", "T2", "FLAIR"], FILE_NAMES) is None
    assert find_quality_errors(noise[:1], PHANTOM_GRID, ["T2"], FILE_NAMES) is None
    assert find_quality_errors(noise, Grid(PHANTOM_GRID.shape, np.eye(4)), SEQUENCE_NAMES, FILE_NAMES) is None


@pytest.mark.parametrize("missing", range(4))
def test_an_incomplete_case_is_checked(real_case, missing):
    images, grid = real_case
    names = [name for index, name in enumerate(SEQUENCE_NAMES) if index != missing]
    del images[missing]
    assert find_quality_errors(images, grid, names, FILE_NAMES) == []
    assert "misalignment" in check_images([np.roll(images[0], 12, axis=1), *images[1:]], grid, names)
    assert f"(given as {names[0]}) looks like {names[2]}" in check_images(images[::-1], grid, names)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 40, 40), (2, 3, 50), (9, 9, 9)])
@pytest.mark.parametrize("spacing", [1e-6, 1, 100])
def test_degenerate_grids_give_a_result_without_numeric_warnings(shape, spacing):
    images = np.random.default_rng(0).uniform(size=(4, *shape))
    with np.errstate(all="raise"):
        assert "swapped" not in check_images(images, Grid(shape, np.diag([spacing] * 3 + [1])))


def test_every_wrong_order_of_a_real_case_is_identified(real_case):
    images, grid = real_case
    for order in itertools.permutations(range(4)):
        permuted_images, actual_names = [images[index] for index in order], [SEQUENCE_NAMES[index] for index in order]
        assert check_images(permuted_images, grid, actual_names) == ""
        text = check_images(permuted_images, grid)
        for given_name, actual_name in zip(SEQUENCE_NAMES, actual_names, strict=True):
            assert (f"(given as {given_name}) looks like {actual_name}" in text) == (given_name != actual_name)


def test_results_do_not_depend_on_scale_offset_resolution_or_orientation(real_case):
    images, grid = real_case
    images, grid = np.stack(images)[:, ::2, ::2, ::2], Grid((78, 120, 120), grid.affine @ np.diag([2, 2, 2, 1]))
    variants = [(images * np.float32(scale), grid) for scale in (1e-12, 1e18)]
    variants += [(images - 300.0, grid), reorient_array(images, grid, "SAR")]
    for variant, variant_grid in variants:
        assert check_images(variant, variant_grid) == ""
        assert "swapped" in check_images(variant[[1, 0, 2, 3]], variant_grid)
        assert "misalignment" in check_images([*variant[:3], np.roll(variant[3], 6, axis=1)], variant_grid)
