"""Allocate for the Triton kernels and launch them. Nothing here waits for the GPU, so CUDA graphs can record it."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nnunet_mambaformer.ops.interface import Gradients, allocate_states, get_chunk_length
from nnunet_mambaformer.ops.triton.conv import conv_backward_kernel, conv_forward_kernel
from nnunet_mambaformer.ops.triton.scan_backward import forward_sweep_kernel, reverse_sweep_kernel
from nnunet_mambaformer.ops.triton.scan_forward import carry_kernel, output_kernel, pack_kernel, summary_kernel

WARP = 32
PACK_TOKENS = 64
CARRY_CHUNKS, CARRY_CHANNELS = 128, 16
CONV_CHUNK = 16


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
) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(u):
        scan = _ScanLauncher(u, delta, A, B, C, delta_bias, delta_softplus)
        scan.launch(summary_kernel, scan.summaries, scan.delta_sums)
        states, out = scan.carry(reverse=False), u.new_empty(u.shape)
        scan.launch(output_kernel, _with_strides(D), _with_strides(z), states, out)
    return out, states


def scan_backward(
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
    with torch.cuda.device_of(u):
        scan = _ScanLauncher(u, delta, A, B, C, delta_bias, delta_softplus)
        shared = (_with_strides(D), _with_strides(z), _with_strides(grad), states)
        du, ddelta, gains = u.new_empty(u.shape), delta.new_empty(u.shape), states.new_empty(u.shape)
        dz = None if z is None else z.new_empty(u.shape)
        tangents, dA = torch.empty_like(states), torch.empty_like(states)
        dD, dbias = torch.empty_like(scan.delta_sums), torch.empty_like(scan.delta_sums)
        dB, dC = (states.new_empty((scan.channel_blocks, *scan.packed[:, :, 0].shape)) for _ in range(2))
        scan.launch(forward_sweep_kernel, *shared, scan.summaries, scan.delta_sums, tangents, gains, dA, dC, dz)
        from_later = scan.carry(reverse=True)
        scan.launch(
            reverse_sweep_kernel, *shared, from_later, tangents, _with_strides(gains), dA, dB, dD, dbias, du, ddelta
        )
    _, length, state = B.shape
    return (
        du,
        ddelta,
        dA.sum((0, 1)).T,
        dB[:, :, :length, :state].sum(0),
        dC[:, :, :length, :state].sum(0),
        None if D is None else dD.sum((0, 1)),
        dz,
        None if delta_bias is None else dbias.sum((0, 1)),
    )


class _ScanLauncher:
    """The arguments and working space that a scan's kernels share."""

    def __init__(
        self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, delta_bias: Tensor | None, softplus: bool
    ) -> None:
        self.A = A
        self.summaries = allocate_states(u, A)
        batch, chunks, state, channels = self.summaries.shape
        length, chunk, width, rows = u.shape[1], get_chunk_length(u), next_power_of_2(state), batch * chunks
        self.delta_sums = self.summaries.new_empty((batch, chunks, channels))
        self.packed = self.summaries.new_empty((batch, chunks * chunk, 2, width))
        pack_kernel[(batch * cdiv(chunks * chunk, PACK_TOKENS),)](
            _with_strides(B), _with_strides(C), self.packed, length, chunks * chunk, state, width, PACK_TOKENS
        )

        self.channel_blocks = cdiv(channels, WARP)
        self.grid, tile = _compute_grid(u, rows)
        tensors = (_with_strides(u), _with_strides(delta), _with_strides(delta_bias), self.packed)
        self.arguments = (*tensors, A, *A.stride(), rows, length, channels)
        self.constants = (state, (width, *tile), chunk, softplus)

    def launch(self, kernel: Any, *arguments: Any) -> None:
        kernel[self.grid](*self.arguments, *arguments, *self.constants, num_warps=1)

    def carry(self, reverse: bool) -> Tensor:
        entering = torch.empty_like(self.summaries)
        batch, chunks, state, channels = entering.shape
        tile = (min(next_power_of_2(chunks), CARRY_CHUNKS), min(next_power_of_2(channels), CARRY_CHANNELS))
        carry_kernel[(batch * state * cdiv(channels, tile[1]),)](
            self.summaries, self.delta_sums, _with_strides(self.A), entering, chunks, channels, state, *tile, reverse
        )
        return entering


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    _launch_conv(conv_forward_kernel, x, weight, bias, out)
    return out


def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
    batch, length, channels = x.shape
    dx = x.new_empty(x.shape)
    parts = x.new_empty((batch * cdiv(length, CONV_CHUNK), weight.shape[1] + 1, channels), dtype=torch.float32)
    _launch_conv(conv_backward_kernel, x, weight, bias, _with_strides(grad), dx, parts)
    return dx, parts[:, :-1].sum(0).T, None if bias is None else parts[:, -1].sum(0)


def _launch_conv(kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> None:
    batch, length, channels = x.shape
    rows = batch * cdiv(length, CONV_CHUNK)
    grid, tile = _compute_grid(x, rows)
    with torch.cuda.device_of(x):
        shared = (_with_strides(x), _with_strides(weight), _with_strides(bias), rows, length, channels)
        kernel[grid](*shared, *arguments, weight.shape[1], (1, *tile), CONV_CHUNK, num_warps=1)


def _compute_grid(x: Tensor, rows: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid, whose first axis alone has room for any length, and each program's (chunks, channels)."""
    # Triton's interpreter pays for each operation and hardly for its size, so there a program takes many chunks.
    rows_per_program = min(next_power_of_2(rows), 256) if x.is_cpu else 1
    return (cdiv(rows, rows_per_program) * cdiv(x.shape[2], WARP),), (rows_per_program, WARP)


def _with_strides(x: Tensor | None) -> tuple[Tensor | int, ...] | None:
    return None if x is None else (x, *x.stride())
