# mypy: allow-untyped-defs
"""Interleave upsampled patches and a skip connection in one pass over contiguous (B, D, H, W, C) volumes."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["voxel_count", "depth", "height", "width"])
def patches_kernel(
    patches, skip, joined, voxel_count, depth, height, width, channels,
    D_STRIDE: tl.constexpr, H_STRIDE: tl.constexpr, W_STRIDE: tl.constexpr,
    VOXELS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Copy from `patches` and `skip` to `joined`, or with SPLIT in the opposite direction."""
    block_count = tl.cdiv(channels, BLOCK)
    voxel = tl.program_id(0) // block_count * VOXELS + tl.arange(0, VOXELS)[:, None]
    channel = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (voxel < voxel_count) & (channel < channels)
    plane, y, x = voxel // width // height, voxel // width % height, voxel % width
    z = plane % depth
    token = (plane // depth * tl.cdiv(depth, D_STRIDE) + z // D_STRIDE) * tl.cdiv(height, H_STRIDE) + y // H_STRIDE
    token = token * tl.cdiv(width, W_STRIDE) + x // W_STRIDE
    cell = ((token.to(tl.int64) * D_STRIDE + z % D_STRIDE) * H_STRIDE + y % H_STRIDE) * W_STRIDE + x % W_STRIDE
    patches += cell * channels + channel
    skip += voxel.to(tl.int64) * channels + channel
    joined += 2 * voxel.to(tl.int64) * channels + channel
    if SPLIT:
        first, second = tl.load(joined, mask), tl.load(joined + channels, mask)
        tl.store(patches, first, mask)
        tl.store(skip, second, mask)
    else:
        first, second = tl.load(patches, mask), tl.load(skip, mask)
        tl.store(joined, first, mask)
        tl.store(joined + channels, second, mask)
