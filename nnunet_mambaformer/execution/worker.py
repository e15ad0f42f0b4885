"""Run tasks in a subprocess that exits when its parent does.

The parent writes tasks to the worker's standard input and reads messages from its standard output, as JSON lines.
End of input means that the parent has exited, even by SIGKILL. A task's own output is redirected to its log file.
"""

import json
import multiprocessing
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

import psutil
from filelock import FileLock, Timeout

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.resources import LOADER_START_METHOD, limit_spin_waiting
from nnunet_mambaformer.utils.progress import ProgressCallback

STALE_WORKER_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Task:
    """A call of `function(progress, **arguments)` in another process.

    Attributes:
        name: Unique identifier, used in the names of the log file and the Slurm job.
        title: Label in progress and error messages.
        function: Import path, as "module:function".
        arguments: JSON-serializable keyword arguments.
    """

    name: str
    title: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)


class WorkerExitError(InputError):
    """The worker process exited before its task returned."""

    def __init__(self, exit_code: int, log_path: Path | None) -> None:
        was_killed = exit_code == -9
        cause = "was killed, probably for running out of memory" if was_killed else f"exited with code {exit_code}"
        super().__init__(f"The worker process {cause}." + (f" See {log_path}." if log_path else ""))
        self.was_terminated = exit_code == -signal.SIGTERM


class Worker:
    """A subprocess that runs one task at a time, and so imports torch only once.

    Args:
        directory: Parent of the log and lock directories. With None, the worker writes neither.
        environment: Additional environment variables.
    """

    def __init__(self, directory: Path | None, environment: Mapping[str, str] | None = None) -> None:
        self._directory = directory
        self.lock_path = directory and directory / ".workers" / f"{secrets.token_hex(8)}.lock"
        self._environment = {**os.environ, **(environment or {})}
        self._process: subprocess.Popen[str] | None = None
        self._is_closed = False
        self._process_lock = threading.Lock()

    def run_task(self, task: Task, progress: ProgressCallback) -> Any:
        """Return the task's result. Any exception in the task is raised as an `InputError`."""
        log_path = self._directory / "logs" / f"{task.name}.log" if self._directory else None
        process = self.start_process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(task) | {"log_path": str(log_path or os.devnull)}), file=process.stdin, flush=True)
        for line in process.stdout:
            kind, payload = json.loads(line)
            if kind == "progress":
                progress(*payload)
            elif kind == "error":
                raise InputError(payload)
            else:
                return payload
        raise WorkerExitError(process.wait(), log_path)

    def start_process(self) -> "subprocess.Popen[str]":
        """Start the subprocess unless it is running, and wait until it holds its lock file."""
        with self._process_lock:
            if self._is_closed:
                raise InputError("The task was cancelled.")
            if self._process is None or self._process.poll() is not None:
                # -P prevents a directory in the working directory from shadowing a package.
                command = [sys.executable, "-P", "-m", __name__, *([str(self.lock_path)] if self.lock_path else [])]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=self._environment
                )
                assert self._process.stdout
                any(line == "ready\n" for line in self._process.stdout)
            return self._process

    def close(self) -> None:
        """Kill the subprocess and its descendants, and reject further tasks."""
        with self._process_lock:
            self._is_closed = True
            if self._process and self._process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    _kill_process_tree(psutil.Process(self._process.pid))
                self._process.wait()


def wait_for_stale_workers(directory: Path, current_worker: Worker) -> None:
    """Wait until the workers of a killed parent process have exited and released their lock files."""
    for lock_path in set((directory / ".workers").glob("*.lock")) - {current_worker.lock_path}:
        try:
            with FileLock(lock_path, timeout=STALE_WORKER_TIMEOUT_SECONDS):
                pass
        except Timeout:
            raise InputError(
                f"A worker process of an earlier run is still running in {directory}, possibly on another machine. "
                "Wait for it to exit, or stop it."
            ) from None
        lock_path.unlink(missing_ok=True)


def _kill_process_tree(root: psutil.Process) -> None:
    for process in (*root.children(recursive=True), root):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _serve_tasks(task_pipe: IO[str], message_pipe: IO[str]) -> None:
    """Run tasks in the main thread, where a trainer can install signal handlers."""
    pending_tasks: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    message_lock = threading.Lock()

    def read_tasks() -> None:
        try:
            for line in task_pipe:
                pending_tasks.put(json.loads(line))
        finally:
            _kill_process_tree(psutil.Process())

    def send_message(kind: str, payload: Any) -> None:
        with message_lock:
            print(json.dumps([kind, payload]), file=message_pipe, flush=True)

    def send_progress(*arguments: Any) -> None:
        send_message("progress", arguments)

    threading.Thread(target=read_tasks, daemon=True).start()
    print("\nready", file=message_pipe, flush=True)
    while True:
        task = pending_tasks.get()
        log_hint = "" if task["log_path"] == os.devnull else f" See {task['log_path']}."
        try:
            _redirect_output(Path(task["log_path"]))
            result = resolve_name(task["function"])(send_progress, **task["arguments"])
        except (InputError, OSError) as error:
            send_message("error", str(error))
        except SystemExit as error:  # nnU-Net's trainers exit with code 0 after SIGUSR1.
            send_message("error", f"The task exited with code {error.code} before it finished.{log_hint}")
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            send_message("error", f"{type(error).__name__}: {error}{log_hint}")
        else:
            send_message("result", result)


def _redirect_output(log_path: Path) -> None:
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
            os.dup2(log_file.fileno(), stream.fileno())


def _run_worker(lock_path: str | None = None) -> None:
    # Duplicated descriptors are not inherited by the programs that a task starts.
    task_pipe, message_pipe = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    with open(os.devnull) as null_file:
        os.dup2(null_file.fileno(), 0)
    limit_spin_waiting()
    multiprocessing.set_start_method(LOADER_START_METHOD)  # For nnU-Net's data loaders.
    # If a forked data loader kept the message pipe open, the parent would not detect this process's exit.
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: os.dup2(0, message_pipe.fileno(), inheritable=False))
    with FileLock(lock_path) if lock_path else nullcontext():
        _serve_tasks(task_pipe, message_pipe)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
