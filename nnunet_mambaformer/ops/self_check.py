"""Run a backend's scan and causal convolution on synthetic inputs, and compare them with float64 results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnunet_mambaformer.ops import torch_backend
from nnunet_mambaformer.ops.autotune import compute_relative_error
from nnunet_mambaformer.ops.interface import CHUNK, Backend

SCAN_ARGUMENTS = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")
CONV_ARGUMENTS = ("x", "weight", "bias")
TOLERANCE = 1e-3


def create_arguments(
    batch_size: int,
    length: int,
    channels: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    state_size: int = 16,
    conv_width: int = 4,
) -> dict[str, Tensor]:
    """Return both operators' arguments and an output gradient, with the strides and scales that the network passes."""
    generator = torch.Generator(device).manual_seed(0)  # Separate, so that a check never changes a seeded run.

    def sample(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device).to(dtype)

    x, z = sample(batch_size, length, 2 * channels).chunk(2, dim=-1)
    _, B, C = sample(batch_size, length, 3 + 2 * state_size).split([3, state_size, state_size], dim=-1)
    u, delta, grad = sample(3, batch_size, length, channels)
    D, delta_bias, bias = (sample(channels, dtype=torch.float32) for _ in range(3))
    A = -sample(channels, state_size, dtype=torch.float32).exp()
    scan = zip(SCAN_ARGUMENTS, (u, delta, A, B, C, D, z, delta_bias - 4), strict=True)
    return dict(scan, x=x, weight=sample(channels, conv_width, dtype=torch.float32), bias=bias, grad=grad)


def run_scan(backend: Backend, arguments: dict[str, Tensor], gradients: bool) -> dict[str, Tensor]:
    """Return the scan's output and, with `gradients`, each of its gradients, by name."""
    u, delta, A, B, C, D, z, delta_bias = (arguments[name] for name in SCAN_ARGUMENTS)
    output, states = backend.scan_forward(u, delta, A, B, C, D, z, delta_bias, True)
    results = {"the scan's output": output}
    if gradients:
        values = backend.scan_backward(arguments["grad"], u, delta, A, B, C, D, z, delta_bias, True, states)
        results |= _name_gradients(SCAN_ARGUMENTS, values)
    return results


def run_causal_conv(backend: Backend, arguments: dict[str, Tensor], gradients: bool) -> dict[str, Tensor]:
    """Return the convolution's output and, with `gradients`, each of its gradients, by name."""
    x, weight, bias = (arguments[name] for name in CONV_ARGUMENTS)
    results = {"the convolution's output": backend.conv_forward(x, weight, bias)}
    if gradients:
        results |= _name_gradients(CONV_ARGUMENTS, backend.conv_backward(arguments["grad"], x, weight, bias))
    return results


def compute_errors(backend: Backend, arguments: dict[str, Tensor], gradients: bool = True) -> dict[str, float]:
    """Return the relative error of each output and gradient against the `torch` backend in float64."""
    exact_arguments, errors = {name: x.double() for name, x in arguments.items()}, {}
    with torch.no_grad(), torch.autocast(arguments["u"].device.type, enabled=False):
        for run_passes in (run_scan, run_causal_conv):
            actual = run_passes(backend, arguments, gradients)
            for name, expected in run_passes(torch_backend, exact_arguments, gradients).items():
                errors[name] = compute_relative_error(actual[name], expected)
    return errors


def check_backend(backend: Backend, device: torch.device, gradients: bool) -> None:
    """Raise ArithmeticError unless the backend is correct on a small input with a partial chunk."""
    for name, error in compute_errors(backend, create_arguments(2, CHUNK + 6, 16, device), gradients).items():
        if not error <= TOLERANCE:  # Also true of NaN.
            raise ArithmeticError(f"{name} differs from the torch backend's by {error:.2g} of its largest value")


def _name_gradients(names: Sequence[str], gradients: Sequence[Tensor | None]) -> dict[str, Tensor]:
    pairs = zip(names, gradients, strict=True)
    return {f"the gradient of {name}": gradient for name, gradient in pairs if gradient is not None}
