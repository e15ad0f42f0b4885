"""The VSS block of figure 4, which is the Mamba block of Gu and Dao (2023)."""

import math

import torch
from torch import Tensor, nn

from nnunet_mambaformer.network.layers import Linear
from nnunet_mambaformer.ops import causal_conv1d, selective_scan
from nnunet_mambaformer.ops.layers import linear

# Mamba draws each channel's first step size log-uniformly from this range.
STEP_RANGE = (1e-3, 1e-1)


class VSS(nn.Module):
    """Linear, causal convolution, SiLU, selective scan, gate, linear.

    Parameters have the names and shapes of `mamba_ssm.Mamba`'s, so that either loads the other's weights.

    Args:
        channels: Number of input and output channels, C.
        state_size: States per inner channel.
        expansion: Ratio of the inner width to C.
        conv_kernel: Length of the causal convolution.
    """

    def __init__(self, channels: int, state_size: int = 16, expansion: int = 2, conv_kernel: int = 4) -> None:
        super().__init__()
        inner, rank = expansion * channels, math.ceil(channels / 16)
        self.splits = (rank, state_size, state_size)
        self.in_proj = Linear(channels, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, conv_kernel, groups=inner)
        self.x_proj = Linear(inner, sum(self.splits), bias=False)
        self.dt_proj = Linear(rank, inner)
        self.A_log = nn.Parameter(torch.arange(1.0, state_size + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_proj = Linear(inner, channels, bias=False)

        # Linear's own initialisation of dt_proj.weight, uniform within 1/sqrt(rank), is Mamba's already.
        step = torch.empty(inner).uniform_(*map(math.log, STEP_RANGE)).exp()
        self.dt_proj.bias = nn.Parameter(step.expm1().log())  # The inverse of softplus.

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens (B, N, C) to tokens of the same shape. Each output sees the tokens up to its own."""
        x, gate = self.in_proj(tokens).chunk(2, dim=-1)
        x = causal_conv1d(x, self.conv1d.weight.squeeze(1), self.conv1d.bias)  # With its SiLU.
        step, B, C = self.x_proj(x).split(self.splits, dim=-1)
        delta = linear(step, self.dt_proj.weight)  # The scan adds the bias in fp32.
        y = selective_scan(x, delta, -self.A_log.exp(), B, C, self.D, gate, self.dt_proj.bias, delta_softplus=True)
        return self.out_proj(y)
