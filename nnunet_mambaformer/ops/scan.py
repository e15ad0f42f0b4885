"""The selective scan of Mamba (Gu and Dao, 2023), as a `torch.library` operator."""

from typing import Any

import torch
from torch import Tensor

from nnunet_mambaformer.ops.dispatch import select_backend
from nnunet_mambaformer.ops.interface import (
    allocate_states,
    cast_result,
    check_arguments,
    define_operator,
    needs_gradients,
    pack_gradients,
    unpack_gradients,
)
from nnunet_mambaformer.ops.self_check import run_scan


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Run mamba-ssm's recurrence with channels last. For each channel, from a state `h` of zeros:

        step = softplus(delta[t] + delta_bias)
        h = exp(step * A) * h + step * u[t] * B[t]
        out[t] = (h · C[t] + D * u[t]) * silu(z[t])

    Arguments may be strided and of mixed float types. The state is float32 with or without autocast, or float64 if
    `u` is.

    Args:
        u: The input, (batch, length, channels).
        delta: The step sizes, shaped as `u`.
        A: The decay rates, which are negative, (channels, state).
        B: How each token writes to the state, (batch, length, state).
        C: How each token reads the state, shaped as `B`.
        D: The weight of the skip connection, (channels,).
        z: The gate, shaped as `u`.
        delta_bias: Added to `delta`, (channels,).
        delta_softplus: Whether the steps go through softplus.
        backend: "numba", "mamba_ssm", "triton" or "torch". By default, it is selected automatically.

    Returns:
        A contiguous tensor of `u`'s shape and type.
    """
    tokens, per_state, per_channel = ("batch", "length", "channels"), ("batch", "length", "state"), ("channels",)
    check_arguments(
        "selective_scan",
        u=(u, tokens),
        delta=(delta, tokens),
        B=(B, per_state),
        A=(A, ("channels", "state")),
        C=(C, per_state),
        D=(D, per_channel),
        z=(z, tokens),
        delta_bias=(delta_bias, per_channel),
    )
    arguments = (u, delta, A, B, C, D, z, delta_bias)
    return scan_forward(*arguments, delta_softplus, backend, needs_gradients(*arguments))[0]


@define_operator
def scan_forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    backend: str | None,
    gradients: bool,
) -> tuple[Tensor, Tensor]:
    selected = select_backend(run_scan, u, A, backend, gradients)
    with torch.autocast(u.device.type, enabled=False):
        out, states = selected.scan_forward(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return cast_result(out, u.dtype), states


@define_operator
def scan_backward(
    grad: Tensor,
    states: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    backend: str | None,
) -> list[Tensor]:
    arguments = (u, delta, A, B, C, D, z, delta_bias)
    selected = select_backend(run_scan, u, A, backend, gradients=True)
    with torch.autocast(u.device.type, enabled=False):
        return pack_gradients(selected.scan_backward(grad, *arguments, delta_softplus, states), arguments)


@torch.library.register_fake(scan_forward)
def _allocate_output(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), allocate_states(u, A)


@torch.library.register_fake(scan_backward)
def _allocate_gradients(grad: Tensor, states: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments if isinstance(x, Tensor)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *arguments, ctx.delta_softplus, ctx.backend, _ = inputs
    ctx.save_for_backward(output[1], *arguments)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Or each backward pass would fill a gradient for the states with zeros.


def _compute_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    states, *arguments = ctx.saved_tensors
    if grad is None:
        return (None,) * (len(arguments) + 3)
    gradients = scan_backward(grad, states, *arguments, ctx.delta_softplus, ctx.backend)
    return *unpack_gradients(gradients, arguments), None, None, None


torch.library.register_autograd(scan_forward, _compute_gradients, setup_context=_save_inputs)
