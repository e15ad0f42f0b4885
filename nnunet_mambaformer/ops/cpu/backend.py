"""The `numba` backend: it lays tensors out for the kernels of the scan and the causal convolution."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_mambaformer.ops.cpu import causal_conv, scan
from nnunet_mambaformer.ops.cpu.launch import allocate_aligned, get_thread_count, round_up, to_contiguous_float32
from nnunet_mambaformer.ops.cpu.simd import LANES
from nnunet_mambaformer.ops.interface import CHUNK


def _pad_to_vector_width(x: Tensor) -> Tensor:
    """Pad the last axis with zeros. The network's own widths need none."""
    missing = -x.shape[-1] % LANES
    return F.pad(x, (0, missing)) if missing else x


def _to_rows(x: Tensor) -> tuple[Tensor, int]:
    """(batch, length, n) as evenly spaced float32 rows, and their spacing. A slice of wider rows is not copied."""
    rows = x.flatten(0, 1)
    if rows.stride(1) != 1 or rows.dtype != torch.float32:
        rows = to_contiguous_float32(rows)
    return rows, rows.stride(0)


def _build_scan_arguments(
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
) -> tuple[int, list[Tensor | int]]:
    """The number of channel groups in each sequence, and the arguments that both kernels begin with."""
    batch, _, state, channels = states.shape
    groups = min(get_thread_count() // math.gcd(batch, get_thread_count()), channels // LANES)
    arguments: list[Tensor | int] = [batch * groups, groups, u.shape[1], channels, state]
    for tokens in (*map(_pad_to_vector_width, (u, delta, u if z is None else z)), B, C):
        arguments += _to_rows(tokens)
    arguments += [
        states.new_zeros(channels) if x is None else to_contiguous_float32(_pad_to_vector_width(x))
        for x in (A.T, D, delta_bias)
    ]
    scratch = scan.get_scratch_size(state)
    return groups, [
        *arguments,
        z is not None,
        delta_softplus,
        states,
        allocate_aligned(get_thread_count(), scratch),
        scratch,
    ]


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
    batch, length, channels = u.shape
    out = allocate_aligned(batch, length, round_up(channels))
    states = allocate_aligned(batch, math.ceil(length / CHUNK), A.shape[1], round_up(channels))
    scan.forward(*_build_scan_arguments(u, delta, A, B, C, D, z, delta_bias, delta_softplus, states)[1], out)
    return to_contiguous_float32(out[..., :channels]), to_contiguous_float32(states[..., :channels])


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
) -> tuple[Tensor | None, ...]:
    (batch, length, channels), state = u.shape, A.shape[1]
    grad, states = (
        to_contiguous_float32(_pad_to_vector_width(grad)),
        to_contiguous_float32(_pad_to_vector_width(states)),
    )
    groups, arguments = _build_scan_arguments(u, delta, A, B, C, D, z, delta_bias, delta_softplus, states)
    du, ddelta, dz = (allocate_aligned(*grad.shape) for _ in range(3))
    dBC = allocate_aligned(batch, groups, length, 2, state)
    sums = grad.new_zeros(batch, 2 * state + 2, grad.shape[2])
    scan.backward(*arguments, grad, du, ddelta, dz, dBC, sums)
    sums = sums.sum(0)[:, :channels]
    return (
        to_contiguous_float32(du[..., :channels]),
        to_contiguous_float32(ddelta[..., :channels]),
        sums[:state].T.contiguous(),
        dBC[:, :, :, 0].sum(1),
        dBC[:, :, :, 1].sum(1),
        None if D is None else sums[-2].clone(),
        None if z is None else to_contiguous_float32(dz[..., :channels]),
        None if delta_bias is None else sums[-1].clone(),
    )


def _build_conv_arguments(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | int]:
    (batch, length, channels), width = x.shape, weight.shape[1]
    taps = torch.cat([weight.T.flip(0), weight.new_zeros(1, channels) if bias is None else bias[None]])
    sizes = batch * math.ceil(length / CHUNK), length, round_up(channels), width
    return [*sizes, *_to_rows(_pad_to_vector_width(x)), to_contiguous_float32(_pad_to_vector_width(taps))]


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = allocate_aligned(*x.shape[:2], round_up(x.shape[2]))
    causal_conv.forward(*_build_conv_arguments(x, weight, bias), False, out)
    return to_contiguous_float32(out[..., : x.shape[2]])


def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    (channels, width), arguments, grad = (
        weight.shape,
        _build_conv_arguments(x, weight, bias),
        _pad_to_vector_width(grad),
    )
    slope, dx = allocate_aligned(*grad.shape), allocate_aligned(*grad.shape)
    dtaps = slope.new_zeros(get_thread_count(), width + 1, grad.shape[2])
    causal_conv.forward(*arguments, True, slope)
    causal_conv.backward(*arguments, slope.mul_(grad), dx, dtaps)
    dtaps = dtaps.sum(0)[:, :channels]
    return (
        to_contiguous_float32(dx[..., :channels]),
        dtaps[:-1].flip(0).T.contiguous(),
        None if bias is None else dtaps[-1].clone(),
    )
