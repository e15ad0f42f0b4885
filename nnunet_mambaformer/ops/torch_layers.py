"""The volume operators in plain PyTorch. They are the reference for the other candidates.

Volumes are contiguous (B, D, H, W, C). A weight is (C', C / groups, k, k, k) with k = 1 or 3, in any float dtype.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv3d_weight


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve with zero padding that keeps the size."""
    weight = weight.to(x.dtype, memory_format=torch.channels_last_3d)
    if weight.shape[2] == 1:
        return F.linear(x, weight.flatten(1))
    return F.conv3d(x.movedim(-1, 1), weight, padding=1, groups=x.shape[4] // weight.shape[1]).movedim(1, -1)


def compute_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of `convolve`'s weight. Only the shape of `weight` is used."""
    if weight.shape[2] == 1:
        return (grad.flatten(0, 3).T @ x.flatten(0, 3)).view(weight.shape)
    groups = x.shape[4] // weight.shape[1]
    return conv3d_weight(x.movedim(-1, 1), weight.shape, grad.movedim(-1, 1), padding=1, groups=groups)


def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    """Return leaky_relu(instance_norm(x) + residual), and the mean and inverse standard deviation as (B, 2, C)."""
    # Only batch norm has channels-last CUDA kernels, and on one sample it equals instance norm.
    samples = [torch.native_batch_norm(sample, weight, bias, None, None, True, 0.0, eps) for sample in x.flatten(1, 3)]
    outputs, means, inverse_stds = zip(*samples, strict=True)
    output = torch.stack(outputs).view(x.shape)
    if residual is not None:
        output += residual
    statistics = torch.stack([torch.stack(means), torch.stack(inverse_stds)], dim=1)
    return output if slope == 1 else F.leaky_relu_(output, slope), statistics


def compute_norm_gradients(
    grad: Tensor, x: Tensor, output: Tensor | None, weight: Tensor, statistics: Tensor, slope: float, has_residual: bool
) -> list[Tensor]:
    """Return the gradients of x, of the weight and bias as (2, C), and of any residual. `output` is None at slope 1."""
    if output is not None:
        grad = torch.ops.aten.leaky_relu_backward(grad, output, slope, True)
    samples = [
        torch.ops.aten.native_batch_norm_backward(*pair, weight, None, None, *moments, True, 0.0, [True] * 3)
        for *pair, moments in zip(grad.flatten(1, 3), x.flatten(1, 3), statistics, strict=True)
    ]
    dx, dweight, dbias = map(torch.stack, zip(*samples, strict=True))
    gradients = [dx.view(x.shape), torch.stack([dweight.sum(0), dbias.sum(0)])]
    return [*gradients, grad.clone()] if has_residual else gradients


def join_patches(patches: Tensor, skip: Tensor, stride: Sequence[int]) -> Tensor:
    """Spread patches (B, *ceil(size / stride), prod(stride) * C) over the voxels, and append the skip (B, *size, C)."""
    volume = patches.unflatten(4, (*stride, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4)
    return torch.cat([volume.flatten(1, 2)[:, : skip.shape[1], : skip.shape[2], : skip.shape[3]], skip], dim=4)


def split_patches(joined: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the transpose of `join_patches`: the patches, with zeros where they were cropped, and the skip."""
    volume, skip = joined.chunk(2, dim=4)
    d, h, w = (-size % step for size, step in zip(joined.shape[1:4], stride, strict=True))
    volume = F.pad(volume, (0, 0, 0, w, 0, h, 0, d))
    for axis in (3, 2, 1):
        volume = volume.unflatten(axis, (-1, stride[axis - 1]))
    return volume.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4), skip.clone()
