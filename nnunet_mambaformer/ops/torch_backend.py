"""The backend in plain PyTorch, for any device. The others are checked against it.

The sequence is cut into spans of whole chunks. A span's states are found together by the parallel prefix sum of Brent
and Kung (1982), in a number of steps that grows with the logarithm of its length. That only multiplies by decays and
never divides by them, so steps of any size are safe.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_mambaformer.ops.interface import CHUNK, Gradients, allocate_states, get_chunk_length, get_compute_dtype

# Elements in a span's (batch, tokens, state, channels) tensors, of which the backward pass holds five.
# A CPU wants them in its cache. A GPU wants few launches.
CPU_SPAN_ELEMENTS = 2**19
GPU_SPAN_ELEMENTS = 2**25

# (later tokens, earlier tokens, the decay between them)
Sweep = tuple[slice, slice, Tensor]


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
    states = allocate_states(u, A)
    u, delta, A, B, C = (x.to(states.dtype) for x in (u, delta, A, B, C))
    step = _compute_step_sizes(delta, delta_bias, delta_softplus)
    drive, rates = step * u, A.T.contiguous()
    out = u.new_empty(u.shape)
    states[:, 0] = 0
    chunk = get_chunk_length(u)
    for span in _split_spans(u, A):
        first = span.start // chunk
        h = _compute_span_states(step[:, span], drive[:, span], rates, B[:, span], states[:, first])[0]
        out[:, span] = _sum_over_state(C[:, span], h)
        entering = states[:, first + 1 : span.stop // chunk + 1]
        entering.copy_(h[:, chunk - 1 :: chunk][:, : entering.shape[1]])
    if D is not None:
        out.addcmul_(u, D)
    if z is not None:
        out *= F.silu(z.to(out.dtype))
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
    grad, u, delta, A, B, C = (x.to(states.dtype) for x in (grad, u, delta, A, B, C))
    step = _compute_step_sizes(delta, delta_bias, delta_softplus)
    drive, rates = step * u, A.T.contiguous()
    dy = grad if z is None else grad * F.silu(z.to(grad.dtype))
    y, ddrive, dstep, dB, dC = (x.new_empty(x.shape) for x in (u, u, u, B, C))
    drates = torch.zeros_like(rates)
    from_later = torch.zeros_like(states[:, 0])
    for span in reversed(_split_spans(u, A)):
        entering = states[:, span.start // get_chunk_length(u)]
        h, decay, sweeps = _compute_span_states(step[:, span], drive[:, span], rates, B[:, span], entering)
        y[:, span] = _sum_over_state(C[:, span], h)
        dC[:, span] = _sum_over_channels(dy[:, span], h)

        # The prefix sum is linear, so its gradient is the same sweeps, transposed and in reverse.
        dh = C[:, span, :, None] * dy[:, span, None]
        dh[:, -1] += from_later
        for later, earlier, between in reversed(sweeps):
            dh[:, earlier].addcmul_(between, dh[:, later])
        ddrive[:, span] = _sum_over_state(B[:, span], dh)
        dB[:, span] = _sum_over_channels(drive[:, span], dh)

        dexponent = dh.mul_(decay)
        from_later = dexponent[:, 0].clone()
        dexponent[:, 0].mul_(entering)
        dexponent[:, 1:].mul_(h[:, :-1])
        dstep[:, span] = torch.mul(dexponent, rates, out=h).sum(2)
        drates += dexponent.mul_(step[:, span, None]).sum((0, 1))

    du, ddelta = ddrive * step, dstep.addcmul_(ddrive, u)
    if delta_softplus:
        ddelta *= -torch.expm1(-step)  # The sigmoid of softplus's argument.
    dD = None
    if D is not None:
        y.addcmul_(u, D)
        du.addcmul_(dy, D)
        dD = (dy * u).sum((0, 1))
    dz = None if z is None else torch.ops.aten.silu_backward(y.mul_(grad), z.to(y.dtype))
    return du, ddelta, drates.T, dB, dC, dD, dz, None if delta_bias is None else ddelta.sum((0, 1))


def _compute_step_sizes(delta: Tensor, delta_bias: Tensor | None, delta_softplus: bool) -> Tensor:
    step = delta if delta_bias is None else delta + delta_bias.to(delta.dtype)
    return F.softplus(step, threshold=40) if delta_softplus else step  # From 40 on it is the identity in float64.


def _split_spans(u: Tensor, A: Tensor) -> list[slice]:
    batch, length, _ = u.shape
    elements = CPU_SPAN_ELEMENTS if u.device.type == "cpu" else GPU_SPAN_ELEMENTS
    tokens = CHUNK * max(elements // (batch * CHUNK * A.numel()), 1)
    return [slice(start, start + tokens) for start in range(0, length, tokens)]


def _compute_span_states(
    step: Tensor, drive: Tensor, rates: Tensor, B: Tensor, entering: Tensor
) -> tuple[Tensor, Tensor, list[Sweep]]:
    """The state after each token and its decay, both (batch, tokens, state, channels), and the sweeps used."""
    decay = (step[:, :, None] * rates).exp_()
    h = B[..., None] * drive[:, :, None]
    h[:, 0].addcmul_(decay[:, 0], entering)
    sweeps = _plan_sweeps(decay[:, 1:])
    for later, earlier, between in sweeps:
        h[:, later].addcmul_(between, h[:, earlier])
    return h, decay, sweeps


def _plan_sweeps(decays: Tensor, stride: int = 1) -> list[Sweep]:
    """Plan the prefix sum over every `stride`-th token, where `decays[:, i]` is the decay from the i-th to the next.

    Fold each even token into the odd one after it, solve the half as long problem of the odd ones, then pass each
    odd one's result on to the even one after it.
    """
    count = decays.shape[1]

    def every_other(start: int, stop: int) -> slice:
        return slice((start + 1) * stride - 1, stop * stride, 2 * stride)

    sweeps = []
    if count >= 1:
        sweeps.append((every_other(1, count + 1), every_other(0, count), decays[:, ::2]))
    if count >= 3:
        sweeps += _plan_sweeps(decays[:, 1:-1:2] * decays[:, 2::2], 2 * stride)
    if count >= 2:
        sweeps.append((every_other(2, count + 1), every_other(1, count), decays[:, 1::2]))
    return sweeps


def _sum_over_state(weights: Tensor, h: Tensor) -> Tensor:
    return (weights[:, :, None] @ h)[:, :, 0]


def _sum_over_channels(weights: Tensor, h: Tensor) -> Tensor:
    return (weights[:, :, None] @ h.mT)[:, :, 0]


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.silu(_convolve_causally(x.to(get_compute_dtype(x)), weight, bias), inplace=True)


def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
    x = x.to(get_compute_dtype(x))
    dsum = torch.ops.aten.silu_backward(grad.to(x.dtype), _convolve_causally(x, weight, bias))
    taps = _to_taps(x, weight)
    dx, dtaps = dsum * taps[0], torch.zeros_like(taps)
    dtaps[0] = (dsum * x).sum((0, 1))
    for lag in range(1, len(taps)):
        dx[:, :-lag].addcmul_(dsum[:, lag:], taps[lag])
        dtaps[lag] = (dsum[:, lag:] * x[:, :-lag]).sum((0, 1))
    return dx, dtaps.flip(0).T, None if bias is None else dsum.sum((0, 1))


def _to_taps(x: Tensor, weight: Tensor) -> Tensor:
    """The weights as (lag, channels)."""
    return weight.T.flip(0).to(x.dtype).contiguous()


def _convolve_causally(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Shifted sums keep channels last. `conv1d` would transpose twice, and cuDNN may round to TF32.
    taps = _to_taps(x, weight)
    out = x * taps[0] if bias is None else torch.addcmul(bias.to(x.dtype), x, taps[0])
    for lag in range(1, len(taps)):
        out[:, lag:].addcmul_(x[:, :-lag], taps[lag])
    return out
