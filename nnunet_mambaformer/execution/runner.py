"""The interface for running tasks, which `LocalRunner` and `SlurmRunner` implement."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.execution.worker import Task
from nnunet_mambaformer.utils.progress import ProgressCallback, ProgressDisplay


class Runner(ABC):
    """Runs tasks in other processes.

    Attributes:
        device: The torch device of a task that is run by `run_task`.
        device_type: "cpu" or "cuda". A parallel task sees one GPU only.
        description: The hardware or the scheduler options, for display.
        shares_scratch: Whether all tasks see the same scratch disk as this process.
        cpu_memory_limit: Bytes available to a task on the CPU. None on a GPU, or if the limit is unknown.
    """

    device: str
    device_type: str
    description: str
    shares_scratch: bool
    cpu_memory_limit: int | None = None

    @abstractmethod
    def run_task(self, task: Task, progress: ProgressCallback) -> Any:
        """Run a task and return its result."""

    @abstractmethod
    def allocate_worker_slots(self, task_count: int) -> int:
        """Divide the resources among `task_count` parallel tasks, and return how many can run concurrently."""

    @abstractmethod
    def get_active_jobs(self) -> dict[str, str]:
        """Return the IDs of queued and running jobs that earlier commands submitted, by task name."""

    @abstractmethod
    def close(self) -> None:
        """Make all pending calls return."""

    def get_attachable_tasks(self, task_names: Collection[str]) -> Collection[str]:
        """Return the tasks for which `run_task` would wait for an active job instead of starting another."""
        return ()

    def run_task_in_slot(self, task: Task, progress: ProgressCallback) -> Any:
        """Run a task in one of the slots from `allocate_worker_slots`."""
        return self.run_task(task, progress)

    def run_parallel_tasks(self, tasks: Sequence[Task], display: ProgressDisplay) -> dict[str, str]:
        """Run all tasks, even if some fail, and return the error messages by task name."""
        slot_count, pending_tasks = self.allocate_worker_slots(len(tasks)), list(tasks)

        def try_task(task: Task) -> str | None:
            pending_tasks.remove(task)
            try:
                with display.track_stage(task.title, lambda: math.ceil(len(pending_tasks) / slot_count)) as progress:
                    self.run_task_in_slot(task, progress)
            except InputError as error:
                display.print_lines(f"{task.title}: failed.")
                return str(error)
            return None

        with ThreadPoolExecutor(slot_count) as pool:
            try:
                errors = list((pool.map if slot_count > 1 else map)(try_task, tasks))
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        return {task.name: error for task, error in zip(tasks, errors, strict=True) if error is not None}
