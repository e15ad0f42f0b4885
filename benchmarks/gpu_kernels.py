"""The kernel checks of gpu_check.py. Each backend runs in a separate process."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, metadata
from typing import Any

import torch

from nnunet_mambaformer.model.precision import get_training_dtype
from nnunet_mambaformer.ops import backend_status
from nnunet_mambaformer.ops.dispatch import MODULES
from nnunet_mambaformer.ops.scan import scan_backward, scan_forward
from nnunet_mambaformer.ops.self_check import (
    SCAN_ARGUMENTS,
    compute_errors,
    create_arguments,
    run_causal_conv,
    run_scan,
)

Shapes = Sequence[tuple[int, int]]  # (length, channels)
BATCH_SIZE = 2
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
PACKAGES = ("nnunet-mambaformer", "nnunetv2", "batchgeneratorsv2", "torch", "triton", "mamba-ssm", "causal-conv1d")


def describe_machine(device: str | None) -> dict[str, Any]:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    return {
        "device": device,
        "name": torch.cuda.get_device_name() if device == "cuda" else platform.machine(),
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in PACKAGES},
        "backends": backend_status(device),
    }


def check_backend(name: str, device_name: str, shapes: Shapes) -> dict[str, Any]:
    """Raise if the backend is incorrect. Otherwise time its scan, forward and backward, in milliseconds."""
    device = torch.device(device_name)
    result = {"largest_errors": _check_results(name, device, shapes)}
    result["ms"] = _time_scan(partial(_bind_operators, name), device, shapes)
    if name == "mamba_ssm":
        result["kernel_ms"] = _time_scan(_bind_mamba_ssm_kernels, device, shapes)
    return result


def _check_results(name: str, device: torch.device, shapes: Shapes) -> dict[str, float]:
    """Compare values and gradients with float64's in each dtype, then with those of a second run."""
    backend, training_dtype = import_module(MODULES[name]), get_training_dtype(device) or torch.float32
    # A GPU that trains in float16 has no bfloat16.
    cases = [(dtype, (4097, 40)) for dtype in {torch.float32, torch.float16, training_dtype}]
    cases += [(training_dtype, shape) for shape in ((65, 7), *shapes)]
    largest_errors: dict[str, float] = {}
    for dtype, shape in cases:
        for result_name, error in compute_errors(backend, create_arguments(BATCH_SIZE, *shape, device, dtype)).items():
            if not error <= TOLERANCES[dtype]:
                raise ArithmeticError(f"{result_name} has error {error:.2g} at (length, channels) = {shape} in {dtype}")
            largest_errors[str(dtype)] = max(error, largest_errors.get(str(dtype), 0))

    arguments = create_arguments(BATCH_SIZE, *shapes[0], device, training_dtype)
    tolerance = TOLERANCES[training_dtype] if name == "mamba_ssm" else 0  # It sums with atomics.
    for run_passes in (run_scan, run_causal_conv):
        function = partial(run_passes, backend, arguments, True)
        first, second = function(), _capture_graph(function, device)()
        for result_name, value in first.items():
            if (second[result_name] - value).abs().max() > tolerance * value.abs().max():
                raise ArithmeticError(f"{result_name} differs between two runs")
    return largest_errors


def _time_scan(bind: Callable[..., Callable[[], Any]], device: torch.device, shapes: Shapes) -> dict[str, float]:
    milliseconds = {}
    for length, channels in shapes:
        arguments = create_arguments(BATCH_SIZE, length, channels, device, get_training_dtype(device) or torch.float32)
        function = bind([arguments[key] for key in SCAN_ARGUMENTS], arguments["grad"])
        replay = _capture_graph(function, device)
        call_count, durations = 20 if device.type == "cuda" else 1, []
        for _ in range(7):
            start = time.perf_counter()
            for _ in range(call_count):
                replay()
            torch.get_device_module(device).synchronize()
            durations.append(1000 * (time.perf_counter() - start) / call_count)
        milliseconds[f"{length} x {channels}"] = statistics.median(durations)
    return milliseconds


def _bind_operators(name: str, arguments: list[torch.Tensor], grad: torch.Tensor) -> Callable[[], Any]:
    """Return both passes through the operators, in the network's layout."""
    return lambda: scan_backward(grad, scan_forward(*arguments, True, name, True)[1], *arguments, True, name)


def _bind_mamba_ssm_kernels(arguments: list[torch.Tensor], grad: torch.Tensor) -> Callable[[], Any]:
    """Return the two calls that mamba-ssm's `selective_scan_fn` makes. The conversion to its layout is not timed."""
    from nnunet_mambaformer.ops.mamba_ssm_backend import selective_scan_cuda, to_mamba_ssm_layout

    converted, grad = to_mamba_ssm_layout(*arguments), grad.mT.contiguous()

    def run_kernels() -> Any:
        ungated, states, _ = selective_scan_cuda.fwd(*converted, True)
        return selective_scan_cuda.bwd(*converted, grad, states, ungated, None, True, False)

    return run_kernels


def _capture_graph(function: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """On a GPU, return the function as a CUDA graph, which reads the tensors that `function` holds."""
    function()  # Compiles the kernels.
    if device.type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay_graph() -> Any:
        graph.replay()
        return result

    return replay_graph
