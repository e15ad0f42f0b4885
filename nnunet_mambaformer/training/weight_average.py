"""An exponential moving average (EMA) of a network's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


class WeightAverage:
    """Averages the floating-point parameters and buffers, and exchanges them in place with the network's.

    The network's tensors keep their addresses, so CUDA graphs and the optimizer stay valid.

    Args:
        horizon: The average's time constant, in steps. With 0, no tensor is averaged or exchanged.

    Attributes:
        inactive_weights: The average, or the optimizer's weights while the network holds the average.
    """

    def __init__(self, network: nn.Module, horizon: float) -> None:
        tensors = chain(network.named_parameters(), network.named_buffers()) if horizon else ()
        self._active_weights = {name: tensor for name, tensor in tensors if tensor.is_floating_point()}
        self.inactive_weights = {name: tensor.detach().clone() for name, tensor in self._active_weights.items()}
        self._horizon = max(horizon, 1)
        self._is_average_active = False

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Add the weights after the 0-based `step`. Up to `horizon` steps, the result is their plain mean."""
        if self._active_weights:
            averages, weights = list(self.inactive_weights.values()), list(self._active_weights.values())
            torch._foreach_lerp_(averages, weights, 1 / min(step + 1, self._horizon))

    @torch.no_grad()
    def select_weights(self, *, averaged: bool) -> None:
        """Put the average, or the optimizer's weights, into the network."""
        if averaged != self._is_average_active:
            self._is_average_active = averaged
            for name, active in self._active_weights.items():
                previous = active.clone()
                active.copy_(self.inactive_weights[name])
                self.inactive_weights[name] = previous

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Keep the average in the network for the duration of the context."""
        was_active = self._is_average_active
        self.select_weights(averaged=True)
        try:
            yield
        finally:
            self.select_weights(averaged=was_active)

    def restore_state(self, unaveraged_weights: Mapping[str, Tensor]) -> None:
        """Load the optimizer's weights, after the average has been loaded into the network."""
        self._is_average_active = True
        for name, inactive in self.inactive_weights.items():
            # nnU-Net's format converter may keep only a final checkpoint's network weights.
            inactive.copy_(unaveraged_weights.get(name, self._active_weights[name].detach()))
