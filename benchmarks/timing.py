"""Time candidates in alternation, so that changes in the machine's speed affect all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

import click

from nnunet_mambaformer.resources import keep_freed_memory

keep_memory_option = click.option(
    "--keep-memory",
    is_flag=True,
    expose_value=False,
    callback=lambda context, parameter, is_enabled: is_enabled and keep_freed_memory(),
    help="Stop glibc from returning freed memory, for all candidates, as the commands do. It avoids page faults.",
)


def time_interleaved(candidates: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds of each call. A first round warms up and is excluded."""
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(1 + rounds):
        for name, call in candidates.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in seconds.items()}


def print_timings(title: str, seconds: Mapping[str, list[float]]) -> None:
    """Print each candidate's median and range, and its ratio to the first."""
    baseline_seconds = statistics.median(next(iter(seconds.values())))
    print(f"\n{title}\n{'':32}{'median, s':>10}{'range':>20}{'ratio':>8}")
    for name, values in seconds.items():
        median = statistics.median(values)
        print(
            f"{name:32}{median:10.4f}{f'{min(values):.4f} to {max(values):.4f}':>20}{median / baseline_seconds:8.1f}",
            flush=True,
        )
