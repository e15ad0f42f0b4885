"""Plot the time and memory of a CPU forward pass against the number of voxels. Each size has its own process."""

import resource
import statistics
import sys
from pathlib import Path

import click
import numpy as np
import psutil
from isolated import run_isolated
from matplotlib.figure import Figure
from timing import time_interleaved


def measure_forward_pass(size: int) -> tuple[float, float]:
    """Median seconds, and the peak GB beyond the loaded network's."""
    import torch

    from nnunet_mambaformer import MambaFormer3D
    from nnunet_mambaformer.resources import keep_freed_memory

    keep_freed_memory()
    network = torch.inference_mode()(MambaFormer3D().eval().forward)
    network(torch.randn(1, 4, 32, 32, 32))
    before = psutil.Process().memory_info().rss
    image = torch.randn(1, 4, size, size, size)
    seconds = statistics.median(time_interleaved({"forward": lambda: network(image)}, 5)["forward"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, (peak - before) / 1e9


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--side", "sizes", type=int, multiple=True, default=(64, 96, 128, 160, 192, 224, 256), show_default=True)
def main(output: Path, sizes: tuple[int, ...]) -> None:
    voxels = np.array(sizes) ** 3 / 1e6
    columns = np.array([run_isolated(measure_forward_pass, size) for size in sizes]).T
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, values, label in zip(figure.subplots(1, 2), columns, ("seconds", "GB"), strict=True):
        slope = values @ voxels / (voxels @ voxels)
        axes.axline((0, 0), slope=slope, color="0.7", label=f"{slope:.2f} {label} per million voxels")
        axes.plot(voxels, values, "o")
        axes.set(xlabel="million voxels", ylabel=label)
        axes.legend(frameon=False)
        print(label, *(f"{size}³: {value:.2f}" for size, value in zip(sizes, values, strict=True)), sep="   ")
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
