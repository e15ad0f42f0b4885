"""Select the backend of each operator call.

The selection runs inside the operators, which `torch.compile` does not trace, so it never breaks a graph.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.ops.autotune import REFERENCE, Trial, select_candidate, warn_once
from nnunet_mambaformer.ops.interface import Backend, summarize_error
from nnunet_mambaformer.ops.self_check import check_backend, create_arguments

BACKEND_VARIABLE = "MAMBAFORMER_BACKEND"
"""The environment variable that forces one backend on every call that names none."""

MODULES = {
    "numba": "nnunet_mambaformer.ops.cpu.backend",
    "triton": "nnunet_mambaformer.ops.triton.backend",
    "mamba_ssm": "nnunet_mambaformer.ops.mamba_ssm_backend",
    "torch": "nnunet_mambaformer.ops.torch_backend",
}
VOLUME_MODULES = {
    "triton": "nnunet_mambaformer.ops.triton.layers",
    "folded": "nnunet_mambaformer.ops.folded_conv",
    "torch": "nnunet_mambaformer.ops.torch_layers",
}
# In order of preference. Every device also has `torch`.
FAST_BACKENDS = {"cpu": ("numba",), "cuda": ("triton", "mamba_ssm")}
# These select by measurement for each shape. A CPU uses the order above, so that a seeded run is reproducible.
MEASURED_DEVICE_TYPES = ("cuda",)


def backend_status(device: torch.device | str) -> dict[str, str | None]:
    """Map each of the device's backends, in order of preference, to the reason it is unavailable, or to None."""
    device = _add_device_index(device)
    return {name: _get_unavailable_reason(name, device, True) for name in _list_backends(device)}


def chosen_backend(device: torch.device | str, requested: str | None = None, gradients: bool = True) -> str:
    """Return the requested backend, the environment's, or the first one that passes its self-check on the device.

    Unless a backend is requested, a GPU runs another one at each shape where that measures faster. With
    `gradients=False` only values are checked, so an inference process never compiles the backward kernels.

    Raises:
        InputError: The requested backend is unknown or unavailable.
    """
    device = _add_device_index(device)
    name = _get_requested_backend(requested)
    if name is None:
        return _find_available_backend(device, gradients)
    if reason := _get_unavailable_reason(name, device, gradients):
        hint = "Omit `backend`" if requested else f"Unset {BACKEND_VARIABLE}"
        raise InputError(f"The {name} backend cannot run on {device}: {reason}. {hint} to select one automatically.")
    return name


def select_backend(
    run_passes: Callable[[Backend, dict[str, Tensor], bool], dict[str, Tensor]],
    x: Tensor,
    weight: Tensor,
    requested: str | None,
    gradients: bool,
) -> Backend:
    """Return the backend for the scan or the causal convolution. Its forward and backward calls get the same one.

    Args:
        run_passes: `self_check.run_scan` or `self_check.run_causal_conv`.
        x: The operator's input, (batch, length, channels).
        weight: The scan's A or the convolution's weight.
    """
    name = _get_requested_backend(requested)
    if x.dtype == torch.float64:
        if name not in (None, REFERENCE):
            raise InputError(f"The {name} backend computes in float32, but got float64. Use the torch backend.")
        return _load_backend(REFERENCE)
    if name or x.device.type not in MEASURED_DEVICE_TYPES:
        return _load_backend(chosen_backend(x.device, requested, gradients))

    def create_trial() -> Trial:
        batch_size, length, channels = x.shape
        size = weight.shape[1]
        arguments = create_arguments(batch_size, length, channels, x.device, x.dtype, state_size=size, conv_width=size)
        return lambda name: list(run_passes(_load_backend(name), arguments, gradients).values())

    operator = run_passes.__name__.removeprefix("run_") + ("_with_gradients" if gradients else "")
    get_default = partial(chosen_backend, x.device, gradients=gradients)  # The reference needs the most memory.
    return _load_backend(select_candidate(operator, (x, weight), _list_backends(x.device), create_trial, get_default))


def run_volume_operator(operator: str, x: Tensor, *others: Any) -> Any:
    """Call the function `operator` of the fastest module in `VOLUME_MODULES`, or of the requested backend's."""
    arguments = [value.contiguous() if isinstance(value, Tensor) else value for value in (x, *others)]

    def run_candidate(name: str, values: Sequence[Any]) -> Any:
        if not (function := getattr(import_module(VOLUME_MODULES[name]), operator, None)):
            raise NotImplementedError
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            return function(*values)

    def create_trial() -> Trial:
        generator = torch.Generator(x.device).manual_seed(0)
        values = [
            torch.empty_like(value).normal_(generator=generator) if isinstance(value, Tensor) else value
            for value in arguments
        ]
        return lambda name: [result] if isinstance(result := run_candidate(name, values), Tensor) else result

    name = REFERENCE if x.dtype == torch.float64 else _get_requested_backend(None)
    if name not in VOLUME_MODULES:
        tensors = [value for value in arguments if value is None or isinstance(value, Tensor)]
        options = [str(value) for value in arguments if not (value is None or isinstance(value, Tensor))]
        name = select_candidate(" ".join([operator, *options]), tensors, list(VOLUME_MODULES), create_trial)
    try:
        return run_candidate(name, arguments)
    except NotImplementedError:  # The requested backend has no kernel for this shape.
        return run_candidate(REFERENCE, arguments)


def _list_backends(device: torch.device) -> tuple[str, ...]:
    return *FAST_BACKENDS.get(device.type, ()), REFERENCE


def _get_requested_backend(requested: str | None) -> str | None:
    name = requested or os.environ.get(BACKEND_VARIABLE) or None
    if name is not None and name not in MODULES:
        source = "backend" if requested else BACKEND_VARIABLE
        raise InputError(f"{source} is {name!r}; expected one of {', '.join(MODULES)}.")
    return name


def _add_device_index(device: torch.device | str) -> torch.device:
    """Make "cuda" and "cuda:0" one cache key."""
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@cache
def _load_backend(name: str) -> Backend:
    return import_module(MODULES[name])


@cache
def _find_available_backend(device: torch.device, gradients: bool) -> str:
    for name in FAST_BACKENDS.get(device.type, ()):
        if (reason := _get_unavailable_reason(name, device, gradients)) is None:
            return name
        warn_once(f"Skipping the {name} backend on {device}: {reason}.")
    return REFERENCE


@cache
def _get_unavailable_reason(name: str, device: torch.device, gradients: bool) -> str | None:
    """Load and check a backend, once for each device."""
    if name == REFERENCE:
        return None
    # Values first, so that a process that has checked gradients never checks again for inference.
    if gradients and (reason := _get_unavailable_reason(name, device, False)):
        return reason
    is_interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name not in FAST_BACKENDS.get(device.type, ()) and not is_interpreted:
        return f"it has no kernels for {device.type} tensors"
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A backend's first call runs its self-check. Call it once before capturing a CUDA graph.")
    try:
        check_backend(_load_backend(name), device, gradients)
    except torch.OutOfMemoryError:
        raise  # Temporary, so it must not be cached as the backend's status.
    except Exception as error:  # A broken extension or a missing compiler can raise any type.
        return summarize_error(error)
    return None
