"""Tasks that run in real worker processes without importing torch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.resources import get_cpu_count, get_memory_limit


def wait_at_barrier(progress, directory, name, party_count):
    """Claim the visible GPU until `party_count` tasks have started, and record this task's resources."""
    gpu_id = os.environ["CUDA_VISIBLE_DEVICES"]
    claim_path = Path(directory, f"{gpu_id}.claim")
    claim_path.touch(exist_ok=False)
    slurm_variables = [variable for variable in os.environ if variable.startswith("SLURM_")]
    Path(directory, f"{name}.json").write_text(
        json.dumps([gpu_id, get_cpu_count(), get_memory_limit(), slurm_variables])
    )
    while len(list(Path(directory).glob("*.json"))) < party_count:
        time.sleep(0.01)
    claim_path.unlink()


def get_thread_settings(progress):
    return [get_cpu_count(), os.environ.get("GOMP_SPINCOUNT"), "torch" in sys.modules]


def simulate_failure(progress, kind):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    errors = {"input": InputError("invalid input"), "bug": ZeroDivisionError("a bug"), "exit": SystemExit(0)}
    if kind in errors:
        raise errors[kind]


def spawn_child_and_sleep(progress, pid_path):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(pid_path).write_text(f"{os.getpid()} {child.pid}\n")
    time.sleep(600)


def sleep_until_requeued(progress, pid_path):
    """Sleep in the first attempt, and return the attempt count in the next."""
    with open(pid_path, "a") as file:
        print(os.getpid(), file=file)
    if (attempt_count := len(Path(pid_path).read_text().split())) == 1:
        time.sleep(600)
    return attempt_count


def list_blocked_signals(progress):
    return sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))
