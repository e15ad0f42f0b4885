# mypy: allow-untyped-defs
"""Instance norm, residual sum and leaky ReLU on contiguous (B, voxels, C) tensors, in two passes each way.

The first pass writes two sums for each span of STEPS tiles, and the second applies their totals. A tile is VOXELS
voxels by BLOCK channels. The grid is (spans or tiles * channel blocks, B).
"""

import triton
import triton.language as tl

norm_kernel = triton.jit(do_not_specialize=["voxel_count"])


@triton.jit
def _locate_program(channels, BLOCK: tl.constexpr):
    """Return the index of this program's span or tile, and its channels as (1, BLOCK)."""
    block_count = tl.cdiv(channels, BLOCK)
    return tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _locate_tile(tile, channel, voxel_count, channels, VOXELS: tl.constexpr):
    voxel = tile * VOXELS + tl.arange(0, VOXELS)[:, None]
    offsets = (tl.program_id(1).to(tl.int64) * voxel_count + voxel) * channels + channel
    return offsets, (voxel < voxel_count) & (channel < channels)


@triton.jit
def _load_pair(table, channel, channels):
    """Load this sample's two rows of a (B, 2, C) table."""
    table += 2 * tl.program_id(1) * channels + channel
    return tl.load(table, channel < channels, 0.0), tl.load(table + channels, channel < channels, 0.0)


@triton.jit
def _store_pair(table, index, first, second, channel, channels):
    """Store two rows at [index, this sample] of an (n, B, 2, C) table."""
    table += 2 * (index * tl.num_programs(1) + tl.program_id(1)) * channels + channel
    tl.store(table, first, channel < channels)
    tl.store(table + channels, second, channel < channels)


@triton.jit
def _load_shift(x, channel, voxel_count, channels):
    """Load a voxel of this sample. Sums about it keep their precision when the mean is far larger than the spread."""
    voxel = tl.program_id(1).to(tl.int64) * voxel_count + voxel_count // 7 * 3
    return tl.load(x + voxel * channels + channel, channel < channels, 0.0).to(tl.float32)


@triton.jit
def _load_backward_inputs(grad, x, output, offsets, mask, mean, inverse_std, slope):
    """Return the gradient before the activation, and the standardized input."""
    gradient = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
    if output is not None:
        gradient = tl.where(tl.load(output + offsets, mask, 0.0).to(tl.float32) > 0, gradient, gradient * slope)
    return gradient, (tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean) * inverse_std


@norm_kernel
def norm_moments_kernel(
    x, partial_sums, voxel_count, channels, VOXELS: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr
):
    span, channel = _locate_program(channels, BLOCK)
    shift = _load_shift(x, channel, voxel_count, channels)
    total, squares = tl.zeros((VOXELS, BLOCK), tl.float32), tl.zeros((VOXELS, BLOCK), tl.float32)
    for step in range(STEPS):
        offsets, mask = _locate_tile(span * STEPS + step, channel, voxel_count, channels, VOXELS)
        values = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - shift, 0.0)
        total += values
        squares += values * values
    _store_pair(partial_sums, span, tl.sum(total, 0)[None, :], tl.sum(squares, 0)[None, :], channel, channels)


@norm_kernel
def norm_forward_kernel(
    x, residual, weight, bias, sums, output, statistics, eps, slope, voxel_count, channels,
    VOXELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, channel = _locate_program(channels, BLOCK)
    total, squares = _load_pair(sums, channel, channels)
    offset = total / voxel_count
    mean = _load_shift(x, channel, voxel_count, channels) + offset
    inverse_std = tl.rsqrt(tl.maximum(squares / voxel_count - offset * offset, 0.0) + eps)
    if tile == 0:
        _store_pair(statistics, 0, mean, inverse_std, channel, channels)
    offsets, mask = _locate_tile(tile, channel, voxel_count, channels, VOXELS)
    scale = inverse_std * tl.load(weight + channel, channel < channels, 0.0)
    values = (tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean) * scale
    values += tl.load(bias + channel, channel < channels, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    tl.store(output + offsets, tl.where(values > 0, values, values * slope).to(output.dtype.element_ty), mask)


@norm_kernel
def norm_gradient_sums_kernel(
    grad, x, output, statistics, slope, partial_sums, voxel_count, channels,
    VOXELS: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Write each span's share of the gradients of the weight and of the bias."""
    span, channel = _locate_program(channels, BLOCK)
    mean, inverse_std = _load_pair(statistics, channel, channels)
    dweight, dbias = tl.zeros((VOXELS, BLOCK), tl.float32), tl.zeros((VOXELS, BLOCK), tl.float32)
    for step in range(STEPS):
        offsets, mask = _locate_tile(span * STEPS + step, channel, voxel_count, channels, VOXELS)
        gradient, standardized = _load_backward_inputs(grad, x, output, offsets, mask, mean, inverse_std, slope)
        dweight += gradient * standardized
        dbias += gradient
    _store_pair(partial_sums, span, tl.sum(dweight, 0)[None, :], tl.sum(dbias, 0)[None, :], channel, channels)


@norm_kernel
def norm_backward_kernel(
    grad, x, output, statistics, slope, weight, sums, dx, dresidual, voxel_count, channels,
    VOXELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, channel = _locate_program(channels, BLOCK)
    mean, inverse_std = _load_pair(statistics, channel, channels)
    dweight, dbias = _load_pair(sums, channel, channels)
    offsets, mask = _locate_tile(tile, channel, voxel_count, channels, VOXELS)
    gradient, standardized = _load_backward_inputs(grad, x, output, offsets, mask, mean, inverse_std, slope)
    scale = inverse_std * tl.load(weight + channel, channel < channels, 0.0)
    values = scale * (gradient - standardized * (dweight / voxel_count) - dbias / voxel_count)
    tl.store(dx + offsets, values.to(dx.dtype.element_ty), mask)
    if dresidual is not None:
        tl.store(dresidual + offsets, gradient.to(dx.dtype.element_ty), mask)
