# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The 3³ convolution of a few channels as an implicit matrix product, on contiguous (B, D, H, W, C) volumes.

A matrix row is a pair of neighbouring output voxels, which doubles the product's width. Its window is the four input
voxels that the pair reads in one image row. A program moves along the depth, so each window that it loads contributes
to three output planes. Channels are padded with masks to the powers of two IN_BLOCK and OUT_BLOCK.
"""

import triton
import triton.language as tl

dense_kernel = triton.jit(do_not_specialize=["depth", "height", "width"])


@triton.jit
def _locate_pairs(tile, width, ROWS: tl.constexpr):
    """Return the y and the first x of each voxel pair in a tile, as (ROWS, 1)."""
    pair = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return pair // tl.cdiv(width, 2), pair % tl.cdiv(width, 2) * 2


@triton.jit
def _locate_voxels(
    y, x, first_channel, height, width, COUNT: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr
):
    """Return the offsets within a plane, and the mask, of BLOCK channels of COUNT voxels from (y, x)."""
    column = tl.arange(0, COUNT * BLOCK)[None, :]
    x, channel = x + column // BLOCK, first_channel + column % BLOCK
    mask = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    if CHANNELS % BLOCK != 0:
        mask &= channel < CHANNELS
    return (y * width + x) * CHANNELS + channel, mask


@triton.jit
def _is_in_range(z, start, stop, ROWS: tl.constexpr):
    z = tl.full((ROWS, 1), 0, tl.int32) + z  # Triton 3.9's interpreter rejects a mask from a scalar comparison.
    return (z >= start) & (z < stop)


@triton.jit
def _load_plane(volume, z, depth, plane_size, location):
    return tl.load(
        volume + z * plane_size + location[0], location[1] & _is_in_range(z, 0, depth, location[1].shape[0]), 0.0
    )


@dense_kernel
def dense_forward_kernel(
    x, taps, output, depth, height, width, IN_CHANNELS: tl.constexpr, OUT_CHANNELS: tl.constexpr,
    IN_BLOCK: tl.constexpr, OUT_BLOCK: tl.constexpr, ROWS: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """`taps` is (output blocks, 3, 3, 4 * IN_BLOCK, 2 * OUT_BLOCK). The grid is (tiles * output blocks, slabs, B)."""
    K: tl.constexpr = 4 * IN_BLOCK
    N: tl.constexpr = 2 * OUT_BLOCK
    BLOCK_COUNT: tl.constexpr = (OUT_CHANNELS + OUT_BLOCK - 1) // OUT_BLOCK
    block, first_z = tl.program_id(0) % BLOCK_COUNT, tl.program_id(1) * PLANES
    y, first_x = _locate_pairs(tl.program_id(0) // BLOCK_COUNT, width, ROWS)
    area = height.to(tl.int64) * width
    x += tl.program_id(2) * area * depth * IN_CHANNELS
    output += tl.program_id(2) * area * depth * OUT_CHANNELS
    offsets, mask = _locate_voxels(y, first_x, block * OUT_BLOCK, height, width, 2, OUT_BLOCK, OUT_CHANNELS)
    taps += (block * 9 * K + tl.arange(0, K)[:, None]) * N + tl.arange(0, N)[None, :]
    weights, windows = (), ()
    for index in tl.static_range(9):
        weights += (tl.load(taps + index * K * N),)
    for row in tl.static_range(3):
        windows += (_locate_voxels(y + row - 1, first_x - 1, 0, height, width, 4, IN_BLOCK, IN_CHANNELS),)

    # After the input plane z, these hold the partial sums of the output planes z and z + 1.
    current, following = tl.zeros((ROWS, N), tl.float32), tl.zeros((ROWS, N), tl.float32)
    for step in range(PLANES + 2):
        z = first_z - 1 + step
        complete, current, following = current, following, tl.zeros((ROWS, N), tl.float32)
        for row in tl.static_range(3):
            window = _load_plane(x, z, depth, area * IN_CHANNELS, windows[row])
            following = tl.dot(window, weights[row], following)
            current = tl.dot(window, weights[3 + row], current)
            complete = tl.dot(window, weights[6 + row], complete)
        is_stored = mask & _is_in_range(z - 1, first_z, depth, ROWS)
        tl.store(output + (z - 1) * area * OUT_CHANNELS + offsets, complete.to(output.dtype.element_ty), is_stored)


@dense_kernel
def dense_weight_gradient_kernel(
    x, grad, partial_sums, depth, height, width, IN_CHANNELS: tl.constexpr, OUT_CHANNELS: tl.constexpr,
    IN_BLOCK: tl.constexpr, OUT_BLOCK: tl.constexpr, ROWS: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """Write (3, 3, 4 * IN_BLOCK, 2 * OUT_BLOCK) sums for each program. The grid is (tiles * blocks, slabs, B)."""
    K: tl.constexpr = 4 * IN_BLOCK
    N: tl.constexpr = 2 * OUT_BLOCK
    IN_COUNT: tl.constexpr = (IN_CHANNELS + IN_BLOCK - 1) // IN_BLOCK
    OUT_COUNT: tl.constexpr = (OUT_CHANNELS + OUT_BLOCK - 1) // OUT_BLOCK
    first_in, first_out = tl.program_id(0) % IN_COUNT * IN_BLOCK, tl.program_id(0) // IN_COUNT % OUT_COUNT * OUT_BLOCK
    y, first_x = _locate_pairs(tl.program_id(0) // (IN_COUNT * OUT_COUNT), width, ROWS)
    area = height.to(tl.int64) * width
    x += tl.program_id(2) * area * depth * IN_CHANNELS
    grad += tl.program_id(2) * area * depth * OUT_CHANNELS
    pairs = _locate_voxels(y, first_x, first_out, height, width, 2, OUT_BLOCK, OUT_CHANNELS)
    windows, sums = (), ()
    for row in tl.static_range(3):
        windows += (_locate_voxels(y + row - 1, first_x - 1, first_in, height, width, 4, IN_BLOCK, IN_CHANNELS),)
    for _ in tl.static_range(9):
        sums += (tl.zeros((K, N), tl.float32),)

    for step in range(PLANES):
        z = tl.program_id(1) * PLANES + step
        inputs, updated = (), ()
        for row in tl.static_range(3):
            inputs += (tl.trans(_load_plane(x, z, depth, area * IN_CHANNELS, windows[row])),)
        for plane in tl.static_range(3):
            gradient = _load_plane(grad, z + 1 - plane, depth, area * OUT_CHANNELS, pairs)
            for row in tl.static_range(3):
                updated += (tl.dot(inputs[row], gradient, sums[3 * plane + row]),)
        sums = updated

    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    partial_sums += (program.to(tl.int64) * 9 * K + tl.arange(0, K)[:, None]) * N + tl.arange(0, N)[None, :]
    for index in tl.static_range(9):
        tl.store(partial_sums + index * K * N, sums[index])
