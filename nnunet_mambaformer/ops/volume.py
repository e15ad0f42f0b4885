"""Differentiable `torch.library` operators on contiguous (B, D, H, W, C) volumes, each with measured dispatch.

`torch_layers` defines what each one computes. A forward and a backward operator select their candidates separately.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnunet_mambaformer.ops.dispatch import run_volume_operator
from nnunet_mambaformer.ops.interface import cast_result, define_operator, get_compute_dtype


@define_operator
def convolve(x: Tensor, weight: Tensor) -> Tensor:
    return cast_result(run_volume_operator("convolve", x, weight), x.dtype)


@define_operator
def compute_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    return cast_result(run_volume_operator("compute_weight_gradient", x, grad, weight), weight.dtype)


@define_operator
def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    output, statistics = run_volume_operator("normalize", x, residual, weight, bias, eps, slope)
    return output, cast_result(statistics, get_compute_dtype(x))


@define_operator
def compute_norm_gradients(
    grad: Tensor, x: Tensor, output: Tensor | None, weight: Tensor, statistics: Tensor, slope: float, has_residual: bool
) -> list[Tensor]:
    arguments = grad, x, output, weight, statistics, slope, has_residual
    dx, dparameters, *dresidual = run_volume_operator("compute_norm_gradients", *arguments)
    return [dx, cast_result(dparameters, weight.dtype), *dresidual]


@define_operator
def join_patches(patches: Tensor, skip: Tensor, stride: Sequence[int]) -> Tensor:
    return cast_result(run_volume_operator("join_patches", patches, skip, stride), skip.dtype)


@define_operator
def split_patches(joined: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    patches, skip = run_volume_operator("split_patches", joined, stride)
    return cast_result(patches, joined.dtype), cast_result(skip, joined.dtype)


def allocate_split(joined: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return uninitialized results of `split_patches`."""
    (batch_size, *size, channels), (d, h, w) = joined.shape, stride
    grid = [(length + step - 1) // step for length, step in zip(size, stride, strict=True)]
    return joined.new_empty(batch_size, *grid, d * h * w * channels // 2), joined.new_empty(
        batch_size, *size, channels // 2
    )


def _allocate_norm_gradients(
    grad: Tensor, x: Tensor, output: Tensor | None, weight: Tensor, *rest: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape), weight.new_empty(2, len(weight)), *([x.new_empty(x.shape)] if rest[-1] else [])]


torch.library.register_fake(convolve, lambda x, weight: x.new_empty(*x.shape[:4], weight.shape[0]))
torch.library.register_fake(compute_weight_gradient, lambda x, grad, weight: weight.new_empty(weight.shape))
torch.library.register_fake(
    normalize, lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape[0], 2, x.shape[4], dtype=get_compute_dtype(x)))
)
torch.library.register_fake(compute_norm_gradients, _allocate_norm_gradients)
torch.library.register_fake(join_patches, lambda patches, skip, _: skip.new_empty(*skip.shape[:4], 2 * skip.shape[4]))
torch.library.register_fake(split_patches, allocate_split)


def _save_conv_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    dx = dweight = None
    grad = grad.contiguous()
    if ctx.needs_input_grad[0]:
        is_depthwise = weight.shape[1] != x.shape[4]
        dx = convolve(grad, (weight if is_depthwise else weight.transpose(0, 1)).flip(2, 3, 4))
    if ctx.needs_input_grad[1]:
        dweight = compute_weight_gradient(x, grad, weight)
    return dx, dweight


def _save_norm_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, _, _, ctx.slope = inputs
    ctx.has_residual = residual is not None
    # The output is needed only for its sign, which a slope of 1 ignores.
    ctx.save_for_backward(x, None if ctx.slope == 1 else output[0], weight, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate_norm(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dx, dparameters, *dresidual = compute_norm_gradients(grad, *ctx.saved_tensors, ctx.slope, ctx.has_residual)
    return dx, dresidual[0] if dresidual else None, *dparameters.unbind(), None, None


def _save_stride(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.stride = inputs[2]


torch.library.register_autograd(convolve, _differentiate_conv, setup_context=_save_conv_inputs)
torch.library.register_autograd(normalize, _differentiate_norm, setup_context=_save_norm_inputs)
torch.library.register_autograd(
    join_patches, lambda ctx, grad: (*split_patches(grad, ctx.stride), None), setup_context=_save_stride
)
