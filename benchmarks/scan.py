"""The CPU scan's forward and backward pass beside mambapy's parallel scan, with the same inputs."""

from collections.abc import Callable
from functools import partial

import click
import torch
from mambapy.mamba import MambaBlock
from timing import keep_memory_option, print_timings, time_interleaved

from nnunet_mambaformer.ops import selective_scan


@click.command(help=__doc__)
@click.option("--shape", type=int, nargs=3, default=(2, 32768, 96), show_default=True, help="Batch, length, channels.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@keep_memory_option
def main(shape: tuple[int, int, int], rounds: int) -> None:
    torch.manual_seed(0)
    batch, length, channels = shape
    A = -torch.arange(1.0, 17).repeat(channels, 1)
    B, C = torch.randn(2, batch, length, 16)
    inputs = [x.requires_grad_() for x in (torch.randn(shape), torch.rand(shape) / 10, A, B, C, torch.ones(channels))]
    grad, results = torch.randn(shape), {}

    def run_passes(name: str, scan: Callable[..., torch.Tensor]) -> None:
        out = scan(*inputs)
        results[name] = [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    scans = {name: partial(selective_scan, backend=name) for name in ("numba", "torch")}
    scans["mambapy"] = partial(MambaBlock.selective_scan, None)  # It does not use its block.
    seconds = time_interleaved({name: partial(run_passes, name, scan) for name, scan in scans.items()}, rounds)
    print_timings(f"Scan, forward and backward, {shape}, {torch.get_num_threads()} threads", seconds)
    error = max((a - b).abs().max() / b.abs().max() for a, b in zip(results["numba"], results["mambapy"], strict=True))
    print(f"Largest relative difference from mambapy in values and gradients: {error:.0e}")


if __name__ == "__main__":
    main()
