# mypy: allow-untyped-defs
"""The forward scan: summarise every chunk on its own, carry the states across the chunks, then scan each chunk.

The loops load each token one iteration early, so that the load latency overlaps the arithmetic.
"""

import triton
import triton.language as tl

from nnunet_mambaformer.ops.triton.tiles import (
    LOG2_E,
    compute_step_and_slope,
    load_channels,
    load_rates,
    load_token,
    locate_tile,
    scan_kernel,
    sigmoid,
    sum_over_state,
)


@triton.jit(do_not_specialize=["length", "padded"])
def pack_kernel(B, C, packed, length, padded, STATE: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr):
    """Put B and C side by side in float32, padded with zeros: (batch, padded, 2, WIDTH).

    Every thread of the scan reads all of a token's B and C. From here that takes 8 loads, not 32 and 32 conversions.
    """
    blocks = tl.cdiv(padded, TOKENS)
    item = (tl.program_id(0) // blocks).to(tl.int64)
    token = (tl.program_id(0) % blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    state = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    present = (token < length) & (state < STATE)
    packed += (item * padded + token) * 2 * WIDTH + state
    tl.store(packed, tl.load(B[0] + item * B[1] + token * B[2] + state * B[3], present, 0.0), token < padded)
    tl.store(packed + WIDTH, tl.load(C[0] + item * C[1] + token * C[2] + state * C[3], present, 0.0), token < padded)


@scan_kernel
def summary_kernel(
    u,
    delta,
    delta_bias,
    packed,
    A,
    a_channel_stride,
    a_state_stride,
    rows,
    length,
    channels,
    summaries,
    delta_sums,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):
    """The state that each chunk leaves if it starts from zero, and the sum of its steps."""
    state, row, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    in_tile = (state < STATE) & (channel < channels)
    rates = load_rates(A, a_channel_stride, a_state_stride, state, channel, in_tile)
    bias = 0.0 if delta_bias is None else load_channels(delta_bias, channel, channels)
    packed += row * CHUNK * 2 * BLOCK[0] + state

    h = tl.zeros(BLOCK, tl.float32)
    delta_sum = tl.zeros(count.shape, tl.float32)
    next_u = load_token(u, item, first, channel, 0, count)
    next_delta = load_token(delta, item, first, channel, 0, count)
    for t in range(CHUNK):
        B = tl.load(packed + t * 2 * BLOCK[0])
        u_t = next_u.to(tl.float32)
        step, _ = compute_step_and_slope(next_delta, bias, t < count, SOFTPLUS)
        next_u = load_token(u, item, first, channel, t + 1, count)
        next_delta = load_token(delta, item, first, channel, t + 1, count)
        h = tl.exp2(step * rates) * h + step * u_t * B
        delta_sum += step
    tl.store(summaries + (row * STATE + state) * channels + channel, h, in_tile)
    tl.store(delta_sums + row * channels + channel, delta_sum, channel < channels)


@triton.jit
def _combine_scan_elements(decay, h, later_decay, later_h):
    return decay * later_decay, h * later_decay + later_h


@triton.jit(do_not_specialize=["chunks"])
def carry_kernel(
    summaries,
    delta_sums,
    A,
    entering,
    chunks,
    channels,
    STATE: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """Turn the chunks' summaries into what enters each chunk: from the chunks before it, or in reverse from after."""
    blocks = tl.cdiv(channels, CHANNELS)
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]).to(tl.int64)
    state = tl.program_id(0) // blocks % STATE
    item = (tl.program_id(0) // blocks // STATE).to(tl.int64)
    rate = tl.load(A[0] + channel * A[1] + state * A[2], channel < channels, 0.0).to(tl.float32) * LOG2_E
    index = tl.arange(0, CHUNKS)[:, None]

    carried = tl.zeros((1, CHANNELS), tl.float32)
    chunk_offset = 0
    while chunk_offset < chunks:
        order = chunk_offset + index
        row = item * chunks + (chunks - 1 - order if REVERSE else order)
        source = row + 1 if REVERSE else row - 1
        present = (order < chunks) & (channel < channels)
        decay = tl.exp2(rate * tl.load(delta_sums + source * channels + channel, present & (order > 0), 0.0))
        h = tl.load(summaries + (source * STATE + state) * channels + channel, present & (order > 0), 0.0)
        decay, h = tl.associative_scan((decay, h), 0, _combine_scan_elements)
        h += decay * carried
        tl.store(entering + (row * STATE + state) * channels + channel, h, present)
        carried = tl.sum(tl.where(index == CHUNKS - 1, h, 0), 0, keep_dims=True)
        chunk_offset += CHUNKS


@scan_kernel
def output_kernel(
    u,
    delta,
    delta_bias,
    packed,
    A,
    a_channel_stride,
    a_state_stride,
    rows,
    length,
    channels,
    D,
    z,
    states,
    out,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):
    """Scan each chunk from the state that enters it, with the skip connection and the gate."""
    state, row, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    in_tile = (state < STATE) & (channel < channels)
    rates = load_rates(A, a_channel_stride, a_state_stride, state, channel, in_tile)
    bias = 0.0 if delta_bias is None else load_channels(delta_bias, channel, channels)
    skip = 0.0 if D is None else load_channels(D, channel, channels)
    packed += row * CHUNK * 2 * BLOCK[0] + state
    out += (item * length + first) * channels + channel

    h = tl.load(states + (row * STATE + state) * channels + channel, in_tile, 0.0)
    next_u = load_token(u, item, first, channel, 0, count)
    next_delta = load_token(delta, item, first, channel, 0, count)
    if z is not None:
        next_z = load_token(z, item, first, channel, 0, count)
    for t in range(CHUNK):
        B = tl.load(packed + t * 2 * BLOCK[0])
        C = tl.load(packed + (t * 2 + 1) * BLOCK[0])
        u_t = next_u.to(tl.float32)
        step, _ = compute_step_and_slope(next_delta, bias, t < count, SOFTPLUS)
        next_u = load_token(u, item, first, channel, t + 1, count)
        next_delta = load_token(delta, item, first, channel, t + 1, count)
        gate = 1.0
        if z is not None:
            z_t = next_z.to(tl.float32)
            gate = z_t * sigmoid(z_t)
            next_z = load_token(z, item, first, channel, t + 1, count)
        h = tl.exp2(step * rates) * h + step * u_t * B
        tl.store(out + t * channels, (sum_over_state(h * C) + skip * u_t) * gate, t < count)
