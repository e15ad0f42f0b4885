"""What a backend provides, and the argument handling that the operators share."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

LANES = 16
"""Channels in one vector of the Numba kernels."""

CHUNK = 64
"""Tokens between the states that the forward scan keeps for the backward scan."""

SHORT_SEQUENCE_LENGTH = {"cuda": 2048}
"""Up to this length, chunks of `CHUNK` tokens would be too few to occupy the device."""

Gradients = Sequence[Tensor | None]
"""One gradient for each tensor argument, in the arguments' order, and None where the argument was None."""


class Backend(Protocol):
    """A module of four functions, which accept any strides and float types and compute in float32.

    Results may come in any layout and float type: the operators make them contiguous, in their arguments' types.
    """

    def scan_forward(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        delta_bias: Tensor | None,
        delta_softplus: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the state that enters each chunk: (batch, chunks, state, channels)."""

    def scan_backward(
        self,
        grad: Tensor,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        delta_bias: Tensor | None,
        delta_softplus: bool,
        states: Tensor,
    ) -> Gradients:
        """Differentiate the scan. `states` comes from this backend's own `scan_forward`."""

    def conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the causal convolution with its SiLU."""

    def conv_backward(self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
        """Differentiate the convolution."""


def define_operator(function: Callable[..., Any]) -> Any:
    """Register a function as an operator of its name. `custom_op` would import the compiler, which takes a second."""
    name = f"mambaformer::{function.__name__}"
    torch.library.define(
        name, torch.library.infer_schema(function, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(name, "default", function)
    return getattr(torch.ops.mambaformer, function.__name__).default


def summarize_error(error: Exception) -> str:
    """Return the error's type and first line, for a log message."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}"


def needs_gradients(*arguments: Tensor | None) -> bool:
    """Whether a backward pass may follow. An operator cannot tell from the inside."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments)


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The type of the arithmetic and of the scan's state."""
    return torch.promote_types(x.dtype, torch.float32)


def get_chunk_length(u: Tensor) -> int:
    return CHUNK // 4 if u.shape[1] <= SHORT_SEQUENCE_LENGTH.get(u.device.type, 0) else CHUNK


def allocate_states(u: Tensor, A: Tensor) -> Tensor:
    """Allocate the state that enters each chunk."""
    (batch, length, channels), chunk = u.shape, get_chunk_length(u)
    return u.new_empty((batch, (length + chunk - 1) // chunk, A.shape[1], channels), dtype=get_compute_dtype(u))


def check_arguments(operator: str, **arguments: tuple[Tensor | None, tuple[str, ...]]) -> None:
    """Check tensors against their axes' names, so that no kernel reads out of bounds."""
    sizes: dict[str, int] = {}
    present = [(name, tensor, axes) for name, (tensor, axes) in arguments.items() if tensor is not None]
    first, device = present[0][0], present[0][1].device
    for name, tensor, axes in present:
        if tensor.ndim == len(axes):
            sizes = dict(zip(axes, tensor.shape, strict=True)) | sizes
        if tensor.ndim != len(axes) or tensor.shape != tuple(sizes[axis] for axis in axes):
            expected = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise ValueError(f"{operator}: {name} has shape {tuple(tensor.shape)}; expected ({expected}).")
        if tensor.numel() == 0:
            raise ValueError(f"{operator}: {name} has shape {tuple(tensor.shape)}; expected no empty axis.")
        if not tensor.is_floating_point():
            raise TypeError(f"{operator}: {name} has type {tensor.dtype}; expected a floating-point type.")
        if tensor.device != device:
            raise ValueError(f"{operator}: {name} is on {tensor.device}, but {first} is on {device}.")


def cast_result(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Give a backend's result the dtype and the contiguous strides that the operator's fake implementation declares."""
    # `view` gives axes of size 1 their usual strides too, which `contiguous` leaves as they are.
    return result.to(dtype, memory_format=torch.contiguous_format).contiguous().view(-1).view(result.shape)


def pack_gradients(gradients: Gradients, arguments: Sequence[Tensor | None]) -> list[Tensor]:
    """Drop the gradients of absent arguments, since an operator cannot return None."""
    pairs = zip(gradients, arguments, strict=True)
    return [cast_result(gradient, x.dtype) for gradient, x in pairs if gradient is not None and x is not None]


def unpack_gradients(gradients: Sequence[Tensor], arguments: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Undo `pack_gradients`."""
    remaining = iter(gradients)
    return [None if argument is None else next(remaining) for argument in arguments]
