"""Run tasks on this machine, with one parallel task per GPU."""

import os
import queue
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.execution import slurm_runner
from nnunet_mambaformer.execution.runner import Runner
from nnunet_mambaformer.execution.worker import Task, Worker
from nnunet_mambaformer.resources import divide_resources, get_cpu_count, get_memory_limit, parse_device
from nnunet_mambaformer.utils.formatting import format_count
from nnunet_mambaformer.utils.progress import ProgressCallback


class LocalRunner(Runner):
    """Runs tasks in `worker`, except that each parallel task on a GPU gets a process that sees only that GPU.

    Args:
        directory: Parent of the log and lock directories.
        worker: The shared worker.
        gpus: The result of `select_gpus`. Empty for the CPU.
    """

    shares_scratch = True

    def __init__(self, directory: Path, worker: Worker, gpus: Mapping[int, str]) -> None:
        self._directory, self._worker, self._gpu_ids = directory, worker, list(gpus.values())
        if gpus:
            self.device, self.device_type = f"cuda:{next(iter(gpus))}", "cuda"
            self.description = f"GPU {', '.join(self._gpu_ids)}"
        else:
            self.device = self.device_type = "cpu"
            self.description = f"the CPU ({format_count(get_cpu_count(), 'core')})"
            self.cpu_memory_limit = get_memory_limit()
        self._free_slots: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self._gpu_workers: list[Worker] = []
        self._is_closed = False

    def run_task(self, task: Task, progress: ProgressCallback) -> Any:
        return self._worker.run_task(task, progress)

    def allocate_worker_slots(self, task_count: int) -> int:
        gpu_ids = self._gpu_ids[:task_count]
        for gpu_id in gpu_ids:
            self._free_slots.put({"CUDA_VISIBLE_DEVICES": gpu_id} | divide_resources(len(gpu_ids)))
        return max(len(gpu_ids), 1)

    def run_task_in_slot(self, task: Task, progress: ProgressCallback) -> Any:
        if not self._gpu_ids:
            return self.run_task(task, progress)
        environment = self._free_slots.get()
        worker = Worker(self._directory, environment)
        self._gpu_workers.append(worker)
        try:
            if self._is_closed:  # `close` may have run before the worker was in the list.
                worker.close()
            return worker.run_task(task, progress)
        finally:
            worker.close()
            self._free_slots.put(environment)

    def get_active_jobs(self) -> dict[str, str]:
        has_used_slurm = (self._directory / slurm_runner.JOB_DIRECTORY).exists() and shutil.which("squeue")
        return slurm_runner.query_active_jobs(self._directory) if has_used_slurm else {}

    def close(self) -> None:
        self._is_closed = True
        for worker in (self._worker, *self._gpu_workers):
            worker.close()


def select_gpus(device: str | None, gpu_count: int) -> dict[int, str]:
    """Map the torch index of each GPU in `device` to its ID in CUDA_VISIBLE_DEVICES."""
    indices = parse_device(device, allow_multiple=True)
    if indices is None:
        indices = list(range(gpu_count))
    if (device == "cuda" and not gpu_count) or any(index >= gpu_count for index in indices):
        raise InputError(
            f"--device is {device}, but torch finds {format_count(gpu_count, 'CUDA GPU')}. "
            "Pass --device cpu, or run `mambaformer doctor` to see why."
        )
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {index: visible_ids.split(",")[index].strip() if visible_ids else str(index) for index in indices}
