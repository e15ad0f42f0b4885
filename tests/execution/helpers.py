import time

import psutil
import submitit

from nnunet_mambaformer.execution import slurm_runner
from nnunet_mambaformer.execution.worker import Task


def create_task(function, name="task", /, **arguments):
    return Task(name, name, f"tests.execution.tasks:{function}", arguments)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def use_local_executor(monkeypatch):
    """Replace Slurm with submitit's local executor. Return the list that receives each (task name, job)."""
    jobs = []

    class RecordingExecutor(submitit.LocalExecutor):
        def submit(self, job):
            self.update_parameters(timeout_min=10)
            jobs.append((job.task.name, super().submit(job)))
            return jobs[-1][1]

    monkeypatch.setattr(slurm_runner, "STATUS_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(slurm_runner, "QUEUE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(
        slurm_runner.SlurmRunner, "create_executor", lambda self, name: RecordingExecutor(self._directory / "slurm")
    )
    monkeypatch.setattr(
        slurm_runner, "query_active_jobs", lambda directory: {name: job.job_id for name, job in jobs if not job.done()}
    )
    return jobs
