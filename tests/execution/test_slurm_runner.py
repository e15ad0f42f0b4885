"""Slurm jobs, on submitit's local executor."""

import signal
import sys
import threading

import psutil
import pytest
import submitit

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.execution import slurm_runner
from nnunet_mambaformer.execution.slurm_runner import SlurmRunner, parse_time_limit, resolve_sbatch_options
from tests.execution.helpers import create_task, has_exited, use_local_executor, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")


@pytest.fixture
def jobs(monkeypatch):
    submitted_jobs = use_local_executor(monkeypatch)
    yield submitted_jobs
    for _, job in submitted_jobs:
        job.cancel()


@pytest.fixture
def empty_queue(monkeypatch):
    monkeypatch.setattr(slurm_runner, "query_active_jobs", lambda directory: {})
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 2))


def test_a_job_is_requeued_at_its_time_limit_and_a_later_runner_attaches_to_it(jobs, tmp_path):
    pid_path = tmp_path / "attempts"
    task, first_runner = create_task("sleep_until_requeued", pid_path=str(pid_path)), SlurmRunner(tmp_path, "cpu", {})
    first_runner.close()
    with pytest.raises(InputError, match="still queued or running"):
        first_runner.run_task(task, print)
    wait_until(lambda: pid_path.exists() and pid_path.read_text().endswith("\n"))
    worker = psutil.Process(int(pid_path.read_text()))

    def signal_time_limit():
        for process in (worker, worker.parent()):
            process.send_signal(signal.SIGUSR2)

    threading.Timer(0.2, signal_time_limit).start()
    assert SlurmRunner(tmp_path, "cpu", {}).run_task(task, print) == 2
    assert len(jobs) == 1
    assert has_exited(worker)


def test_the_worker_blocks_the_preemption_signal_that_submitit_uses(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    assert SlurmRunner(tmp_path, "cpu", {}).run_task(create_task("list_blocked_signals"), print) == [signal.SIGUSR1]


def test_a_rejected_submission_is_an_input_error(empty_queue, tmp_path, monkeypatch):
    command = [sys.executable, "-c", "import sys; sys.exit('invalid partition')"]
    monkeypatch.setattr(submitit.SlurmExecutor, "_make_submission_command", lambda self, path: command)
    with pytest.raises(InputError, match=r"(?s)Slurm rejected the job.*invalid partition"):
        SlurmRunner(tmp_path, "cpu", {}).run_task(create_task("list_blocked_signals"), print)


def test_the_batch_script_requests_a_gpu_and_requeueing(empty_queue, tmp_path):
    runner = SlurmRunner(tmp_path, "cuda", {"partition": "a b", "time": "2-12", "mem_per_cpu": "4G"})
    script = runner.create_executor("fold")._make_submission_file_text("true", "id").splitlines()
    for option in ("gres=gpu:1", "requeue", "signal=USR2@90", "time=3600", "partition='a b'", "mem-per-cpu=4G"):
        assert f"#SBATCH --{option}" in script
    assert not any(line.startswith("#SBATCH --mem=") for line in script)


@pytest.mark.parametrize(("time_limit", "minutes"), [("90", 90), ("2:30", 3), ("12:00:00", 720), ("1-1:30", 1530)])
def test_time_limits_are_converted_to_minutes(time_limit, minutes):
    assert parse_time_limit(time_limit) == minutes


@pytest.mark.parametrize("options", [{"time": "12h"}, {"job-name": "x"}, {"comment": "a\nb"}])
def test_invalid_sbatch_options_are_rejected(options):
    with pytest.raises(InputError, match="expected"):
        resolve_sbatch_options(options, "cpu")
