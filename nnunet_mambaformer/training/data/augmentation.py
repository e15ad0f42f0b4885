"""nnU-Net's augmentation, and a stronger one, with parameter sampling separated from the transforms.

The default probabilities and ranges are those of `nnUNetTrainer.get_training_transforms`. Its library samples from the
global generators and on the image's device, which is not reproducible and synchronises the GPU. So all parameters
are sampled here, on the host, and passed to batchgeneratorsv2's transforms. Noise and blur are reimplemented: its noise
has no generator argument, and its blur builds the kernel on the CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import create_affine_matrix_2d, create_affine_matrix_3d
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Strength:
    """The values in which the `augmentation` settings differ. The defaults are nnU-Net's.

    Attributes:
        spatial_probability: Of a rotation, and of a scaling.
        extra_probability: Of each transform that nnU-Net lacks: a scale per axis, elastic deformation, and an
            intensity offset per channel.
    """

    spatial_probability: float = 0.2
    scale_range: tuple[float, float] = (0.7, 1.4)
    gamma_range: tuple[float, float] = (0.7, 1.5)
    extra_probability: float = 0.0


# "brats" follows nnU-Net's winning BraTS 2020 entry (Isensee et al., arXiv:2011.00848).
STRENGTHS = {"nnunet": Strength(), "brats": Strength(0.3, (0.65, 1.6), (0.5, 1.6), 0.3)}
MAX_DISPLACEMENT_VOXELS = 4.0
WAVELENGTH_RANGE_VOXELS = (40.0, 120.0)


@dataclass(frozen=True)
class Wave:
    """An elastic displacement along `axis` of the case: `amplitude` voxels times one sine per axis of the patch."""

    axis: int
    amplitude: float
    frequencies: list[float]
    phases: list[float]


@dataclass(frozen=True)
class AugmentationParameters:
    """The transforms of one sample. The defaults are the identity.

    Attributes:
        matrix: Maps an offset from the patch's centre to an offset in the case; None for a plain crop.
        intensity: The names of the intensity transforms, in order, each with its parameters.
        mirror_axes: The spatial axes to flip.
        waves: The elastic deformation, with at most one wave per axis. It requires a `matrix`.
    """

    matrix: np.ndarray | None = None
    intensity: dict[str, dict[str, Any]] = field(default_factory=dict)
    mirror_axes: tuple[int, ...] = ()
    waves: tuple[Wave, ...] = ()

    def apply_intensity_transforms(self, image: Tensor) -> None:
        """Run the intensity transforms in place on a patch (C, D, H, W)."""
        for name, parameters in self.intensity.items():
            _TRANSFORMS[name](image, **parameters)


@dataclass(frozen=True)
class Augmentation:
    """The settings that nnU-Net derives from the plans.

    The first four are what `nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size` returns.
    """

    rotation: tuple[float, float]
    dummy_2d: bool
    initial_patch_size: Sequence[int]
    mirror_axes: Sequence[int] | None
    use_mask_for_norm: Sequence[bool]
    strength: Strength = STRENGTHS["nnunet"]

    def sample_parameters(self, rng: np.random.Generator, channel_count: int) -> AugmentationParameters:
        """Sample the transforms of one sample and their parameters."""
        all_channels = torch.arange(channel_count)
        intensity: dict[str, dict[str, Any]] = {}
        if rng.random() < 0.1:
            # nnU-Net calls this range a variance, and uses it as a standard deviation.
            intensity["noise"] = {"sigma": rng.uniform(0, 0.1), "seed": int(rng.integers(2**63))}
        if rng.random() < 0.2:
            selected = _sample_channels(rng, channel_count)
            intensity["blur"] = {"channels": selected, "sigmas": rng.uniform(0.5, 1, (len(selected), 3)).tolist()}
        for name in ("brightness", "contrast"):
            if rng.random() < 0.15:
                multipliers = _sample_factors(rng, 0.75, 1.25, channel_count)
                intensity[name] = {"apply_to_channel": all_channels, "multipliers": multipliers}
        if rng.random() < 0.25:
            selected = _sample_channels(rng, channel_count)
            scales = rng.uniform(0.5, 1, (len(selected), 1)).repeat(3, axis=1)
            if self.dummy_2d:
                scales[:, 0] = 1
            intensity["low_resolution"] = {"apply_to_channel": selected, "scales": scales}
        for name, probability in (("inverted_gamma", 0.1), ("gamma", 0.3)):
            if rng.random() < probability:
                intensity[name] = {
                    "apply_to_channel": all_channels,
                    "gamma": _sample_factors(rng, *self.strength.gamma_range, channel_count),
                    "invert_image": [name == "inverted_gamma"] * channel_count,
                    "retain_stats": [True] * channel_count,
                }
        mirror_axes = tuple(axis for axis in self.mirror_axes or () if rng.random() < 0.5)
        if self._sample_extra(rng):
            selected = _sample_channels(rng, channel_count)
            intensity["offset"] = {"channels": selected, "offsets": rng.normal(0, 0.2, len(selected)).tolist()}
        matrix, waves = self._sample_matrix(rng), self._sample_waves(rng)
        return AugmentationParameters(np.eye(3) if waves and matrix is None else matrix, intensity, mirror_axes, waves)

    def _sample_extra(self, rng: np.random.Generator) -> bool:
        """Without extra transforms no number is sampled, so that a version 1 checkpoint resumes with its batches."""
        return self.strength.extra_probability > 0 and rng.random() < self.strength.extra_probability

    def _sample_waves(self, rng: np.random.Generator) -> tuple[Wave, ...]:
        if not self._sample_extra(rng):
            return ()
        amplitude = rng.uniform(0, MAX_DISPLACEMENT_VOXELS)
        frequencies = (math.tau / rng.uniform(*WAVELENGTH_RANGE_VOXELS, (3, 3))).tolist()
        phases = rng.uniform(0, math.tau, (3, 3)).tolist()
        return tuple(Wave(axis, amplitude, frequencies[axis], phases[axis]) for axis in range(int(self.dummy_2d), 3))

    def _sample_matrix(self, rng: np.random.Generator) -> np.ndarray | None:
        rotate, zoom = rng.random(2) < self.strength.spatial_probability
        if not (rotate or zoom):
            return None
        angles = rng.uniform(*self.rotation, size=3) if rotate else np.zeros(3)
        scales = [rng.uniform(*self.strength.scale_range) if zoom else 1.0] * 3
        if zoom and self._sample_extra(rng):
            scales = rng.uniform(*self.strength.scale_range, size=3).tolist()
        if not self.dummy_2d:
            return create_affine_matrix_3d(angles, scales)
        matrix = np.eye(3)
        matrix[1:, 1:] = create_affine_matrix_2d(angles[0], scales[1:])
        return matrix


def _sample_channels(rng: np.random.Generator, channel_count: int) -> list[int]:
    """Select each channel with probability 0.5."""
    return [channel for channel in range(channel_count) if rng.random() < 0.5]


def _sample_factors(rng: np.random.Generator, low: float, high: float, count: int) -> list[float]:
    """Sample factors from [low, 1] or [1, high], each interval with probability 0.5."""
    return [rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high) for _ in range(count)]


def _add_noise(image: Tensor, sigma: float, seed: int) -> None:
    generator = torch.Generator(image.device).manual_seed(seed)
    noise = torch.empty_like(image[0])
    for channel in image:
        channel += noise.normal_(std=sigma, generator=generator)


def _add_offsets(image: Tensor, channels: list[int], offsets: list[float]) -> None:
    for channel, offset in zip(channels, offsets, strict=True):
        image[channel].add_(offset)


def _apply_blur(image: Tensor, channels: list[int], sigmas: list[list[float]]) -> None:
    """Apply a separable Gaussian as sums of shifted views, so the weights are Python scalars and need no upload."""
    for channel, axis_sigmas in zip(channels, sigmas, strict=True):
        # batchgeneratorsv2's kernel has the odd length nearest to 6 sigma + 0.5.
        radii = [int(3 * sigma + 0.25) for sigma in axis_sigmas]
        padding = [radius for radius in reversed(radii) for _ in range(2)]
        volume = functional.pad(image[channel][None], padding, mode="reflect")[0]
        for axis, (sigma, radius) in enumerate(zip(axis_sigmas, radii, strict=True)):
            weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
            views = [volume.narrow(axis, shift, image.shape[axis + 1]) for shift in range(len(weights))]
            volume = views[0] * (weights[0] / sum(weights))
            for view, weight in zip(views[1:], weights[1:], strict=True):
                volume.add_(view, alpha=weight / sum(weights))
        image[channel] = volume


# Except for preserve_range, these constructor arguments affect only batchgeneratorsv2's sampling, which is unused.
_apply_gamma = GammaTransform(1, 0, False, 1, 1)._apply_to_image
_TRANSFORMS: dict[str, Callable[..., object]] = {
    "noise": _add_noise,
    "offset": _add_offsets,
    "blur": _apply_blur,
    "brightness": MultiplicativeBrightnessTransform(1, False)._apply_to_image,
    "contrast": ContrastTransform(1, preserve_range=True, synchronize_channels=False)._apply_to_image,
    "low_resolution": SimulateLowResolutionTransform(1, False, True, ())._apply_to_image,
    "inverted_gamma": _apply_gamma,
    "gamma": _apply_gamma,
}
