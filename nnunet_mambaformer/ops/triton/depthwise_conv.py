# mypy: allow-untyped-defs
"""The depthwise 3³ convolution on contiguous (B, D, H, W, C) volumes. A tile is VOXELS voxels by BLOCK channels."""

import triton
import triton.language as tl

depthwise_kernel = triton.jit(do_not_specialize=["voxel_count", "depth", "height", "width"])


@triton.jit
def _locate_row(voxel, row, voxel_count, depth, height, width):
    """Return the index of each voxel's neighbour in image row `row` of the nine around it, and whether that exists."""
    dz, dy = row // 3 - 1, row % 3 - 1
    z, y = voxel // (height * width) % depth + dz, voxel // width % height + dy
    exists = (voxel < voxel_count) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)
    return (voxel + (dz * height + dy) * width).to(tl.int64), exists


@triton.jit
def _load_row(pointer, mask, column, width, channels):
    """Load the voxels to the left of `pointer`, at it, and to its right."""
    left = tl.load(pointer - channels, mask & (column > 0), 0.0)
    right = tl.load(pointer + channels, mask & (column < width - 1), 0.0)
    return left.to(tl.float32), tl.load(pointer, mask, 0.0).to(tl.float32), right.to(tl.float32)


@depthwise_kernel
def depthwise_forward_kernel(
    x, taps, output, voxel_count, depth, height, width, channels, VOXELS: tl.constexpr, BLOCK: tl.constexpr
):
    """`taps` is (27, channels)."""
    block_count = tl.cdiv(channels, BLOCK)
    voxel = tl.program_id(0) // block_count * VOXELS + tl.arange(0, VOXELS)[:, None]
    channel = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((VOXELS, BLOCK), tl.float32)
    for row in tl.static_range(9):
        source, exists = _locate_row(voxel, row, voxel_count, depth, height, width)
        values = _load_row(
            x + source * channels + channel, exists & (channel < channels), voxel % width, width, channels
        )
        for index in tl.static_range(3):
            total += values[index] * tl.load(taps + (3 * row + index) * channels + channel, channel < channels, 0.0)
    output += voxel.to(tl.int64) * channels + channel
    tl.store(output, total.to(output.dtype.element_ty), (voxel < voxel_count) & (channel < channels))


@depthwise_kernel
def depthwise_weight_gradient_kernel(
    x, grad, partial_sums, voxel_count, depth, height, width, channels,
    VOXELS: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Sum one row of three taps over STEPS tiles into `partial_sums`, (spans, 27, channels)."""
    block_count = tl.cdiv(channels, BLOCK)
    span, row = tl.program_id(0) // block_count // 9, tl.program_id(0) // block_count % 9
    channel = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)[None, :]
    zeros = tl.zeros((VOXELS, BLOCK), tl.float32)
    sums = zeros, zeros, zeros
    for step in range(STEPS):
        voxel = (span * STEPS + step) * VOXELS + tl.arange(0, VOXELS)[:, None]
        source, exists = _locate_row(voxel, row, voxel_count, depth, height, width)
        mask = exists & (channel < channels)
        gradient = tl.load(grad + voxel.to(tl.int64) * channels + channel, mask, 0.0).to(tl.float32)
        left, center, right = _load_row(x + source * channels + channel, mask, voxel % width, width, channels)
        sums = sums[0] + gradient * left, sums[1] + gradient * center, sums[2] + gradient * right
    partial_sums += (span * 27 + row * 3) * channels + channel
    for index in tl.static_range(3):
        tl.store(partial_sums + index * channels, tl.sum(sums[index], 0, keep_dims=True), channel < channels)
