"""Report user-correctable training errors as a message without a traceback, also under plain nnUNetv2_train."""

import errno
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nnunet_mambaformer.errors import InputError

RESUME_HINT = "resume with --c"
MEMORY_HINT = 'Lower "batch_size" or "patch_size" in a configuration that inherits from this one, or add memory.'


class TrainingError(SystemExit, InputError):
    """Callers catch it as an `InputError`. If uncaught, Python prints only the message and exits with status 1."""


@contextmanager
def translate_errors(resume_hint: str = RESUME_HINT, memory_hint: str = MEMORY_HINT) -> Iterator[None]:
    """Convert input, file and memory errors to `TrainingError`. Other exceptions are bugs and keep their traceback.

    When contexts are nested, the hints of the outermost one apply.

    Args:
        resume_hint: Completes the sentence "Free some space, then ...".
        memory_hint: A sentence that follows "Out of memory.".
    """
    try:
        yield
    except Exception as raised:
        error = (raised.__cause__ or raised) if isinstance(raised, TrainingError) else raised
        if isinstance(error, InputError):
            message = str(error)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full ({error}). The last checkpoint is kept. Free some space, then {resume_hint}."
        elif isinstance(error, OSError):
            message = f"Could not read or write a file: {error}"
        # torch's CPU allocator raises a plain RuntimeError.
        elif isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            message = f"Out of memory. {memory_hint}\n{error}"
        else:
            raise
        raise TrainingError(message) from error


@contextmanager
def translate_case_errors(case: str, directory: str) -> Iterator[None]:
    """Convert any error while reading a preprocessed case to an `InputError` that names the case."""
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Blosc2, pickle and NumPy raise many exception types for a damaged file.
        raise InputError(
            f"Case {case}: could not load it from {directory} ({type(error).__name__}: {error}). "
            "If its files are missing or damaged, run nnUNetv2_preprocess again."
        ) from error


def check_finite(network: nn.Module, losses: Sequence[Tensor | float], epoch: int) -> None:
    """Raise `InputError` if one of the epoch's `losses` or a weight is not finite. Synchronises the device."""
    if steps := [step for step, loss in enumerate(losses) if not math.isfinite(loss)]:
        cause = f"The loss is NaN or infinite at step {steps[0]} of epoch {epoch}"
    elif not nn.utils.get_total_norm(network.parameters()).isfinite():
        cause = f"The weights are NaN or infinite in epoch {epoch}"
    else:
        return
    raise InputError(
        f"{cause}. Training has stopped, and any earlier checkpoint is kept. "
        'Check the images for NaN or infinite values, or train again with a lower "learning_rate".'
    )
