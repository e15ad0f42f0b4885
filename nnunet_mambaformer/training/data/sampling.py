"""Patch positions, sampled by the rules of nnU-Net 2.9's data loader from an explicit random generator."""

from collections.abc import Sequence

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mambaformer.training.data.case_cache import TrainingCase


class WindowSampler:
    """Samples the window that nnU-Net crops before rotation and scaling. The patch is at the window's centre.

    Args:
        patch_size: The network's input size.
        window_size: nnU-Net's "initial patch size". Without augmentation it equals `patch_size`.
        label_manager: With an ignore label, every window is centred on an annotated voxel.
    """

    def __init__(self, patch_size: Sequence[int], window_size: Sequence[int], label_manager: LabelManager) -> None:
        self.patch_size = np.array(patch_size)
        self.window_size = np.array(window_size)
        self._annotated_key = (-1, *label_manager.all_labels) if label_manager.has_ignore_label else None

    def sample_start(self, rng: np.random.Generator, case: TrainingCase, force_foreground: bool) -> np.ndarray:
        """Return the coordinates of the window's first voxel, which may be outside the case."""
        keys = [key for key in case.sampling_locations if key != self._annotated_key] if force_foreground else []
        keys = keys or [key for key in case.sampling_locations if key == self._annotated_key]
        if keys:
            voxels = case.sampling_locations[keys[rng.integers(len(keys))]]
            return voxels[rng.integers(len(voxels))] - self.window_size // 2
        shape = np.array(case.image.shape[1:])
        margin = (self.window_size - np.minimum(self.patch_size, shape) + 1) // 2
        return rng.integers(-margin, shape + margin - self.window_size, endpoint=True)
