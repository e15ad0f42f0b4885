"""Rigid registration of two MRI sequences of one head, by Mattes mutual information in SimpleITK.

The optimizer amplifies rounding differences between headers, such as DICOM's and NIfTI's of one scan. So it works in
each image's local frame, which has the voxel axes and the first voxel as its origin, from a quantized starting point.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import RigidTransform

from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid
from nnunet_mambaformer.preparation.resampling import quantize_values, sample_mask_points, to_itk_image

SPACING_QUANTUM_MM, ANGLE_QUANTUM, TRANSLATION_QUANTUM_MM = 2**-13, 2**-6, 0.5
BIN_COUNT, MAX_ITERATION_COUNT, SEED = 32, 100, 1
# The metric samples the brain and this margin. It includes the brain's outline, but not the jaw and neck, which move.
REGION_MARGIN_MM = 8


@dataclass(frozen=True)
class Level:
    """One resolution of the pyramid. The optimizer's step shrinks from `first_step_mm` to `last_step_mm`."""

    spacing_mm: float
    sample_count: int
    first_step_mm: float
    last_step_mm: float


LEVELS = (Level(5, 5_000, 4, 0.2), Level(2.5, 15_000, 1, 0.05), Level(1, 40_000, 0.3, 0.02))


class RigidRegistration:
    """Register LPS-oriented images to one reference image. `register_image` is thread-safe and deterministic."""

    def __init__(self, image: np.ndarray, grid: Grid, brain_mask: np.ndarray) -> None:
        grid, self._frame = _split_grid(grid)
        self._pyramid = _create_pyramid(image, grid)
        self._head_centre = _find_head_centre(image, grid)
        points = sample_mask_points(brain_mask, grid)
        self._brain_centre = points.mean(axis=0)
        # The squared shift of a brain voxel per radian and per mm. ITK's own estimate uses the corners of the grid,
        # which makes the steps in rotation so small that the optimizer stops early.
        self._parameter_scales = [float(points.var(axis=0).mean()) + 1] * 3 + [1.0] * 3
        self._region = _create_region(brain_mask, grid)
        self._region_mm3 = np.count_nonzero(sitk.GetArrayViewFromImage(self._region)) * math.prod(
            self._region.GetSpacing()
        )

    def register_image(self, image: np.ndarray, grid: Grid) -> Any | None:
        """Return the `Euler3DTransform` from reference points to points of `image`, or None if they never overlap."""
        grid, frame = _split_grid(grid)
        pyramid = _create_pyramid(image, grid)
        header_transform = frame.inv() * self._frame
        angles = header_transform.rotation.as_euler("ZXY")[[1, 2, 0]]  # ITK's order.
        # The headers are right unless the patient was repositioned, and the centres unless the coverage differs.
        moving_brain_centres = (
            header_transform.apply(self._brain_centre),
            _find_head_centre(image, grid) + header_transform.rotation.apply(self._brain_centre - self._head_centre),
        )
        transforms = [
            sitk.Euler3DTransform(
                self._brain_centre.tolist(),
                *quantize_values(angles, ANGLE_QUANTUM).tolist(),
                quantize_values(centre - self._brain_centre, TRANSLATION_QUANTUM_MM).tolist(),
            )
            for centre in moving_brain_centres
        ]
        for level, fixed, moving in zip(LEVELS, self._pyramid, pyramid, strict=True):
            costs = [self._optimize_transform(transform, fixed, moving, level) for transform in transforms]
            if min(costs) == math.inf:
                return None
            transforms = [transforms[costs.index(min(costs))]]
        local_matrix = np.eye(4)
        local_matrix[:3] = np.c_[np.reshape(transforms[0].GetMatrix(), (3, 3)), transforms[0].TransformPoint([0.0] * 3)]
        matrix = frame.as_matrix() @ local_matrix @ self._frame.inv().as_matrix()
        result: Any = sitk.Euler3DTransform()
        result.SetMatrix(matrix[:3, :3].ravel().tolist())
        result.SetTranslation(matrix[:3, 3].tolist())
        return result

    def _optimize_transform(self, transform: Any, fixed: Any, moving: Any, level: Level) -> float:
        """Update `transform` in place. Return its cost, which is infinite if the images do not overlap."""
        method: Any = sitk.ImageRegistrationMethod()
        # With several threads, the order of the metric's sums, and so the result, varies between runs.
        method.SetNumberOfThreads(1)
        method.SetNumberOfWorkUnits(1)
        method.SetMetricAsMattesMutualInformation(BIN_COUNT)
        method.SetMetricFixedMask(self._region)
        method.SetMetricSamplingStrategy(method.RANDOM)
        region_voxel_count = self._region_mm3 / math.prod(fixed.GetSpacing())
        method.SetMetricSamplingPercentage(min(level.sample_count / region_voxel_count, 1), SEED)
        method.MetricUseFixedImageGradientFilterOff()  # Filtering every voxel costs more than the sparse samples.
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            level.first_step_mm, level.last_step_mm, MAX_ITERATION_COUNT, 0.6, gradientMagnitudeTolerance=1e-12
        )
        method.SetOptimizerScales(self._parameter_scales)
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(fixed, moving)
        except RuntimeError:  # ITK raises it when no sample maps into `moving`, or when all samples are equal.
            return math.inf
        # Mutual information is overestimated from few samples, so a small overlap must not win.
        return method.GetMetricValue() * method.GetMetricNumberOfValidPoints()


def _split_grid(grid: Grid) -> tuple[Grid, RigidTransform]:
    """Return the grid in its local frame, and the transform from that frame to LPS coordinates."""
    spacing = np.array([*grid.spacing[::-1], 1])
    local_grid = Grid(grid.shape, LPS_TO_RAS * quantize_values(spacing, SPACING_QUANTUM_MM))
    return local_grid, RigidTransform.from_matrix(LPS_TO_RAS @ grid.affine / spacing)


def _create_pyramid(image: np.ndarray, grid: Grid) -> list[Any]:
    """Return block averages of `image` for `LEVELS`. Outliers are clipped, since they would compress the histogram."""
    sample = image[::2, ::3, ::3]
    low, high = np.percentile(sample[sample != 0] if sample.any() else image, [0.5, 99.5]).tolist()
    clipped = to_itk_image(image.clip(min(low, 0), high), grid)
    return [sitk.BinShrink(clipped, _get_shrink_factors(grid, level.spacing_mm)[::-1].tolist()) for level in LEVELS]


def _get_shrink_factors(grid: Grid, spacing_mm: float) -> np.ndarray:
    factors = quantize_values(spacing_mm / np.array(grid.spacing), 1)
    return factors.clip(1, np.maximum(np.array(grid.shape) // 8, 1)).astype(int)


def _find_head_centre(image: np.ndarray, grid: Grid) -> np.ndarray:
    return sample_mask_points(image > image.mean(), grid).mean(axis=0)


def _create_region(brain_mask: np.ndarray, grid: Grid) -> Any:
    """Return the brain and its margin as a coarse mask image."""
    factors = _get_shrink_factors(grid, REGION_MARGIN_MM / 2)
    coarse_mask = brain_mask[tuple(slice(None, None, factor) for factor in factors)]
    coarse_grid = Grid(coarse_mask.shape, grid.affine @ np.diag([*factors[::-1], 1]))
    distances = ndimage.distance_transform_edt(~coarse_mask, coarse_grid.spacing)
    return to_itk_image(distances <= REGION_MARGIN_MM + 0.1, coarse_grid)
