"""The autocast dtypes of training and inference. None means float32, without autocast."""

import torch
from llvmlite.binding import get_host_cpu_features


def get_training_dtype(device: torch.device) -> torch.dtype | None:
    """Return bfloat16 on GPUs that support it, float16 on older ones, and None on a CPU, whose kernels use float32."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def get_inference_dtype(device: torch.device) -> torch.dtype | None:
    """Return the training dtype, or bfloat16 on a CPU with AVX512-BF16."""
    if device.type == "cpu" and get_host_cpu_features().get("avx512bf16"):
        return torch.bfloat16
    return get_training_dtype(device)
