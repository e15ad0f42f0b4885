"""Allocate for the Triton kernels of the volume operators, and launch them. `torch_layers` documents each function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from nnunet_mambaformer.ops.triton import instance_norm
from nnunet_mambaformer.ops.triton.dense_conv import dense_forward_kernel, dense_weight_gradient_kernel
from nnunet_mambaformer.ops.triton.depthwise_conv import depthwise_forward_kernel, depthwise_weight_gradient_kernel
from nnunet_mambaformer.ops.triton.patches import patches_kernel
from nnunet_mambaformer.ops.volume import allocate_split

CHANNEL_BLOCK = 16
DENSE_FORWARD = {"ROWS": 64, "PLANES": 32, "OUT_BLOCK": 16, "num_warps": 4, "num_stages": 2}
DENSE_FORWARD_REDUCTIONS = ({"num_stages": 2}, {"num_stages": 1}, {"num_stages": 1, "OUT_BLOCK": 8, "ROWS": 32})
DENSE_WEIGHT_GRADIENT = {"ROWS": 64, "PLANES": 64, "num_warps": 4, "num_stages": 2}
DEPTHWISE_FORWARD = {"VOXELS": 64, "BLOCK": 16, "num_warps": 4}
DEPTHWISE_WEIGHT_GRADIENT = {"VOXELS": 64, "BLOCK": 16, "STEPS": 8, "num_warps": 4}
NORM_REDUCTION = {"VOXELS": 256, "BLOCK": 16, "STEPS": 8, "num_warps": 4}
ELEMENTWISE = {"VOXELS": 128, "BLOCK": 16, "num_warps": 4}


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[2] == 1:
        raise NotImplementedError
    batch_size, depth, height, width, channels = x.shape
    output = x.new_empty(*x.shape[:4], len(weight))
    if weight.shape[1] != channels:
        grid = (_count_programs(x, DEPTHWISE_FORWARD),)
        taps = weight.flatten(1).T.contiguous()
        depthwise_forward_kernel[grid](x, taps, output, *_get_sizes(x), **DEPTHWISE_FORWARD)
        return output

    options = _select_dense_tiles(x)
    out_block = options["OUT_BLOCK"]
    # A pair's first voxel reads the window's first three voxels, and its second voxel the last three.
    padded = F.pad(weight, (1, 1, 0, 0, 0, 0, 0, options["IN_BLOCK"] - channels, 0, -len(weight) % out_block))
    pairs = padded.unfold(4, 4, 1).flip(4).unflatten(0, (-1, out_block))
    taps = pairs.permute(0, 3, 4, 6, 2, 5, 1).to(x.dtype, memory_format=torch.contiguous_format).contiguous()
    tile_count = cdiv(height * cdiv(width, 2), options["ROWS"])
    dense_grid = (tile_count * len(taps), cdiv(depth, options["PLANES"]), batch_size)
    dense_forward_kernel[dense_grid](x, taps, output, depth, height, width, channels, len(weight), **options)
    return output


def compute_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[2] == 1:
        raise NotImplementedError
    batch_size, depth, height, width, channels = x.shape
    if weight.shape[1] != channels:
        options = DEPTHWISE_WEIGHT_GRADIENT
        span_count = cdiv(_get_sizes(x)[0], options["VOXELS"] * options["STEPS"])
        partial_sums = x.new_empty(span_count, 27, channels, dtype=torch.float32)
        grid = (9 * span_count * cdiv(channels, options["BLOCK"]),)
        depthwise_weight_gradient_kernel[grid](x, grad, partial_sums, *_get_sizes(x), **options)
        return partial_sums.sum(0).T.reshape(weight.shape)

    in_block, out_block = min(_select_dense_tiles(x)["IN_BLOCK"], CHANNEL_BLOCK), CHANNEL_BLOCK
    options = DENSE_WEIGHT_GRADIENT | {"IN_BLOCK": in_block, "OUT_BLOCK": out_block}
    in_count, out_count = cdiv(channels, in_block), cdiv(len(weight), out_block)
    tile_count, slab_count = cdiv(height * cdiv(width, 2), options["ROWS"]), cdiv(depth, options["PLANES"])
    shape = (batch_size * slab_count * tile_count, out_count, in_count, 3, 3, 4, in_block, 2, out_block)
    partial_sums = x.new_empty(shape, dtype=torch.float32)
    dense_grid = (tile_count * out_count * in_count, slab_count, batch_size)
    dense_weight_gradient_kernel[dense_grid](
        x, grad, partial_sums, depth, height, width, channels, len(weight), **options
    )
    sums = partial_sums.sum(0)
    taps = sums[..., :3, :, 0, :] + sums[..., 1:, :, 1, :]
    return taps.permute(0, 6, 1, 5, 2, 3, 4).flatten(2, 3).flatten(0, 1)[: len(weight), :channels]


def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    sums = _reduce_voxels(instance_norm.norm_moments_kernel, x)
    output, statistics = torch.empty_like(x), torch.empty_like(sums)
    _map_voxels(instance_norm.norm_forward_kernel, x, residual, weight, bias, sums, output, statistics, eps, slope)
    return output, statistics


def compute_norm_gradients(
    grad: Tensor, x: Tensor, output: Tensor | None, weight: Tensor, statistics: Tensor, slope: float, has_residual: bool
) -> list[Tensor]:
    inputs = grad, x, output, statistics, slope
    sums = _reduce_voxels(instance_norm.norm_gradient_sums_kernel, *inputs)
    dx, dresidual = torch.empty_like(x), torch.empty_like(x) if has_residual else None
    _map_voxels(instance_norm.norm_backward_kernel, *inputs, weight, sums, dx, dresidual)
    return [dx, sums.sum(0)] if dresidual is None else [dx, sums.sum(0), dresidual]


def join_patches(patches: Tensor, skip: Tensor, stride: Sequence[int]) -> Tensor:
    joined = skip.new_empty(*skip.shape[:4], 2 * skip.shape[4])
    grid = (_count_programs(skip, ELEMENTWISE),)
    patches_kernel[grid](patches, skip, joined, *_get_sizes(skip), *stride, SPLIT=False, **ELEMENTWISE)
    return joined


def split_patches(joined: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    patches, skip = allocate_split(joined, stride)
    if patches.numel() > skip.numel():
        patches.zero_()
    grid = (_count_programs(skip, ELEMENTWISE),)
    patches_kernel[grid](patches, skip, joined, *_get_sizes(skip), *stride, SPLIT=True, **ELEMENTWISE)
    return patches, skip


def _get_dense_memory_limit(device: torch.device) -> float:
    """Return the bytes of shared memory that a program of the dense convolution may use."""
    if device.type == "cpu":  # Triton's interpreter.
        return math.inf
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:  # Triton multiplies without tensor cores there, and spills kilobytes of registers.
        raise NotImplementedError
    return properties.shared_memory_per_block_optin


def _select_dense_tiles(x: Tensor) -> dict[str, int]:
    """Return the largest tiles whose nine weight matrices and three windows per stage fit in shared memory."""
    in_block = max(next_power_of_2(x.shape[4]), 4)
    for reduction in DENSE_FORWARD_REDUCTIONS:
        options = DENSE_FORWARD | reduction | {"IN_BLOCK": in_block}
        column_count = 9 * 2 * options["OUT_BLOCK"] + 3 * options["ROWS"] * options["num_stages"]
        if 4 * in_block * column_count * x.itemsize + 4096 <= _get_dense_memory_limit(x.device):
            return options
    raise NotImplementedError


def _get_sizes(x: Tensor) -> tuple[int, ...]:
    """Return the batch's voxel count, and the depth, height, width and channel count."""
    return x.shape[:4].numel(), *x.shape[1:]


def _count_programs(x: Tensor, options: dict[str, int]) -> int:
    return cdiv(x.shape[:-1].numel(), options["VOXELS"]) * cdiv(x.shape[-1], options["BLOCK"])


def _reduce_voxels(kernel: Any, x: Tensor, *arguments: Any) -> Tensor:
    """Launch a kernel that writes two sums for each span, and return their totals as (B, 2, C)."""
    voxel_count, channels = x.shape[1:4].numel(), x.shape[4]
    span_count = cdiv(voxel_count, NORM_REDUCTION["VOXELS"] * NORM_REDUCTION["STEPS"])
    partial_sums = x.new_empty(span_count, len(x), 2, channels, dtype=torch.float32)
    grid = (span_count * cdiv(channels, NORM_REDUCTION["BLOCK"]), len(x))
    kernel[grid](x, *arguments, partial_sums, voxel_count, channels, **NORM_REDUCTION)
    return partial_sums.sum(0)


def _map_voxels(kernel: Any, x: Tensor, *arguments: Any) -> None:
    grid = (_count_programs(x[0], ELEMENTWISE), len(x))
    kernel[grid](x, *arguments, x.shape[1:4].numel(), x.shape[4], **ELEMENTWISE)
