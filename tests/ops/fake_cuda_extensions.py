"""Fakes of the CUDA extensions, with the signatures, layouts and checks of their source.

From `selective_scan.cpp` of mamba-ssm 2.3.2, and `cpp_functions.py` and `causal_conv1d.cpp` of causal-conv1d 1.7.0.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from tests.ops.reference import run_reference_conv, run_scan_loop


def _compute_gradients(function, arguments, grad):
    def differentiate():
        leaves = [None if x is None else x.detach().double().requires_grad_() for x in arguments]
        function(*leaves).backward(grad.double())
        return [None if x is None else leaf.grad.to(x.dtype) for x, leaf in zip(arguments, leaves, strict=True)]

    with ThreadPoolExecutor(1) as thread:  # Autograd is off inside an operator, but only in its own thread.
        return thread.submit(differentiate).result()


def _run_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    gate = None if z is None else z.mT
    return run_scan_loop(u.mT, delta.mT, A.double(), B[:, 0].mT, C[:, 0].mT, D, gate, delta_bias, delta_softplus).mT


def _check_scan(u, delta, A, B, C, D, z, delta_bias, *like_u):
    (batch, dim, length), state = u.shape, A.shape[1]
    assert u.dtype in (torch.float32, torch.float16, torch.bfloat16)
    assert (A.dtype, A.shape) == (torch.float32, (dim, state))
    for tensors, dtype, shape in (
        ((u, delta, z, *like_u), u.dtype, (batch, dim, length)),
        ((B, C), u.dtype, (batch, 1, state, length)),
        ((D, delta_bias), torch.float32, (dim,)),
    ):
        for x in tensors:
            assert x is None or ((x.dtype, x.shape) == (dtype, shape) and (x.stride(-1) == 1 or shape[-1] == 1))
    return batch, dim, (length + 2047) // 2048, 2 * state


def fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus, /):
    x = torch.empty(_check_scan(u, delta, A, B, C, D, z, delta_bias))
    out = _run_scan(u.double(), delta.double(), A, B, C, D, None, delta_bias, delta_softplus)
    gated = [] if z is None else [(out * torch.nn.functional.silu(z.double())).to(u.dtype).contiguous()]
    return [out.to(u.dtype).contiguous(), x, *gated]


def bwd(u, delta, A, B, C, D, z, delta_bias, dout, x, out, dz, delta_softplus, recompute_out_z, /):
    assert x.shape == _check_scan(u, delta, A, B, C, D, z, delta_bias, dout, out)
    assert dz is None and not recompute_out_z
    assert torch.equal(out, fwd(u, delta, A, B, C, D, None, delta_bias, delta_softplus)[0]), "It is the ungated output."
    arguments = (u, delta, A, B, C, D, z, delta_bias)
    *first, dz, ddelta_bias = _compute_gradients(lambda *leaves: _run_scan(*leaves, delta_softplus), arguments, dout)
    return [*first, ddelta_bias] + ([] if z is None else [dz])


def _check_conv(weight, bias, *channels_last):
    assert 2 <= weight.shape[1] <= 4
    assert bias is None or (bias.dtype == weight.dtype and bias.stride(-1) == 1)
    for x in channels_last:
        assert x.shape[1] == weight.shape[0] and x.stride(1) == 1
        assert x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == x.data_ptr() % 16 == 0


def causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu_activation):
    _check_conv(weight, bias, x)
    assert (seq_idx, initial_states, final_states_out, silu_activation) == (None, None, None, True)
    return torch.empty_like(x).copy_(run_reference_conv(x.mT.to(weight.dtype), weight, bias).mT)


def causal_conv1d_bwd_function(
    x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, return_dinitial_states, silu_activation
):
    _check_conv(weight, bias, x, dout)
    assert dout.dtype == x.dtype and silu_activation and not return_dinitial_states
    assert (seq_idx, initial_states, dfinal_states, dx) == (None, None, None, None)
    return *_compute_gradients(lambda x, *rest: run_reference_conv(x.mT, *rest).mT, (x, weight, bias), dout), None


MODULES = {
    "selective_scan_cuda": SimpleNamespace(fwd=fwd, bwd=bwd),
    "causal_conv1d": SimpleNamespace(),
    "causal_conv1d.cpp_functions": SimpleNamespace(
        causal_conv1d_fwd_function=causal_conv1d_fwd_function, causal_conv1d_bwd_function=causal_conv1d_bwd_function
    ),
}
