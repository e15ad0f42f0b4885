"""Read the voxels that a patch depends on into host buffers, unless they are on the device already."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from nnunet_mambaformer.training.data.augmentation import Wave
from nnunet_mambaformer.training.data.buffer_pool import BufferPool
from nnunet_mambaformer.training.data.case_cache import TrainingCase

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Warp:
    """Voxel `index` of the patch lies at `matrix @ index + offset` in the crop, displaced by any `waves`.

    Attributes:
        label_boxes: For each foreground label of the crop, its bounding box in the patch. Computing the boxes
            on the host avoids a device synchronisation, and most of the interpolation for small structures.
    """

    matrix: np.ndarray
    offset: np.ndarray
    label_boxes: dict[int, Box]
    waves: tuple[Wave, ...] = ()


@dataclass(frozen=True)
class CropBuffer:
    """Image (C, d, h, w) and labels (d, h, w).

    Without a warp they are the patch itself. With one, each axis has a voxel of padding before it and two after it,
    so that interpolation needs no bounds check.

    Attributes:
        image_padding: None for a host buffer. For a view of a case on the device, the `F.pad` argument that it lacks.
    """

    image: Tensor
    labels: Tensor
    image_padding: list[int] | None
    warp: Warp | None


def read_crop(
    case: TrainingCase,
    window_start: np.ndarray,
    window_size: np.ndarray,
    patch_size: np.ndarray,
    matrix: np.ndarray | None,
    buffers: BufferPool,
    waves: tuple[Wave, ...] = (),
) -> CropBuffer:
    """Read the bounding box of the patch at the window's centre, after its transformation by `matrix` and `waves`."""
    shape = np.array(case.image.shape[1:])
    if matrix is None:
        start = window_start + window_size // 2 - patch_size // 2
        stop = start + patch_size
        return CropBuffer(*_read_padded(case, start.clip(min=0), stop.clip(max=shape), start, stop, buffers), None)

    centre = window_start + (window_size - 1) / 2
    half_size = (patch_size - 1) / 2
    margin = max((wave.amplitude for wave in waves), default=0.0)
    radius = np.abs(matrix) @ half_size + margin
    # nnU-Net pads beyond its window even where the case extends further.
    low = np.floor(centre - radius).astype(int).clip(min=window_start).clip(min=0)
    high = (np.ceil(centre + radius).astype(int) + 1).clip(max=window_start + window_size).clip(max=shape)
    start = low - 1
    image, labels, image_padding = _read_padded(case, low, high, start, high + 2, buffers)
    offset = centre - start - matrix @ half_size
    label_boxes = _compute_label_boxes(labels.numpy(), matrix, offset, patch_size, margin)
    return CropBuffer(image, labels, image_padding, Warp(matrix, offset, label_boxes, waves))


def _make_box(start: np.ndarray, stop: np.ndarray) -> Box:
    return tuple(map(slice, start.tolist(), stop.tolist()))


def _read_padded(
    case: TrainingCase, low: np.ndarray, high: np.ndarray, start: np.ndarray, stop: np.ndarray, buffers: BufferPool
) -> tuple[Tensor, Tensor, list[int] | None]:
    """Read the box from `low` to `high`, and pad it to `start` and `stop` with intensity 0 and label -1."""
    size, box, unpadded_box = (stop - start).tolist(), _make_box(low, high), _make_box(low - start, high - start)

    def read_volume(volume: Any, dtype: torch.dtype, padding: int) -> Tensor:
        # NumPy, because torch would start an OpenMP thread pool in every reader thread.
        buffer = buffers.allocate_host((volume.shape[0], *size), dtype)
        # Read per channel, so that each temporary array is small enough for the allocator to reuse.
        for channel, out in enumerate(buffer.numpy()):
            out[unpadded_box] = volume[channel, *box]
        for axis, extent in enumerate(unpadded_box, start=1):
            axis_first = buffer.numpy().swapaxes(0, axis)
            axis_first[: extent.start] = axis_first[extent.stop :] = padding
        return buffer

    labels = read_volume(case.labels, torch.int16, -1)[0]
    if isinstance(case.image, Tensor):
        return case.image[:, *box], labels, np.stack([low - start, stop - high], axis=1)[::-1].ravel().tolist()
    return read_volume(case.image, torch.float32, 0), labels, None


def _compute_label_boxes(
    labels: np.ndarray, matrix: np.ndarray, offset: np.ndarray, patch_size: np.ndarray, margin: float
) -> dict[int, Box]:
    # find_objects is slow per voxel, so it gets only the slices and rows that hold foreground.
    slices, rows = np.nonzero(labels.max(axis=2) > 0)
    if not len(slices):
        return {}
    corner = np.array([slices.min(), rows.min(), 0])
    source_boxes = ndimage.find_objects(labels[corner[0] : slices.max() + 1, corner[1] : rows.max() + 1])
    inverse = np.linalg.inv(matrix)
    boxes = {}
    for label, box in enumerate(source_boxes, start=1):
        if box is None:
            continue
        # A voxel has weight up to one voxel away.
        low, high = corner + np.array([(extent.start - 1, extent.stop) for extent in box]).T
        centre, radius = inverse @ ((low + high) / 2 - offset), np.abs(inverse) @ ((high - low) / 2 + margin)
        start = np.ceil(centre - radius).astype(int).clip(min=0)
        stop = np.minimum(np.floor(centre + radius).astype(int) + 1, patch_size)
        if (start < stop).all():
            boxes[label] = _make_box(start, stop)
    return boxes
