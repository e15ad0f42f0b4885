"""Training steps on a CPU, alone and beside one busy process, with OpenMP's default spin-waiting and with ours."""

import os
import subprocess
import sys
from contextlib import ExitStack

import click
from isolated import run_isolated
from timing import print_timings, time_interleaved

from nnunet_mambaformer.resources import SPIN_LIMITS, get_cpu_count, keep_freed_memory

OPENMP_DEFAULT_SPIN_COUNT = 300_000
# The loop ends if this benchmark is killed.
BUSY_PROGRAM = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def time_steps(patch: int, step_count: int) -> dict[str, list[float]]:
    """Run in a new process, since OpenMP reads its variables when torch is imported."""
    import torch
    from networks import bind_training_step

    from nnunet_mambaformer import MambaFormer3D

    keep_freed_memory()
    torch.set_num_threads(get_cpu_count())
    step = bind_training_step(MambaFormer3D(deep_supervision=True), torch.randn(2, 4, patch, patch, patch))
    seconds = time_interleaved({"alone": step}, step_count)
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_PROGRAM])).kill)
        return seconds | time_interleaved({"beside a busy process": step}, step_count)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--patch", default=64, help="The edge length of each of a batch's two patches.")
@click.option("--steps", default=8, help="The number of timed steps in each condition.")
@click.option(
    "--spin-count",
    "spin_counts",
    multiple=True,
    default=[int(SPIN_LIMITS["GOMP_SPINCOUNT"]), OPENMP_DEFAULT_SPIN_COUNT],
    help="A value of GOMP_SPINCOUNT to measure. Repeatable. The defaults are this package's and OpenMP's.",
)
def main(patch: int, steps: int, spin_counts: tuple[int, ...]) -> None:
    os.environ.pop("OMP_WAIT_POLICY", None)
    for spin_count in spin_counts:
        seconds = run_isolated(time_steps, patch, steps, environment={"GOMP_SPINCOUNT": str(spin_count)})
        print_timings(f"Training step, {get_cpu_count()} threads, GOMP_SPINCOUNT={spin_count}", seconds)


if __name__ == "__main__":
    main()
