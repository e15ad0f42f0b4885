"""Simulate clinical acquisitions, with thick slices and missing sequences, in a batch from any loader."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

SLICE_THICKNESS_RANGE_MM = (2.0, 7.0)
THICK_CHANNEL_PROBABILITY = 0.75  # A protocol often has one thin-slice sequence, usually the T1ce.


def degrade_images(
    images: Tensor, rng: np.random.Generator, spacing: Sequence[float], thick_slices: float, modality_dropout: float
) -> None:
    """Degrade normalised images (B, C, D, H, W) in place.

    Args:
        spacing: The voxel size in mm.
        thick_slices: The probability that a sample gets thick slices along a random axis.
        modality_dropout: The probability that a channel is set to zero. One channel of each sample always remains.
    """
    for image in images:
        if rng.random() < thick_slices:
            axis, thickness = int(rng.integers(3)), rng.uniform(*SLICE_THICKNESS_RANGE_MM)
            for channel in np.flatnonzero(rng.random(len(image)) < THICK_CHANNEL_PROBABILITY).tolist():
                image[channel] = simulate_thick_slices(image[channel], axis, thickness / spacing[axis])
        is_dropped = rng.random(len(image)) < modality_dropout
        if is_dropped.all():
            is_dropped[rng.integers(len(image))] = False
        for channel in np.flatnonzero(is_dropped).tolist():
            image[channel].zero_()


def simulate_thick_slices(volume: Tensor, axis: int, factor: float) -> Tensor:
    """Average `factor` slices of (D, H, W) at a time along `axis`, and interpolate back. Masked voxels stay zero."""
    lines = volume.movedim(axis, -1)
    length = lines.shape[-1]
    slices = F.adaptive_avg_pool1d(lines, min(max(round(length / factor), 1), length))
    return F.interpolate(slices, length, mode="linear").movedim(-1, axis) * volume.ne(0)
