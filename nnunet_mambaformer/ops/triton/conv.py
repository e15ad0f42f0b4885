# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The causal convolution with its SiLU. A thread keeps one channel of a chunk in registers, as a tuple of tokens."""

import triton
import triton.language as tl

from nnunet_mambaformer.ops.triton.tiles import load_channels, locate_tile, sigmoid

conv_kernel = triton.jit(do_not_specialize=["rows", "length", "channels"])


@triton.jit
def _load_tokens(x, item, first, channel, length, channels, START: tl.constexpr, STOP: tl.constexpr):
    """Tokens START to STOP of each chunk, reaching into its neighbours, and 0 outside the sequence."""
    pointer = x[0] + item * x[1] + (first + START) * x[2] + channel * x[3]
    before = tl.minimum(first, -START).to(tl.int32)
    count = tl.where(channel < channels, tl.minimum(length - first, STOP).to(tl.int32), START)
    tokens = ()
    for t in tl.static_range(START, STOP):
        present = count > t if t >= 0 else (count > t) & (before >= -t)
        tokens += (tl.load(pointer, present, 0.0),)
        pointer += x[2]
    return tokens


@triton.jit
def _load_parameters(weight, bias, channel, channels, WIDTH: tl.constexpr):
    taps = ()
    for k in tl.static_range(WIDTH):
        taps += (load_channels((weight[0] + k * weight[2], weight[1]), channel, channels),)
    return taps, 0.0 if bias is None else load_channels(bias, channel, channels)


@conv_kernel
def conv_forward_kernel(
    x, weight, bias, rows, length, channels, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr
):
    _, _, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    taps, offset = _load_parameters(weight, bias, channel, channels, WIDTH)
    tokens = _load_tokens(x, item, first, channel, length, channels, 1 - WIDTH, CHUNK)
    out += (item * length + first) * channels + channel
    for t in tl.static_range(CHUNK):
        total = offset
        for k in tl.static_range(WIDTH):
            total += taps[k] * tokens[t + k].to(tl.float32)
        tl.store(out + t * channels, total * sigmoid(total), count > t)


@conv_kernel
def conv_backward_kernel(
    x,
    weight,
    bias,
    rows,
    length,
    channels,
    grad,
    dx,
    parts,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """The gradient of x, and each chunk's part of the weights' and then the bias's: (rows, WIDTH + 1, channels)."""
    _, row, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    taps, offset = _load_parameters(weight, bias, channel, channels, WIDTH)
    # The chunk's last tokens also feed the next chunk's first sums.
    tokens = _load_tokens(x, item, first, channel, length, channels, 1 - WIDTH, CHUNK + WIDTH - 1)
    grads = _load_tokens(grad, item, first, channel, length, channels, 0, CHUNK + WIDTH - 1)
    dtotals = ()
    for t in tl.static_range(CHUNK + WIDTH - 1):
        total = offset
        for k in tl.static_range(WIDTH):
            total += taps[k] * tokens[t + k].to(tl.float32)
        gate_sigmoid = sigmoid(total)
        dtotals += (grads[t].to(tl.float32) * gate_sigmoid * (1 + total * (1 - gate_sigmoid)),)

    dx += (item * length + first) * channels + channel
    dbias = tl.zeros(count.shape, tl.float32)
    for t in tl.static_range(CHUNK):
        dx_t = tl.zeros(count.shape, tl.float32)
        for k in tl.static_range(WIDTH):
            dx_t += taps[k] * dtotals[t + WIDTH - 1 - k]
        tl.store(dx + t * channels, dx_t, count > t)
        dbias += dtotals[t]

    parts += row * (WIDTH + 1) * channels + channel
    tl.store(parts + WIDTH * channels, dbias, channel < channels)
    for k in tl.static_range(WIDTH):
        dtap = tl.zeros(count.shape, tl.float32)
        for t in tl.static_range(CHUNK):
            dtap += dtotals[t] * tokens[t + k].to(tl.float32)
        tl.store(parts + k * channels, dtap, channel < channels)
