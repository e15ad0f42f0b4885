"""Move volumes between grids with SimpleITK. Its transforms map output points to input points, in LPS millimetres."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy import ndimage

from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid, reorient_array
from nnunet_mambaformer.resources import get_cpu_count

ORIENTATION = "LPS"  # That of the BraTS files.
MARGIN_MM, MAX_THIN_SLICE_MM = 8, 2
_POINT_COUNT = 20_000
# Far above the precision of a header, and each at most 0.016 mm across a field of view of 250 mm.
_DIRECTION_QUANTUM, _SPACING_MANTISSA_QUANTUM, _ORIGIN_QUANTUM_MM = 2**-14, 2**-15, 2**-7


def quantize_values(values: np.ndarray, quantum: float) -> np.ndarray:
    """Round to multiples of `quantum`, up from 0.63 of it, so that round numbers are not at the threshold."""
    return np.floor(values / quantum + 0.37) * quantum


def quantize_grid(grid: Grid) -> Grid:
    """Round the geometry, so that it depends neither on the header's precision nor on the stored axis order.

    DICOM's decimals and NIfTI's float32 then give one scan the same grid, unless a value is at a rounding threshold.
    """
    voxels, canonical_grid = reorient_array(np.broadcast_to(0, grid.shape), grid, ORIENTATION)
    spacing = np.array(canonical_grid.spacing[::-1])
    mantissas, exponents = np.frexp(spacing)
    affine = from_matvec(
        quantize_values(canonical_grid.affine[:3, :3] / spacing, _DIRECTION_QUANTUM)
        * np.ldexp(quantize_values(mantissas, _SPACING_MANTISSA_QUANTUM), exponents),
        quantize_values(canonical_grid.affine[:3, 3], _ORIGIN_QUANTUM_MM),
    )
    if np.array_equal(affine, canonical_grid.affine):
        return grid
    return reorient_array(voxels, Grid(canonical_grid.shape, affine), grid.orientation)[1]


def to_itk_image(array: np.ndarray, grid: Grid) -> Any:
    """Return a copy of a (z, y, x) array as a SimpleITK image. Booleans become uint8."""
    image: Any = sitk.GetImageFromArray(array.view(np.uint8) if array.dtype == bool else array)
    spacing, origin, direction = _get_itk_geometry(grid)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction)
    return image


def resample_image(
    array: np.ndarray, grid: Grid, output_grid: Grid, transform: Any = None, *, extrapolate: bool = False
) -> np.ndarray:
    """Interpolate linearly, as float32. Points outside `grid` get 0 or, with `extrapolate`, the nearest value."""
    return _resample(array.astype(np.float32, copy=False), grid, output_grid, transform, sitk.sitkLinear, extrapolate)


def resample_mask(mask: np.ndarray, grid: Grid, output_grid: Grid, transform: Any = None) -> np.ndarray:
    """Resample a boolean mask. Blurring thick slices in plane interpolates the outline, which avoids steps."""
    values, spacing = mask.astype(np.float32), np.array(grid.spacing)
    if spacing.max() > MAX_THIN_SLICE_MM and _needs_resampling(grid, output_grid, transform):
        values = ndimage.gaussian_filter(values, (spacing.max() - spacing) / 2 / spacing, mode="nearest")
    return resample_image(values, grid, output_grid, transform) >= 0.5


def resample_labels(labels: np.ndarray, grid: Grid, output_grid: Grid, transform: Any = None) -> np.ndarray:
    """Give each output voxel the label with the largest linear interpolation weight."""
    # The interpolator is slow, but points outside its input cost nothing. One voxel of background keeps the result.
    if labels.any() and _needs_resampling(grid, output_grid, transform):
        (box,) = ndimage.find_objects((labels != 0).view(np.uint8))
        starts = [max(axis.start - 1, 0) for axis in box]
        labels = labels[tuple(slice(start, axis.stop + 1) for start, axis in zip(starts, box, strict=True))]
        grid = Grid(labels.shape, grid.affine @ from_matvec(np.eye(3), starts[::-1]))
    return _resample(labels, grid, output_grid, transform, sitk.sitkLabelLinear, extrapolate=False)


def create_output_grid(brain_mask: np.ndarray, grid: Grid) -> Grid:
    """Return an axis-aligned LPS grid of 1 mm around the brain.

    Its lattice contains the origin of `grid`, so an image that is already axis-aligned at 1 mm is not blurred.
    """
    indices = np.array(np.nonzero(brain_mask)[::-1])
    affine = LPS_TO_RAS @ grid.affine
    offsets = affine[:3, :3] @ indices
    margin = MARGIN_MM + max(grid.spacing) / 2
    # The extra quarter voxel keeps the rounding of usual spacings independent of the header's precision.
    start = np.floor(offsets.min(axis=1) - margin - 0.25)
    stop = np.ceil(offsets.max(axis=1) + margin + 0.25)
    output_affine = np.eye(4)
    output_affine[:3, 3] = affine[:3, 3] + start
    return Grid(tuple((stop - start + 1).astype(int)[::-1].tolist()), LPS_TO_RAS @ output_affine)


def sample_mask_points(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the LPS coordinates (point, 3) of evenly spread voxels of a non-empty `mask`."""
    flat_indices = np.flatnonzero(mask)
    indices = np.unravel_index(flat_indices[:: len(flat_indices) // _POINT_COUNT + 1], mask.shape)
    affine = LPS_TO_RAS @ grid.affine
    return np.column_stack(indices[::-1]) @ affine[:3, :3].T + affine[:3, 3]


def transform_points(transform: Any, points: np.ndarray) -> np.ndarray:
    """Apply a rigid transform to (point, 3) coordinates."""
    return points @ np.reshape(transform.GetMatrix(), (3, 3)).T + transform.TransformPoint((0.0, 0.0, 0.0))


def measure_distance(first: Any, second: Any, points: np.ndarray) -> float:
    """Return the largest distance in mm between the images of `points` under two rigid transforms."""
    return float(np.linalg.norm(transform_points(first, points) - transform_points(second, points), axis=1).max())


def measure_coverage(points: np.ndarray, grid: Grid) -> float:
    """Return the fraction of the LPS `points` that lie inside `grid`."""
    inverse = np.linalg.inv(LPS_TO_RAS @ grid.affine)
    indices = points @ inverse[:3, :3].T + inverse[:3, 3] + 0.5
    return float(((indices >= 0) & (indices < grid.shape[::-1])).all(axis=1).mean())


def _get_itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    affine, spacing = LPS_TO_RAS @ grid.affine, list(grid.spacing[::-1])
    return spacing, affine[:3, 3].tolist(), (affine[:3, :3] / spacing).ravel().tolist()


def _needs_resampling(grid: Grid, output_grid: Grid, transform: Any) -> bool:
    return transform is not None or grid.describe_mismatch(output_grid) is not None


def _resample(
    array: np.ndarray, grid: Grid, output_grid: Grid, transform: Any, interpolator: int, extrapolate: bool
) -> np.ndarray:
    if not _needs_resampling(grid, output_grid, transform):
        return array
    resampler: Any = sitk.ResampleImageFilter()
    spacing, origin, direction = _get_itk_geometry(output_grid)
    resampler.SetSize(output_grid.shape[::-1])
    resampler.SetOutputSpacing(spacing)
    resampler.SetOutputOrigin(origin)
    resampler.SetOutputDirection(direction)
    resampler.SetTransform(transform or sitk.Euler3DTransform())
    resampler.SetInterpolator(interpolator)
    resampler.SetUseNearestNeighborExtrapolator(extrapolate)
    resampler.SetNumberOfThreads(get_cpu_count())
    return sitk.GetArrayFromImage(resampler.Execute(to_itk_image(array, grid)))
