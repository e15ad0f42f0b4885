# mypy: allow-untyped-defs
"""What the scan's kernels share: which tokens a program takes, and how it reads them.

Every tile has the axes (state, chunk, channel). On a GPU a program is one warp with one chunk and 32 channels, so a
thread owns one channel, keeps that channel's states in its registers, and sums over them without its neighbours.
A strided tensor arrives as the tuple (pointer, *strides).
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)

# Told that `channels` divides by 16, or that A's rows are contiguous, Triton would vectorise their loads, and so spread
# a channel's states over several threads.
scan_kernel = triton.jit(do_not_specialize=["rows", "length", "channels", "a_channel_stride", "a_state_stride"])


@triton.jit
def locate_tile(rows, length, channels, BLOCK: tl.constexpr, CHUNK: tl.constexpr):
    """The indices of this program's tile. `row` counts chunks through the whole batch. Offsets are 64-bit."""
    blocks = tl.cdiv(channels, BLOCK[2])
    # Neighbouring programs take the same tokens, which are then read from memory once.
    row = tl.program_id(0) // blocks * BLOCK[1] + tl.arange(0, BLOCK[1])[None, :, None]
    row = tl.minimum(row, rows - 1)  # Excess rows repeat the last.
    channel = tl.program_id(0) % blocks * BLOCK[2] + tl.arange(0, BLOCK[2])[None, None, :]
    chunks = tl.cdiv(length, CHUNK)
    first = (row % chunks).to(tl.int64) * CHUNK
    count = tl.where(channel < channels, tl.minimum(length - first, CHUNK).to(tl.int32), 0)
    state = tl.arange(0, BLOCK[0])[:, None, None]
    return state, row.to(tl.int64), channel.to(tl.int64), (row // chunks).to(tl.int64), first, count


@triton.jit
def load_token(x, item, first, channel, t, count):
    """Token `t` of each chunk, or 0 where there is none. The result keeps its type, so that nothing waits for it."""
    start = x[0] + item * x[1] + first * x[2] + channel * x[3]
    return tl.load(start + tl.cast(t, tl.int64) * x[2], (t >= 0) & (t < count), 0.0)


@triton.jit
def load_channels(x, channel, channels):
    return tl.load(x[0] + channel * x[1], channel < channels, 0.0).to(tl.float32)


@triton.jit
def load_rates(A, a_channel_stride, a_state_stride, state, channel, mask):
    """A in base 2, which is the hardware's exponential."""
    return tl.load(A + channel * a_channel_stride + state * a_state_stride, mask, 0.0).to(tl.float32) * LOG2_E


@triton.jit
def compute_step_and_slope(delta, bias, present, SOFTPLUS: tl.constexpr):
    """The step size and its derivative by `delta`. An absent token's step is 0, which leaves the state as it is."""
    x = delta.to(tl.float32) + bias
    step = x
    slope = 1.0
    if SOFTPLUS:
        # log(1 + e) = 2 atanh(e / (2 + e)). The series keeps small steps that 1 + e would round away, and is faster.
        e = tl.exp2(tl.abs(x) * -LOG2_E)
        s = e / (2 + e)
        q = s * s
        series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
        step = tl.maximum(x, 0) + s * series
        slope = tl.where(x > 0, 1, e) / (1 + e)
    return tl.where(present, step, 0), slope


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(tl.minimum(x * -LOG2_E, 126)))


@triton.jit
def sum_over_state(x):
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def store_sum_over_channels(pointer, x):
    """Store each chunk's sums over the tile's channels: one for each state, from `pointer`, (1, chunk, 1), on.

    `tl.sum` would shuffle every state five times round the warp. Here two threads swap halves of their states, so that
    each round shuffles half as many as the round before.
    """
    STATE: tl.constexpr = x.shape[0]
    lane = tl.arange(0, x.shape[2])[None, None, :]
    for i in tl.static_range(5):
        if (STATE >> i) > 1:
            even, odd = tl.split(tl.permute(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1], 32)), (0, 2, 3, 1)))
            keeps_odd = (lane >> i) % 2 == 1
            x = tl.where(keeps_odd, odd, even)
            exchanged = tl.where(keeps_odd, even, odd)
        else:
            exchanged = x
        x += tl.gather(exchanged, tl.broadcast_to(lane ^ (1 << i), exchanged.shape), 2)
    state = tl.arange(0, x.shape[0])[:, None, None] * 32 + lane
    tl.store(pointer + state, x, state < STATE)
