import numpy as np
import pytest
import torch
from scipy import ndimage

from nnunet_mambaformer.training.data.augmentation import STRENGTHS
from nnunet_mambaformer.training.data.buffer_pool import BufferPool
from nnunet_mambaformer.training.data.case_cache import TrainingCase
from nnunet_mambaformer.training.data.cropping import read_crop
from nnunet_mambaformer.training.data.resampling import resample_crop
from tests.training.data.helpers import FLAT_PATCH, LABELS, PATCH, create_augmentation, generate_case


def sample_parameters(patch, count):
    augmentation, rng = create_augmentation(patch, strength=STRENGTHS["brats"]), np.random.default_rng(0)
    return [augmentation.sample_parameters(rng, 3) for _ in range(count)]


def test_the_extra_transforms_have_their_probabilities():
    samples = sample_parameters(PATCH, 2000)
    scales = np.array([np.linalg.svd(s.matrix, compute_uv=False) for s in samples if s.matrix is not None])
    assert np.mean([bool(sample.waves) for sample in samples]) == pytest.approx(0.3, abs=0.03)
    assert np.mean(["offset" in sample.intensity for sample in samples]) == pytest.approx(0.3, abs=0.03)
    assert (np.ptp(scales, axis=1) > 1e-6).sum() / len(samples) == pytest.approx(0.09, abs=0.02)
    assert (scales.min(), scales.max()) == pytest.approx((0.65, 1.6), abs=0.02)


def test_an_anisotropic_patch_is_deformed_only_within_its_slices():
    assert {wave.axis for sample in sample_parameters(FLAT_PATCH, 30) for wave in sample.waves} == {1, 2}


def test_elastic_deformation_matches_scipy():
    image, labels = generate_case((44, 44, 44), LABELS["plain"])
    shape, patch_size, buffers = np.array(image.shape[1:]), np.array(PATCH), BufferPool(torch.device("cpu"))
    samples = [sample for sample in sample_parameters(PATCH, 30) if sample.waves]
    assert len(samples) > 4
    for sample in samples:
        case = TrainingCase(image, labels, {})
        crop = read_crop(case, 0 * shape, shape, patch_size, sample.matrix, buffers, sample.waves)
        actual_image, actual_labels = resample_crop(crop.image, crop.labels, crop.warp, PATCH, buffers)

        indices = np.indices(PATCH).reshape(3, -1).T
        positions = (indices - (patch_size - 1) / 2) @ sample.matrix.T + (shape - 1) / 2
        for wave in sample.waves:
            positions[:, wave.axis] += wave.amplitude * np.sin(indices * wave.frequencies + wave.phases).prod(1)

        def interpolate_volume(volume, padding=0.0, positions=positions):
            options = {"order": 1, "mode": "grid-constant", "cval": padding}
            return ndimage.map_coordinates(volume.astype(float), positions.T, **options).reshape(PATCH)

        np.testing.assert_allclose(actual_image, [interpolate_volume(channel) for channel in image], atol=1e-4)
        weights = [interpolate_volume(labels[0] == label, float(label == -1)) for label in range(-1, 4)]
        assert (actual_labels.numpy() != np.argmax(weights, axis=0) - 1).sum() <= 1
