"""Run a measurement in a separate process, so that it has its own CPU affinity and memory peak, and can crash alone."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil


def run_isolated(
    function: Callable[..., Any], *arguments: Any, cpu_count: int | None = None, environment: Mapping[str, str] = {}
) -> Any:
    """Return `function(*arguments)`. Its standard output is discarded, and its exception is raised here."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_initialize_process, initargs=(cpu_count, environment)) as process:
        return process.submit(function, *arguments).result()


def _initialize_process(cpu_count: int | None, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    if cpu_count and hasattr(process := psutil.Process(), "cpu_affinity"):  # macOS has none.
        process.cpu_affinity(process.cpu_affinity()[:cpu_count])
    multiprocessing.set_start_method(None, force=True)  # nnU-Net's workers start as they do under its own commands.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
