"""Run each task as a Slurm job, through submitit. Jobs outlive the command, and a later one finds them by name."""

import getpass
import hashlib
import json
import math
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.execution.runner import Runner
from nnunet_mambaformer.execution.worker import Task, Worker, WorkerExitError
from nnunet_mambaformer.utils.filesystem import write_json
from nnunet_mambaformer.utils.progress import ProgressCallback

JOB_DIRECTORY = "slurm"
DEFAULT_OPTIONS = {"time": "1-00:00:00", "cpus-per-task": "8", "mem": "48G"}
RESERVED_OPTIONS = {
    "job-name",
    "output",
    "error",
    "signal",
    "array",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "no-requeue",
}
# A default is dropped if the user passes an option with one of these prefixes.
CONFLICTING_PREFIXES = {"mem": ("mem-per",), "cpus-per-task": ("cpus-per",), "gres": ("gpus",)}
MAX_REQUEUES = 200
STATUS_INTERVAL_SECONDS = 2.0
QUEUE_INTERVAL_SECONDS = 60.0
PREEMPTION_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class SlurmJob:
    """The callable that runs on the compute node. It writes its progress, then its result or error, to a JSON file."""

    directory: Path
    task: Task
    status_path: Path

    def __call__(self) -> None:
        from submitit import JobEnvironment

        last_write_time = -math.inf

        def write_progress(*arguments: Any) -> None:
            nonlocal last_write_time
            if time.monotonic() - last_write_time >= STATUS_INTERVAL_SECONDS:
                write_json(self.status_path, {"progress": arguments})
                last_write_time = time.monotonic()

        # Slurm signals every process of the job before the time limit, but only this one should react. The worker
        # inherits the blocked signal, which SUBMITIT_PREEMPT_SIGNAL selects.
        preemption_signal = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
        with closing(Worker(self.directory)) as worker:
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, {preemption_signal})
                worker.start_process()
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {preemption_signal})
                status = {"result": worker.run_task(self.task, write_progress)}
            except InputError as error:
                if isinstance(error, WorkerExitError) and error.was_terminated:
                    time.sleep(PREEMPTION_TIMEOUT_SECONDS)  # Slurm requeues a preempted job only if it has not exited.
                status = {"error": str(error)}
        write_json(self.status_path, status)

    def checkpoint(self) -> Any:
        """submitit's hook at the time limit: resubmit the same task, which resumes from its files."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class SlurmRunner(Runner):
    """Submits one job per task.

    Args:
        directory: Parent of the job, log and lock directories, on a filesystem that all nodes share.
        device_type: "cpu" or "cuda".
        options: sbatch options by their long names.
    """

    shares_scratch = False

    def __init__(self, directory: Path, device_type: str, options: Mapping[str, str]) -> None:
        if not find_spec("submitit"):
            raise InputError("--slurm requires submitit. Run: pip install submitit")
        self._directory = directory
        self._options = resolve_sbatch_options(options, device_type)
        self.device = self.device_type = device_type
        self.description = f"Slurm ({' '.join(f'--{key}={value}' for key, value in self._options.items())})"
        self._stop_event = threading.Event()
        self._queue_lock = threading.Lock()
        self._queue_time, self._queued_jobs = time.monotonic(), self.get_active_jobs()

    def run_task(self, task: Task, progress: ProgressCallback) -> Any:
        status_path = self._directory / JOB_DIRECTORY / f"{task.name}.json"
        with self._queue_lock:
            if (job_id := self.get_active_jobs().get(task.name)) is None:
                status_path.unlink(missing_ok=True)
                job_id = self._submit_job(SlurmJob(self._directory, task, status_path))
        submit_time = time.monotonic()
        while not self._stop_event.wait(STATUS_INTERVAL_SECONDS):
            status = _read_status(status_path)
            if "progress" in status:
                progress(*status["progress"])
            has_ended = "result" in status or "error" in status
            max_age = STATUS_INTERVAL_SECONDS if has_ended else QUEUE_INTERVAL_SECONDS
            if not self._is_queued(task.name, max(submit_time, time.monotonic() - max_age)):
                break
        else:
            raise InputError(
                f"Stopped monitoring Slurm job {job_id}, which is still queued or running. "
                f"Cancel it with: scancel {job_id}"
            )
        status = _read_status(status_path)
        if "result" not in status:
            raise InputError(
                status.get("error")
                or f"Slurm job {job_id} ended without a result: it was cancelled, ran out of memory or reached "
                f"{MAX_REQUEUES} requeues. See {status_path.parent}/{job_id}_0_log.err."
            )
        return status["result"]

    def allocate_worker_slots(self, task_count: int) -> int:
        return task_count

    def get_active_jobs(self) -> dict[str, str]:
        return query_active_jobs(self._directory)

    def get_attachable_tasks(self, task_names: Collection[str]) -> Collection[str]:
        return task_names

    def close(self) -> None:
        self._stop_event.set()

    def create_executor(self, task_name: str) -> Any:
        import submitit

        options = dict(self._options)
        executor = submitit.SlurmExecutor(self._directory / JOB_DIRECTORY, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name=_get_job_prefix(self._directory) + task_name,
            time=parse_time_limit(options.pop("time")),
            ntasks_per_node=1,
            wckey=options.pop("wckey", None),
            # srun inherits the job's CPU count only in some versions of Slurm.
            srun_args=[f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else [],
            additional_parameters={"requeue": True} | {key: value or True for key, value in options.items()},
        )
        return executor

    def _submit_job(self, job: SlurmJob) -> str:
        try:
            return str(self.create_executor(job.task.name).submit(job).job_id)
        except RuntimeError as error:  # The public base class of submitit's submission errors.
            raise InputError(f"Slurm rejected the job. Change its options with --sbatch.\n{error}") from None

    def _is_queued(self, task_name: str, min_query_time: float) -> bool:
        """Look the task up in the queue listing that all threads share, refreshed if it predates `min_query_time`."""
        with self._queue_lock:
            if self._queue_time < min_query_time:
                try:
                    self._queue_time, self._queued_jobs = time.monotonic(), self.get_active_jobs()
                except InputError:  # An unreachable controller does not mean that the job has ended.
                    return True
            return task_name in self._queued_jobs


def query_active_jobs(directory: Path) -> dict[str, str]:
    """Return the IDs of the queued and running jobs of `directory`, by task name."""
    if not shutil.which("squeue"):
        raise InputError("--slurm requires squeue, which is not on the PATH. Run the command on a login node.")
    command = ["squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%i %j"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        raise InputError(f"squeue failed: {process.stderr.strip()}")
    matches = re.findall(rf"^(\S+) {_get_job_prefix(directory)}(\S+)$", process.stdout, re.MULTILINE)
    return {task_name: job_id for job_id, task_name in matches}


def resolve_sbatch_options(requested_options: Mapping[str, str], device_type: str) -> dict[str, str]:
    """Validate the user's sbatch options and add the defaults."""
    options = {key.lstrip("-").replace("_", "-"): str(value) for key, value in requested_options.items()}
    for key, value in options.items():
        if key in RESERVED_OPTIONS or not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
            raise InputError(f"--sbatch cannot set {key!r} to {value!r}; expected a long option such as partition=gpu.")
    defaults = DEFAULT_OPTIONS | ({"gres": "gpu:1"} if device_type == "cuda" else {})
    options = {
        key: value
        for key, value in defaults.items()
        if not any(name.startswith(CONFLICTING_PREFIXES.get(key, ())) for name in options)
    } | options
    parse_time_limit(options["time"])
    return options


def parse_time_limit(time_limit: str) -> int:
    """Convert any of sbatch's time formats to minutes, rounding up."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", time_limit)):
        raise InputError(f"The time limit is {time_limit!r}; expected MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:  # [DAYS-]HOURS[:MINUTES[:SECONDS]]
        return days * 1440 + first * 60 + second + bool(third)
    return first + math.ceil(second / 60)  # MINUTES[:SECONDS]


def _get_job_prefix(directory: Path) -> str:
    return f"mambaformer-{hashlib.sha256(json.dumps(str(directory)).encode()).hexdigest()[:8]}-"


def _read_status(status_path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # Not yet written, or not yet visible from this node.
        return json.loads(status_path.read_bytes())
    return {}
