"""Compute the grid of a DICOM series and stack its slices."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, TOLERANCE_VOXELS, Grid
from nnunet_mambaformer.imaging.image_io import MAX_VOXEL_COUNT
from nnunet_mambaformer.preparation.dicom.headers import MIN_SLICE_COUNT, Frame, Series, read_dataset
from nnunet_mambaformer.preparation.dicom.redaction import mask_path
from nnunet_mambaformer.preparation.extra import import_extra
from nnunet_mambaformer.utils.formatting import format_count, format_shape

EXPORT_HINT = "Export the series again."
_MIN_TILT_PIXELS = 0.25  # Smaller in-plane offsets come from the rounding of positions and directions in headers.


@dataclass(frozen=True)
class SliceStack:
    """The geometry of a series.

    Attributes:
        frames: The slices, ordered along their normal.
        grid: An orthogonal grid with one plane per slice. For a tilted series it is larger than a slice.
        offsets: For a tilted series, the (y, x) position of each slice's first pixel in its plane. Otherwise None.
    """

    frames: tuple[Frame, ...]
    grid: Grid
    offsets: np.ndarray | None


def compute_slice_stack(series: Series) -> SliceStack:
    """Return the geometry of `series`, or raise `InputError` if its slices do not form one complete volume."""
    if invalid_count := sum(not frame.position for frame in series.frames):
        raise InputError(
            f"{series.label} has {format_count(invalid_count, 'image')} without a valid position, orientation or pixel "
            f"spacing. {EXPORT_HINT}"
        )
    if len(series.frames) < MIN_SLICE_COUNT:
        raise InputError(
            f"{series.label} has {format_count(len(series.frames), 'slice')}; expected at least {MIN_SLICE_COUNT}."
        )
    first = series.frames[0]
    if series.is_colour or any(
        frame.shape != first.shape or not np.allclose(frame.pixel_spacing, first.pixel_spacing, rtol=1e-3)
        for frame in series.frames
    ):
        raise InputError(f"{series.label} has colour images or several image sizes; expected one grayscale volume.")
    # The nearest orthonormal pair, because headers round the directions.
    left, singular_values, right = np.linalg.svd(np.reshape(first.orientation, (2, 3)), full_matrices=False)
    if not np.allclose(singular_values, 1, atol=0.01):
        raise InputError(f"{series.label} has the orientation {first.orientation}; expected orthogonal unit vectors.")
    axes = np.vstack([left @ right, np.cross(*(left @ right))])  # Rows: the x, y and z directions.
    frames = tuple(sorted(series.frames, key=lambda frame: axes[2] @ frame.position))
    coordinates = np.subtract([frame.position for frame in frames], frames[0].position) @ axes.T
    spacing = np.array([*first.pixel_spacing[::-1], _compute_slice_spacing(series, frames, coordinates[:, 2])])

    offsets, start, shape = None, np.zeros(2), np.array(first.shape)
    if np.abs(shifts := (coordinates / spacing)[:, 1::-1].round(3)).max() >= _MIN_TILT_PIXELS:
        start = np.floor(shifts.min(axis=0))
        offsets = shifts - start
        shape = shape + np.ceil(offsets.max(axis=0))
    if math.prod(sizes := [len(frames), *map(int, shape)]) > MAX_VOXEL_COUNT:
        raise InputError(f"{series.label} spans {format_shape(sizes[::-1])} voxels; expected at most 2^31 in total.")
    affine = np.eye(4)
    affine[:3, :3] = axes.T * spacing
    affine[:3, 3] = frames[0].position + affine[:3, :2] @ start[::-1]
    return SliceStack(frames, Grid(tuple(sizes), LPS_TO_RAS @ affine), offsets)


def describe_missing_end_slices(series: Series) -> str | None:
    """Return the header's evidence that a first or last slice is missing, which the positions cannot show."""
    numbers = [number for number in series.instance_numbers if number is not None]
    # A larger difference means that the numbering or the count includes other series.
    if numbers and 1 < min(numbers) <= len(numbers) / 4 + 1:
        return f"its instance numbers start at {min(numbers)}"
    if numbers and len(numbers) < (series.declared_image_count or 0) < 1.5 * len(numbers):
        return f"it has {len(numbers)} of the {series.declared_image_count:.0f} images that its header declares"
    return None


def read_volume(series: Series) -> tuple[np.ndarray, Grid]:
    """Return the (z, y, x) voxels and the grid. They have the stored dtype, or float32 if rescaled or tilted."""
    stack = compute_slice_stack(series)
    frames_by_path: dict[Path, list[Frame]] = defaultdict(list)
    for frame in stack.frames:
        frames_by_path[frame.path].append(frame)
    slices = {}
    for path, frames in frames_by_path.items():
        pixels = _decode_pixels(path, frames, series)
        for frame, image in zip(frames, pixels, strict=True):
            slope, intercept = frame.rescale
            slices[frame] = image if frame.rescale == (1, 0) else (image * slope + intercept).astype(np.float32)
    if stack.offsets is None:
        volume = np.stack([slices[frame] for frame in stack.frames])
        return volume.astype(volume.dtype.newbyteorder("="), copy=False), stack.grid
    from scipy import ndimage  # It would add 0.25 s to every start of `segment`.

    volume = np.empty(stack.grid.shape, np.float32)
    for plane, frame, offset in zip(volume, stack.frames, stack.offsets, strict=True):
        image = slices[frame].astype(np.float32)
        ndimage.affine_transform(image, [1, 1], -offset, plane.shape, plane, order=1, mode="grid-constant")
    return volume, stack.grid


def _compute_slice_spacing(series: Series, frames: tuple[Frame, ...], heights: np.ndarray) -> float:
    """Return the distance between slices, whose ascending `heights` along their normal start at 0."""
    gaps, spacing = np.diff(heights), heights[-1] / (len(heights) - 1)
    if gaps.min() < 0.01:
        raise InputError(f"{series.label} has several images at one position; expected one volume.")
    if np.abs(heights - spacing * np.arange(len(heights))).max() > TOLERANCE_VOXELS * spacing:
        steps = gaps / gaps.min()
        missing_count = int(np.rint(steps).sum()) - len(steps)
        if missing_count and np.allclose(steps, np.rint(steps), rtol=0.02):
            raise InputError(
                f"{series.label} is missing {format_count(missing_count, 'slice')}: after slice {gaps.argmax() + 1} "
                f"there is a gap of {gaps.max():.3g} mm; expected {gaps.min():.3g} mm. {EXPORT_HINT}"
            )
        raise InputError(
            f"{series.label} has slices {gaps.min():.3g} to {gaps.max():.3g} mm apart; expected a constant spacing. "
            "Select another series with --series, or resample this one to a NIfTI file."
        )
    numbers = [number for number in series.instance_numbers if number is not None]
    if numbers and max(numbers) - min(numbers) >= len(numbers) and 0 < abs(series.slice_spacing or 0) < spacing / 1.5:
        raise InputError(
            f"{series.label} is missing slices: its {len(frames)} slices are {spacing:.3g} mm apart, and its header "
            f"declares {series.slice_spacing:.3g} mm. {EXPORT_HINT}"
        )
    return float(spacing)


def _decode_pixels(path: Path, frames: list[Frame], series: Series) -> list[np.ndarray]:
    pydicom, location = import_extra("pydicom"), f"the file {mask_path(path.name)} of {series.label}"
    import_extra("gdcm")
    try:
        dataset = read_dataset(path)
        syntax = dataset.file_meta.TransferSyntaxUID
        is_lossy_12_bit = (
            syntax == pydicom.uid.JPEGExtended12Bit and dataset.BitsStored > 8
        )  # GDCM's plugin refuses it.
        if is_lossy_12_bit or not pydicom.pixels.get_decoder(syntax).is_available:
            raise NotImplementedError
        pixels = pydicom.pixels.pixel_array(dataset).reshape(-1, *frames[0].shape)
        return [pixels[frame.index or 0] for frame in frames]
    except NotImplementedError:
        raise InputError(
            f"{location} has the unsupported transfer syntax {syntax.name}. Export the series uncompressed."
        ) from None
    except MemoryError:
        raise
    except Exception:  # A damaged file can make pydicom raise any type, and the message may contain the path.
        raise InputError(f"{location} is truncated or damaged: its pixels cannot be decoded. {EXPORT_HINT}") from None
