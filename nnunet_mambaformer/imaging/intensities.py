"""Remove the intensity artifacts that z-score normalization should be invariant to, but in nnU-Net is not."""

import math
from collections.abc import Sequence

import numpy as np

# Outside this range, the float32 variance overflows, or the standard deviation nears nnU-Net's epsilon of 1e-8.
SAFE_MAGNITUDES = 2.0**-10, 2.0**40
# A voxel's magnitude is its largest channel value, relative to that channel's 99th percentile. Below this, it is zero.
ZERO_MAGNITUDE = 1e-4
# A brighter margin is cleared up to the lowest of these magnitudes that separates it from the anatomy.
MARGIN_MAGNITUDES = 0.005, 0.01, 0.02, 0.04
# Relative to the number of voxels above that magnitude. The interpolated brain edge of some BraTS cases is dark too,
# but has fewer voxels and no gap.
MIN_MARGIN_FRACTION, MAX_GAP_FRACTION = 0.01, 0.005
_SAMPLE_COUNT = 100_000


def standardize_intensities(images: Sequence[np.ndarray], *, is_masked: bool = True) -> tuple[np.ndarray, ...]:
    """Return one case's MRI channels in a safe numeric range. An image that needs no change is returned as is.

    Args:
        images: Finite (z, y, x) arrays of one shape. They are not modified.
        is_masked: The background should be zero, as after skull stripping. A constant offset and a margin of near-zero
            values are then removed, because nnU-Net normalizes over all non-zero voxels.
    """
    images = [_rescale_to_safe_range(image) for image in images]
    if is_masked:
        images = [_subtract_background(image) for image in images]
        images = _clear_margin(images)
    return tuple(images)


def _rescale_to_safe_range(image: np.ndarray) -> np.ndarray:
    """Multiply by a power of two, which is exact, so that the z-scores do not change."""
    if image.dtype.itemsize <= 4 and image.dtype.kind != "f":
        return image
    magnitude = max(-float(image.min()), float(image.max()))
    if magnitude == 0 or SAFE_MAGNITUDES[0] <= magnitude <= SAFE_MAGNITUDES[1]:
        return image
    return np.ldexp(image, 10 - math.frexp(magnitude)[1]).astype(np.float32, copy=False)


def _subtract_background(image: np.ndarray) -> np.ndarray:
    """Undo the offset of an image that was normalized together with its background."""
    corners = image[np.ix_(*[[0, -1]] * 3)]
    offset = corners.flat[0]
    return image.astype(np.float32) - np.float32(offset) if offset != 0 and (corners == offset).all() else image


def _clear_margin(images: list[np.ndarray]) -> list[np.ndarray]:
    """Set voxels that are near zero in all channels to zero."""
    # An odd step, so that the sample does not align with the rows of the usual even shapes.
    step = images[0].size // _SAMPLE_COUNT | 1
    samples = np.abs([image.reshape(-1)[::step] for image in images], dtype=np.float32)
    if not samples.any(axis=1).all():
        return images
    scales = np.array([np.percentile(sample[sample > 0], 99) for sample in samples])
    magnitudes = (samples / scales[:, None]).max(axis=0)
    if not (threshold := _find_margin_threshold(magnitudes[magnitudes > 0])):
        return images
    is_margin = np.ones(images[0].shape, bool)
    for image, limit in zip(images, threshold * scales, strict=True):
        is_margin &= (image >= -limit) & (image <= limit)
    return [np.where(is_margin, 0, image) for image in images]


def _find_margin_threshold(magnitudes: np.ndarray) -> float:
    """Return the magnitude up to which voxels are margin, or 0.

    Noise that no gap separates from the anatomy is kept whole: clearing a part of it would hide it from later checks.
    """
    for threshold in MARGIN_MAGNITUDES:
        margin_count, gap_count, anatomy_count = np.histogram(
            magnitudes, [ZERO_MAGNITUDE, threshold / 2, threshold, np.inf]
        )[0]
        if margin_count > MIN_MARGIN_FRACTION * anatomy_count and gap_count <= MAX_GAP_FRACTION * anatomy_count:
            return threshold
    return ZERO_MAGNITUDE if magnitudes.min() <= ZERO_MAGNITUDE else 0
