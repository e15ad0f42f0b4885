# mypy: allow-untyped-defs
"""The backward scan, which never needs a token's state and that state's gradient at the same time.

Write the recurrence as h[t] = r[t] + b[t], where r[t] = a[t] h[t-1] is the decayed old state. Its gradient runs the
other way: g[t] = q[t] + c[t], where q[t] = a[t+1] g[t+1] and c[t] = C[t] dy[t]. Only the gradient of a[t]'s exponent,
w[t] = g[t] r[t], mixes the two directions, and it obeys

    w[t] = w[t+1] + c[t] r[t] - q[t] b[t].

So one sweep forwards through each chunk finds all that depends on h, and one backwards all that depends on g. Neither
stores a state for each token. The sum for w restarts from exact values in every chunk, so rounding does not build
up. The gradient of A would multiply w's rounding by the step size: it comes from h's derivative by A instead, which
the forward sweep carries along.

Sums over programs are left as one part for each program, so there are no atomics and gradients repeat exactly.
"""

import triton.language as tl

from nnunet_mambaformer.ops.triton.tiles import (
    LN_2,
    compute_step_and_slope,
    load_channels,
    load_rates,
    load_token,
    locate_tile,
    scan_kernel,
    sigmoid,
    store_sum_over_channels,
    sum_over_state,
)


@scan_kernel
def forward_sweep_kernel(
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
    grad,
    states,
    summaries,
    delta_sums,
    tangents,
    gains,
    dA_parts,
    dC_parts,
    dz,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):
    """The gradients of C and z, A's from within the chunk, `gains` = A · (c r), and the q the chunk passes back."""
    state, row, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    in_tile = (state < STATE) & (channel < channels)
    rates = load_rates(A, a_channel_stride, a_state_stride, state, channel, in_tile)
    bias = 0.0 if delta_bias is None else load_channels(delta_bias, channel, channels)
    skip = 0.0 if D is None else load_channels(D, channel, channels)
    packed += row * CHUNK * 2 * BLOCK[0] + state
    dC_parts += (tl.program_id(0) % tl.cdiv(channels, BLOCK[2]) * rows + row) * CHUNK * BLOCK[0]
    tokens = (item * length + first) * channels + channel
    tile = (row * STATE + state) * channels + channel

    h = tl.load(states + tile, in_tile, 0.0)
    tangent = tl.zeros(BLOCK, tl.float32)
    dA = tl.zeros(BLOCK, tl.float32)
    state_gradient = tl.zeros(BLOCK, tl.float32)
    delta_sum = tl.zeros(count.shape, tl.float32)
    next_u = load_token(u, item, first, channel, 0, count)
    next_delta = load_token(delta, item, first, channel, 0, count)
    next_grad = load_token(grad, item, first, channel, 0, count)
    if z is not None:
        next_z = load_token(z, item, first, channel, 0, count)
    for t in range(CHUNK):
        B = tl.load(packed + t * 2 * BLOCK[0])
        C = tl.load(packed + (t * 2 + 1) * BLOCK[0])
        u_t = next_u.to(tl.float32)
        dy = next_grad.to(tl.float32)
        step, _ = compute_step_and_slope(next_delta, bias, t < count, SOFTPLUS)
        next_u = load_token(u, item, first, channel, t + 1, count)
        next_delta = load_token(delta, item, first, channel, t + 1, count)
        next_grad = load_token(grad, item, first, channel, t + 1, count)
        if z is not None:
            z_t = next_z.to(tl.float32)
            next_z = load_token(z, item, first, channel, t + 1, count)
            gate_sigmoid = sigmoid(z_t)
            dz_per_y = dy * gate_sigmoid * (1 + z_t * (1 - gate_sigmoid))
            dy *= z_t * gate_sigmoid

        decay = tl.exp2(step * rates)
        decayed = decay * h
        h = decayed + step * u_t * B
        tangent = decay * tangent + step * decayed
        c = C * dy
        dA += c * tangent
        delta_sum += step
        state_gradient += c * tl.exp2(delta_sum * rates)
        tl.store(gains + tokens + t * channels, sum_over_state(c * decayed * rates), t < count)
        if z is not None:
            tl.store(dz + tokens + t * channels, (sum_over_state(h * C) + skip * u_t) * dz_per_y, t < count)
        store_sum_over_channels(dC_parts + t * BLOCK[0], h * dy)
    tl.store(summaries + tile, state_gradient, in_tile)
    tl.store(tangents + tile, tangent, in_tile)
    tl.store(dA_parts + tile, dA, in_tile)
    tl.store(delta_sums + row * channels + channel, delta_sum, channel < channels)


@scan_kernel
def reverse_sweep_kernel(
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
    grad,
    states,
    from_later,
    tangents,
    gains,
    dA_parts,
    dB_parts,
    dD_parts,
    dbias_parts,
    du,
    ddelta,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):
    """The gradients of u, delta, its bias, B and D, and the rest of A's."""
    state, row, channel, item, first, count = locate_tile(rows, length, channels, BLOCK, CHUNK)
    in_tile = (state < STATE) & (channel < channels)
    rates = load_rates(A, a_channel_stride, a_state_stride, state, channel, in_tile)
    bias = 0.0 if delta_bias is None else load_channels(delta_bias, channel, channels)
    skip = 0.0 if D is None else load_channels(D, channel, channels)
    packed += row * CHUNK * 2 * BLOCK[0] + state
    dB_parts += (tl.program_id(0) % tl.cdiv(channels, BLOCK[2]) * rows + row) * CHUNK * BLOCK[0]
    tokens = (item * length + first) * channels + channel
    tile = (row * STATE + state) * channels + channel

    q = tl.load(from_later + tile, in_tile, 0.0)
    dA = tl.load(dA_parts + tile, in_tile, 0.0) + q * tl.load(tangents + tile, in_tile, 0.0)
    tl.store(dA_parts + tile, dA, in_tile)
    leaving = tl.load(states + tile + STATE * channels, in_tile & (first + CHUNK < length), 0.0)
    w = sum_over_state(q * leaving * rates)  # A · w, with A in base 2.
    dD = tl.zeros(count.shape, tl.float32)
    dbias = tl.zeros(count.shape, tl.float32)
    next_u = load_token(u, item, first, channel, CHUNK - 1, count)
    next_delta = load_token(delta, item, first, channel, CHUNK - 1, count)
    next_grad = load_token(grad, item, first, channel, CHUNK - 1, count)
    next_gain = load_token(gains, item, first, channel, CHUNK - 1, count)
    if z is not None:
        next_z = load_token(z, item, first, channel, CHUNK - 1, count)
    for t in range(CHUNK - 1, -1, -1):
        B = tl.load(packed + t * 2 * BLOCK[0])
        C = tl.load(packed + (t * 2 + 1) * BLOCK[0])
        u_t = next_u.to(tl.float32)
        dy = next_grad.to(tl.float32)
        w += next_gain
        step, slope = compute_step_and_slope(next_delta, bias, t < count, SOFTPLUS)
        next_u = load_token(u, item, first, channel, t - 1, count)
        next_delta = load_token(delta, item, first, channel, t - 1, count)
        next_grad = load_token(grad, item, first, channel, t - 1, count)
        next_gain = load_token(gains, item, first, channel, t - 1, count)
        if z is not None:
            z_t = next_z.to(tl.float32)
            next_z = load_token(z, item, first, channel, t - 1, count)
            dy *= z_t * sigmoid(z_t)

        drive = step * u_t
        w -= drive * sum_over_state(q * B * rates)
        g = q + C * dy
        q = g * tl.exp2(step * rates)
        ddrive = sum_over_state(g * B)
        ddelta_t = (ddrive * u_t + w * LN_2) * slope
        dD += dy * u_t
        dbias += ddelta_t
        tl.store(du + tokens + t * channels, ddrive * step + skip * dy, t < count)
        tl.store(ddelta + tokens + t * channels, ddelta_t, t < count)
        store_sum_over_channels(dB_parts + t * BLOCK[0], g * drive)
    tl.store(dD_parts + row * channels + channel, dD, channel < channels)
    tl.store(dbias_parts + row * channels + channel, dbias, channel < channels)
