"""The Mamba block's depthwise causal convolution with its SiLU, as a `torch.library` operator."""

from typing import Any

import torch
from torch import Tensor

from nnunet_mambaformer.ops.dispatch import select_backend
from nnunet_mambaformer.ops.interface import (
    cast_result,
    check_arguments,
    define_operator,
    needs_gradients,
    pack_gradients,
    unpack_gradients,
)
from nnunet_mambaformer.ops.self_check import run_causal_conv


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str | None = None) -> Tensor:
    """Return `silu(bias + sum(weight[:, k] * x[t - (width - 1) + k] for k in range(width)))`, with zeros before `x`.

    Args:
        x: The input, (batch, length, channels).
        weight: (channels, width), whose last column weighs the current token.
        bias: (channels,).
        backend: As for `selective_scan`.

    Returns:
        A contiguous tensor of `x`'s shape and type.
    """
    check_arguments(
        "causal_conv1d",
        x=(x, ("batch", "length", "channels")),
        weight=(weight, ("channels", "width")),
        bias=(bias, ("channels",)),
    )
    return conv_forward(x, weight, bias, backend, needs_gradients(x, weight, bias))


@define_operator
def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str | None, gradients: bool) -> Tensor:
    selected = select_backend(run_causal_conv, x, weight, backend, gradients)
    return cast_result(selected.conv_forward(x, weight, bias), x.dtype)


@define_operator
def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str | None) -> list[Tensor]:
    selected = select_backend(run_causal_conv, x, weight, backend, gradients=True)
    return pack_gradients(selected.conv_backward(grad, x, weight, bias), (x, weight, bias))


@torch.library.register_fake(conv_forward)
def _allocate_output(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake(conv_backward)
def _allocate_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments if isinstance(x, Tensor)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *arguments, ctx.backend, _ = inputs
    ctx.save_for_backward(*arguments)


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = ctx.saved_tensors
    return *unpack_gradients(conv_backward(grad, *arguments, ctx.backend), arguments), None, None


torch.library.register_autograd(conv_forward, _compute_gradients, setup_context=_save_inputs)
