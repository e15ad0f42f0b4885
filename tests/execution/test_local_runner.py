"""Real worker processes: failures, parallel slots, and cleanup after a kill."""

import json
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from nnunet_mambaformer.execution.local_runner import LocalRunner, select_gpus
from nnunet_mambaformer.execution.worker import Worker
from nnunet_mambaformer.resources import CPU_COUNT_VARIABLE, MEMORY_LIMIT_VARIABLE, SPIN_LIMITS
from nnunet_mambaformer.utils.progress import ProgressDisplay
from tests.execution.helpers import create_task, has_exited, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")


def test_a_worker_and_its_children_exit_when_the_parent_is_killed(tmp_path):
    pid_path = tmp_path / "pids"
    task = create_task("spawn_child_and_sleep", pid_path=str(pid_path))
    program = (
        "from pathlib import Path; from nnunet_mambaformer.execution.worker import Task, Worker; "
        f"Worker(Path({str(tmp_path)!r})).run_task({task!r}, print)"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        wait_until(lambda: pid_path.exists() and pid_path.read_text().endswith("\n"))
        processes = [psutil.Process(int(pid)) for pid in pid_path.read_text().split()]
        parent.kill()
    wait_until(lambda: all(map(has_exited, processes)))


def test_a_worker_limits_its_threads_and_their_spinning_before_torch_is_imported(monkeypatch):
    for name in ("OMP_WAIT_POLICY", *SPIN_LIMITS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with closing(Worker(None)) as worker:
        assert worker.run_task(create_task("get_thread_settings"), print) == [1, SPIN_LIMITS["GOMP_SPINCOUNT"], False]


def test_each_failure_is_reported_and_stops_no_other_task(tmp_path):
    tasks = [create_task("simulate_failure", kind, kind=kind) for kind in ("kill", "input", "bug", "exit", "none")]
    with closing(LocalRunner(tmp_path, Worker(tmp_path), {})) as runner:
        errors = runner.run_parallel_tasks(tasks, ProgressDisplay(quiet=True))
    assert list(errors) == ["kill", "input", "bug", "exit"]
    assert errors["kill"].startswith("The worker process was killed")
    assert errors["input"] == "invalid input"
    assert errors["bug"].startswith("ZeroDivisionError: a bug")
    assert errors["exit"].startswith("The task exited with code 0 before it finished")
    assert "Traceback" in (tmp_path / "logs" / "bug.log").read_text()


def test_parallel_tasks_divide_the_gpus_cpus_and_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-a,6")
    monkeypatch.setenv(CPU_COUNT_VARIABLE, "2")
    monkeypatch.setenv(MEMORY_LIMIT_VARIABLE, str(2**31))
    for variable in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(variable)
    tasks = [
        create_task("wait_at_barrier", str(index), directory=str(tmp_path), name=index, party_count=2)
        for index in range(4)
    ]
    with closing(LocalRunner(tmp_path, Worker(tmp_path), select_gpus("cuda:1,2", 3))) as runner:
        assert runner.device == "cuda:1"
        assert runner.run_parallel_tasks(tasks, ProgressDisplay(quiet=True)) == {}
    resources = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(resources) == 4
    assert {gpu_id for gpu_id, *_ in resources} == {"GPU-a", "6"}
    assert [limits for _, *limits in resources] == [[1, 2**30, []]] * 4
