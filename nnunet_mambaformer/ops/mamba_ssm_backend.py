"""The backend on the CUDA extensions of mamba-ssm (Gu and Dao) and causal-conv1d (Dao), from the `cuda` extra."""

# The extension alone: the `mamba_ssm` package also imports transformers and TileLang, which are slow and can fail.
import selective_scan_cuda
import torch
from causal_conv1d.cpp_functions import causal_conv1d_bwd_function, causal_conv1d_fwd_function
from torch import Tensor

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.ops import torch_backend
from nnunet_mambaformer.ops.interface import Gradients, allocate_states

MAX_STATE_SIZE = 256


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
    if A.shape[1] > MAX_STATE_SIZE:
        raise InputError(f"The mamba_ssm backend takes at most {MAX_STATE_SIZE} states; got {A.shape[1]}.")
    ungated, _, *gated = selective_scan_cuda.fwd(
        *to_mamba_ssm_layout(u, delta, A, B, C, D, z, delta_bias), delta_softplus
    )
    return (gated[0] if gated else ungated).mT, allocate_states(u, A).zero_()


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
    arguments = to_mamba_ssm_layout(u, delta, A, B, C, D, z, delta_bias)
    # Their backward kernel needs the ungated output and their own form of the states. The operator keeps neither.
    ungated, extension_states, *_ = selective_scan_cuda.fwd(*arguments, delta_softplus)
    du, ddelta, dA, dB, dC, dD, ddelta_bias, *dz = selective_scan_cuda.bwd(
        *arguments, _copy_as(grad.mT, ungated.dtype), extension_states, ungated, None, delta_softplus, False
    )
    return du.mT, ddelta.mT, dA, dB[:, 0].mT, dC[:, 0].mT, dD, dz[0].mT if dz else None, ddelta_bias


def to_mamba_ssm_layout(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
) -> list[Tensor | None]:
    """Tokens last and in one type, B and C with an axis of one group, and parameters in float32."""
    dtype = u.dtype if all(x is None or x.dtype == u.dtype for x in (delta, B, C, z)) else torch.float32
    return [
        _copy_as(u.mT, dtype),
        _copy_as(delta.mT, dtype),
        _copy_as(A, torch.float32),
        _copy_as(B.mT[:, None], dtype),
        _copy_as(C.mT[:, None], dtype),
        _to_float32(D),
        None if z is None else _copy_as(z.mT, dtype),
        _to_float32(delta_bias),
    ]


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_conv_supported(x, weight):
        return torch_backend.conv_forward(x, weight, bias)
    return causal_conv1d_fwd_function(
        _align_rows(x).mT, _to_float32(weight), _to_float32(bias), None, None, None, True
    ).mT


def conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
    if not _is_conv_supported(x, weight):
        return torch_backend.conv_backward(grad, x, weight, bias)
    dx, dweight, dbias, _ = causal_conv1d_bwd_function(
        _align_rows(x).mT,
        _to_float32(weight),
        _to_float32(bias),
        _align_rows(grad).mT,
        None,
        None,
        None,
        None,
        False,
        True,
    )
    return dx.mT, dweight, dbias


def _is_conv_supported(x: Tensor, weight: Tensor) -> bool:
    """Whether their channels-last kernel takes these shapes. It indexes in 32 bits."""
    return 2 <= weight.shape[1] <= 4 and x.shape[2] % 8 == 0 and x.shape[1] > 1 and x.numel() < 2**31


def _align_rows(x: Tensor) -> Tensor:
    """Their convolution reads 16 bytes at a time. It checks the strides, but not where the first row starts."""
    fits = x.stride(2) == 1 and x.stride(1) >= x.shape[2] and x.stride(0) % 8 == x.stride(1) % 8 == 0
    return x if fits and x.data_ptr() % 16 == 0 and x.shape[0] * x.stride(0) < 2**31 else _copy_as(x, x.dtype)


def _to_float32(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


def _copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A fresh tensor, which is contiguous and aligned."""
    return x.new_empty(x.shape, dtype=dtype).copy_(x)
