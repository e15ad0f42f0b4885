from collections import Counter

import numpy as np
import pytest
import torch

from nnunet_mambaformer.training.data.degradation import degrade_images, simulate_thick_slices


def test_modality_dropout_keeps_every_nonempty_subset_with_its_probability():
    images = torch.full((4000, 3, 1, 1, 2), 7.0)
    degrade_images(images, np.random.default_rng(0), (1, 1, 1), thick_slices=0, modality_dropout=0.4)
    assert set(images.unique().tolist()) == {0, 7} and torch.equal(images[..., 0], images[..., 1])
    counts = Counter(map(tuple, images.flatten(2).any(2).tolist()))
    assert len(counts) == 7 and (False,) * 3 not in counts
    probabilities = {3: 0.6**3, 2: 0.6**2 * 0.4, 1: 0.6 * 0.4**2 + 0.4**3 / 3}
    for subset, count in counts.items():
        assert count / len(images) == pytest.approx(probabilities[sum(subset)], abs=0.02)


@pytest.mark.parametrize("axis", range(3))
def test_thick_slices_equal_slab_means_interpolated_between_their_centres(axis):
    volume = np.random.default_rng(axis).normal(size=(12, 8, 16)).astype(np.float32)
    volume[:2, :3] = 0

    def resample_line(line):
        return np.interp(np.arange(len(line)), np.arange(1.5, len(line), 4), line.reshape(-1, 4).mean(1))

    expected = np.apply_along_axis(resample_line, axis, volume) * (volume != 0)
    np.testing.assert_allclose(simulate_thick_slices(torch.from_numpy(volume), axis, 4), expected, atol=1e-6)


@pytest.mark.parametrize(("spacing", "probability", "is_changed"), [(1, 1, True), (1, 0, False), (8, 1, False)])
def test_only_slices_thinner_than_the_simulated_ones_change(spacing, probability, is_changed):
    images = torch.randn(4, 4, 9, 10, 11)
    degraded = images.clone()
    degrade_images(degraded, np.random.default_rng(0), (spacing,) * 3, probability, modality_dropout=0)
    assert torch.equal(degraded, images) != is_changed
