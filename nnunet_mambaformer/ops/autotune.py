"""Select the fastest correct implementation of an operator by measurement, as `cudnn.benchmark` does.

The selection runs inside the operators, which `torch.compile` does not trace, on random tensors of the real shapes.
"""

import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import platformdirs
import torch
from torch import Tensor

from nnunet_mambaformer.ops.interface import summarize_error
from nnunet_mambaformer.utils.filesystem import write_json

REFERENCE = "torch"
# Largest error, relative to the reference's largest value. cuDNN and Triton multiply float32 as TF32.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
TIMED_CALL_COUNT = 4

Trial = Callable[[str], Sequence[Tensor | None]]
"""Runs the named candidate on fixed inputs. It raises NotImplementedError if the candidate does not take the shape."""


class Choice(TypedDict):
    """The selected candidate, the time of each correct one, and the reason for each one that was rejected."""

    selected: str
    milliseconds: dict[str, float]
    rejected: dict[str, str]


# The choices that this process uses, by environment and then by operator signature.
_choices: dict[str, dict[str, Choice]] = {}


def select_candidate(
    operator: str,
    tensors: Sequence[Tensor | None],
    candidates: Sequence[str],
    create_trial: Callable[[], Trial],
    get_default: Callable[[], str] = lambda: REFERENCE,
) -> str:
    """Return the fastest correct candidate for the shapes of `tensors` and for the dtype and device of the first.

    Measuring needs more memory than the call itself. If it runs out, the result is `get_default()`.
    """
    dtype, device = next((tensor.dtype, tensor.device) for tensor in tensors if tensor is not None)
    shapes = " ".join("-" if tensor is None else "x".join(map(str, tensor.shape)) for tensor in tensors)
    signature = f"{operator} {str(dtype).removeprefix('torch.')} {shapes}"
    environment = describe_environment(device)
    choices = _choices.setdefault(environment, {})
    if signature not in choices:
        path = _get_cache_path(environment, signature)
        try:
            choices[signature] = json.loads(path.read_bytes())
        except (OSError, ValueError):
            milliseconds, rejected, is_final = _measure_candidates(candidates, create_trial, device, TOLERANCES[dtype])
            selected = min(milliseconds, key=milliseconds.__getitem__) if milliseconds else get_default()
            choices[signature] = Choice(selected=selected, milliseconds=milliseconds, rejected=rejected)
            if is_final:
                with suppress(OSError):  # With a read-only cache, each process measures again.
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_json(path, choices[signature])
    return choices[signature]["selected"]


def get_kernel_choices() -> dict[str, dict[str, Choice]]:
    """Return this process's choices as JSON values, for a checkpoint."""
    return {environment: dict(choices) for environment, choices in _choices.items()}


def restore_kernel_choices(saved: Mapping[str, Mapping[str, Choice]]) -> None:
    """Reuse the result of `get_kernel_choices`. It applies only to the same GPU model and library versions."""
    for environment, choices in saved.items():
        _choices.setdefault(environment, {}).update(choices)


def describe_kernel_choices(device: torch.device | str) -> list[str]:
    """Return one line for each operator signature that this process has used on the device."""
    lines = []
    for signature, choice in _choices.get(describe_environment(torch.device(device)), {}).items():
        details = [f"{name} {duration:.3f} ms" for name, duration in choice["milliseconds"].items()]
        details += [f"{name} rejected: {reason}" for name, reason in choice["rejected"].items()]
        lines.append(f"{signature}: {choice['selected']} ({'; '.join(details)})")
    return lines


@cache
def describe_environment(device: torch.device) -> str:
    """Return the device model, the library versions and a digest of this package's kernels."""
    parts = [device.type, f"torch {torch.__version__}"]
    if device.type == "cuda":
        parts = [torch.cuda.get_device_name(device), parts[1], f"cuDNN {torch.backends.cudnn.version()}"]
    for package in ("triton", "mamba-ssm", "causal-conv1d"):
        parts += [f"{package} {installed.version}" for installed in metadata.distributions(name=package)]
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return ", ".join([*parts, f"kernels {hashlib.sha256(source).hexdigest()[:8]}"])


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest absolute error divided by the largest absolute value of `expected`."""
    return float((actual - expected).abs_().max()) / (float(expected.abs().max()) or 1.0)


def measure_milliseconds(function: Callable[[], Any], device: torch.device) -> float:
    """Return the least device time of `TIMED_CALL_COUNT` calls."""
    if device.type != "cuda":
        timestamps = [time.perf_counter()]
        for _ in range(TIMED_CALL_COUNT):
            function()
            timestamps.append(time.perf_counter())
        return 1000 * min(end - start for start, end in itertools.pairwise(timestamps))

    stream = torch.cuda.current_stream(device)
    # The launches queue behind this product, which excludes Python's overhead as a CUDA graph does.
    torch.ones(4096, 8192, device=device) @ torch.ones(8192, 4096, device=device)
    events = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for _ in range(TIMED_CALL_COUNT):
        function()
        events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events))


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _get_cache_path(environment: str, signature: str) -> Path:
    """One file for each choice, so that concurrent processes need no lock."""
    digest = hashlib.sha256(f"{environment} {signature}".encode()).hexdigest()[:32]
    return platformdirs.user_cache_path("nnunet-mambaformer") / "kernel_choices" / f"{digest}.json"


@torch.no_grad()
def _measure_candidates(
    candidates: Sequence[str], create_trial: Callable[[], Trial], device: torch.device, tolerance: float
) -> tuple[dict[str, float], dict[str, str], bool]:
    """Return the times, the rejections, and whether they may be cached: a missing C compiler can be temporary."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("An operator's first call measures its kernels. Call it once before capturing a CUDA graph.")
    milliseconds, rejected, is_final = {}, {}, True
    with torch.autocast(device.type, enabled=False):
        try:
            run_trial = create_trial()
            expected = run_trial(REFERENCE)
        except torch.OutOfMemoryError as error:
            return {}, {"measurement": summarize_error(error)}, False
        for name in candidates:
            try:
                pairs = zip(run_trial(name), expected, strict=True)
                errors = [compute_relative_error(a, b) for a, b in pairs if a is not None and b is not None]
                if all(error <= tolerance for error in errors):  # False for NaN.
                    milliseconds[name] = measure_milliseconds(partial(run_trial, name), device)
                else:
                    rejected[name] = (
                        f"relative errors {', '.join(f'{error:.2g}' for error in errors)} exceed {tolerance}"
                    )
            except NotImplementedError:
                continue
            except Exception as error:  # Compilers and CUDA extensions raise many types.
                rejected[name] = summarize_error(error)
                is_final = is_final and isinstance(error, ModuleNotFoundError)
                if not isinstance(error, ModuleNotFoundError | torch.OutOfMemoryError):
                    warn_once(f"Skipping a {name} kernel on {device}: {rejected[name]}.")
    return milliseconds, rejected, is_final
