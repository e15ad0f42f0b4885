"""Narrow convolutions on PyTorch's own kernels, with several neighbouring voxels folded into the channel axis.

(B, D, H, W, C) is the same memory as (B, D, H, W / n, n C). A block-banded weight gives the same result there, with n
times the arithmetic on operands that are wide enough for tensor cores.
"""

import math

import torch
from torch import Tensor

from nnunet_mambaformer.ops import torch_layers

MAX_CHANNELS = 32
FOLD_FACTORS = {1: 8, 3: 4}  # By kernel size.


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    band = _create_band(x, weight)
    folded = torch.einsum("pqtk,oidhk->poqidht", band, weight).flatten(2, 3).flatten(0, 1)
    return torch_layers.convolve(_fold(x, band), folded).reshape(*x.shape[:4], -1)


def compute_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    band = _create_band(x, weight)
    factor, (output_channels, input_channels, *kernel_size) = len(band), weight.shape
    folded_weight = weight.new_empty(factor * output_channels, factor * input_channels, *kernel_size)
    folded = torch_layers.compute_weight_gradient(_fold(x, band), _fold(grad, band), folded_weight)
    folded = folded.unflatten(1, (factor, -1)).unflatten(0, (factor, -1))
    return torch.einsum("pqtk,poqidht->oidhk", band, folded.to(band.dtype))


def _fold(volume: Tensor, band: Tensor) -> Tensor:
    return volume.view(*volume.shape[:3], -1, len(band) * volume.shape[4])


def _create_band(x: Tensor, weight: Tensor) -> Tensor:
    """Return 1 at [p, q, t, k] if tap k of output voxel p reads voxel q of folded tap t, and 0 elsewhere."""
    kernel_size = weight.shape[2]
    factor = math.gcd(x.shape[3], FOLD_FACTORS[kernel_size])
    if factor == 1 or weight.shape[1] != x.shape[4] or max(weight.shape[:2]) > MAX_CHANNELS:
        raise NotImplementedError
    voxel, tap = torch.arange(factor, device=x.device), torch.arange(kernel_size, device=x.device) - kernel_size // 2
    offset = voxel[:, None] + factor * tap - voxel[:, None, None]
    return (offset[..., None] == tap).to(weight.dtype)
