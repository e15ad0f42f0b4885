"""Rotate and scale a crop into a patch, on the device, with the results of nnU-Net's `SpatialTransform`.

That transform calls `grid_sample` over the whole patch for the image and again for every label. Here the eight
neighbours of a voxel are located once, and a label is interpolated only within its bounding box.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnunet_mambaformer.training.data.buffer_pool import BufferPool
from nnunet_mambaformer.training.data.cropping import Box, Warp

# Voxels per slab, at about 130 bytes each: small enough for the CPU cache, and large for few GPU kernel launches.
_CPU_SLAB_VOXELS = 2**16
_GPU_SLAB_VOXELS = 2**22


def resample_crop(
    image: Tensor, labels: Tensor, warp: Warp, patch_size: Sequence[int], buffers: BufferPool
) -> tuple[Tensor, Tensor]:
    """Interpolate the image (C, d, h, w) linearly, and give each voxel the label with the largest linear weight."""
    patch = buffers.allocate_device((len(image), *patch_size), image.dtype)
    patch_labels = labels.new_empty(tuple(patch_size))
    # Comparisons from float to float are vectorised on a CPU, and those that give bool are not.
    float_labels = labels.float()
    for slab, neighbours, fractions in _iterate_slabs(warp, labels.shape, patch_size, image.device):
        for volume, out in zip(image, patch[:, slab], strict=True):
            _interpolate_neighbours(_gather_neighbours(volume, neighbours), fractions, out=out)
        boxes = {
            label: (slice(max(depth.start - slab.start, 0), depth.stop - slab.start), *others)
            for label, (depth, *others) in warp.label_boxes.items()
            if depth.start < slab.stop and slab.start < depth.stop
        }
        patch_labels[slab] = _select_labels(_gather_neighbours(float_labels, neighbours), fractions, boxes)
    return patch, patch_labels


def _iterate_slabs(
    warp: Warp, source_size: Sequence[int], patch_size: Sequence[int], device: torch.device
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield slabs of n slices with each voxel's flat neighbour indices (2, 2, 2, n, H, W) and fractions (3, n, H, W).

    The tensors are built from `arange` and Python scalars, because uploading even a small tensor synchronises the GPU.
    """
    d, h, w = (torch.arange(size, dtype=torch.float32, device=device) for size in patch_size)
    rows, offsets = warp.matrix.tolist(), warp.offset.tolist()
    depths = torch.stack([d * row[0] + offset for row, offset in zip(rows, offsets, strict=True)])
    plane = torch.stack([h[:, None] * row[1] + w * row[2] for row in rows])
    slice_stride, row_stride = source_size[1] * source_size[2], source_size[2]
    pair = torch.arange(2, dtype=torch.int32, device=device)
    corners = pair[:, None, None] * slice_stride + pair[:, None] * row_stride + pair

    thickness = max((_CPU_SLAB_VOXELS if device.type == "cpu" else _GPU_SLAB_VOXELS) // plane[0].numel(), 1)
    for start in range(0, len(d), thickness):
        slab = slice(start, start + thickness)
        position = depths[:, slab, None, None] + plane[:, None]
        for wave in warp.waves:
            sines = [
                (f * x + phase).sin() for f, x, phase in zip(wave.frequencies, (d, h, w), wave.phases, strict=True)
            ]
            position[wave.axis].addcmul_(sines[0][slab, None, None], sines[1][:, None] * sines[2], value=wave.amplitude)
        for coordinates, size in zip(position, source_size, strict=True):
            # Positions outside the crop are clamped to its padding.
            coordinates.clamp_(0, size - 2)
        floor = position.int()
        first_index = floor[2].add_(floor[1], alpha=row_stride).add_(floor[0], alpha=slice_stride)
        yield slab, corners[..., None, None, None] + first_index, position.frac_()


def _gather_neighbours(volume: Tensor, neighbours: Tensor) -> Tensor:
    return volume.view(-1).index_select(0, neighbours.view(-1)).view(neighbours.shape)


def _interpolate_neighbours(values: Tensor, fractions: Tensor, out: Tensor | None = None) -> Tensor:
    """Interpolate between neighbours (2, 2, 2, ...), which are overwritten."""
    for fraction in fractions[:2]:
        values = values[0].lerp_(values[1], fraction)
    return torch.lerp(values[0], values[1], fractions[2], out=out)


def _select_labels(labels: Tensor, fractions: Tensor, boxes: dict[int, Box]) -> Tensor:
    """Return the label with the largest weight among each voxel's neighbours (2, 2, 2, n, H, W)."""
    max_weight = _interpolate_neighbours(labels.clone().eq_(-1), fractions)
    selected_labels = torch.full_like(max_weight, -1)
    # The weights sum to 1, so the background's weight is the remainder.
    background = 1 - max_weight
    for label, box in boxes.items():
        depth, rows, columns = box
        mask = labels[..., depth, rows, columns].clone().eq_(label)
        weight = _interpolate_neighbours(mask, fractions[:, depth, rows, columns])
        background[box].sub_(weight)
        selected_labels[box].masked_fill_(weight > max_weight[box], label)
        max_weight[box].clamp_(min=weight)
    return selected_labels.mul_(background.lt_(max_weight))
