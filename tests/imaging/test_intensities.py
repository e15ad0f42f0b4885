import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from nnunet_mambaformer.imaging.intensities import standardize_intensities


def generate_masked_images(seed=0):
    """Return three channels that are non-zero in a ball, and the ball."""
    mask = np.linalg.norm(np.indices((24, 26, 28)) - 12, axis=0) < 8
    return np.random.default_rng(seed).integers(100, 1000, (3, *mask.shape), np.int16) * mask, mask


def compute_z_scores(image, dtype):
    values = image[image != 0].astype(dtype)
    return (values - values.mean()) / max(values.std(), 1e-8)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float32, np.float64])
def test_clean_images_are_returned_as_the_same_objects(dtype):
    images = list(generate_masked_images()[0].astype(dtype))
    images[0][12, 12, 12] = 1  # Near zero in one channel only.
    assert all(actual is image for actual, image in zip(standardize_intensities(images), images, strict=True))


@pytest.mark.parametrize("scale", [np.float32(1e-12), np.float32(1e18), np.float32(-1e30), 1e-200, 1e200, 10**15])
def test_float32_z_scores_do_not_depend_on_the_scale(scale):
    images, _ = generate_masked_images()
    for actual, image in zip(standardize_intensities(images * np.array(scale), is_masked=False), images, strict=True):
        expected = np.sign(scale) * compute_z_scores(image, np.float64)
        np.testing.assert_allclose(compute_z_scores(actual, np.float32), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_near_zero_margin_is_cleared(seed):
    rng = np.random.default_rng(seed)
    images, mask = generate_masked_images(seed)
    margin = binary_dilation(mask, iterations=seed + 1) & ~mask
    noise = rng.uniform(-1, 1, images.shape) * 10.0 ** rng.uniform(-8, 0.5) * margin
    noise[: seed % 3] = 0  # Some channels have no margin.
    with_margin = images + noise
    np.testing.assert_array_equal(standardize_intensities(with_margin), images)
    np.testing.assert_array_equal(standardize_intensities(with_margin, is_masked=False), with_margin)


def test_an_integer_margin_is_cleared_but_a_few_dark_edge_voxels_are_kept():
    images, mask = generate_masked_images()
    np.testing.assert_array_equal(standardize_intensities(images + (binary_dilation(mask) & ~mask)), images)
    images[:, 12, 12, 3] = 1
    np.testing.assert_array_equal(standardize_intensities(images), images)


def test_a_constant_background_is_subtracted():
    images, _ = generate_masked_images()
    np.testing.assert_array_equal(standardize_intensities(images - 300), images)


@pytest.mark.parametrize("maximum", [3, 6, 9, 15, 25, 40, 80, 200])
def test_background_noise_is_cleared_entirely_or_not_at_all(maximum):
    images, mask = generate_masked_images()
    noisy = images + np.random.default_rng(0).integers(1, maximum, mask.shape) * ~mask
    np.testing.assert_array_equal(standardize_intensities(noisy), images if maximum < 20 else noisy)
