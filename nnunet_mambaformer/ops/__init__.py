"""The network's operators, each with one interface and several backends."""

from nnunet_mambaformer.ops.autotune import describe_kernel_choices, get_kernel_choices, restore_kernel_choices
from nnunet_mambaformer.ops.conv import causal_conv1d
from nnunet_mambaformer.ops.dispatch import BACKEND_VARIABLE, backend_status, chosen_backend
from nnunet_mambaformer.ops.scan import selective_scan

__all__ = [
    "BACKEND_VARIABLE",
    "backend_status",
    "causal_conv1d",
    "chosen_backend",
    "describe_kernel_choices",
    "get_kernel_choices",
    "restore_kernel_choices",
    "selective_scan",
]
