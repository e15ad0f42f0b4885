"""Check every backend on this machine's GPU, then measure each speed and memory target beside its peer.

\b
python benchmarks/gpu_check.py                     # writes gpu_check.json
python benchmarks/gpu_check.py --only kernels      # only the backends and the scan's timings

It needs no data: it generates cases of BraTS's size. A failed check is recorded, the others still run, and the exit
status is 1. A missed target is reported but is no failure. Without a GPU it runs at a small size and judges no target.
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import click
from epoch import NNUNET_TRAINER, Job, time_epochs
from isolated import run_isolated

from nnunet_mambaformer.resources import get_cpu_count
from nnunet_mambaformer.utils.filesystem import write_json

PARTS = ("kernels", "training")
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class Workload:
    scan_shapes: tuple[tuple[int, int], ...]
    case_count: int
    head_shape: tuple[int, int, int]
    margin: tuple[int, int, int]
    patch: tuple[int, int, int]
    steps: int


# The network's four stages at BraTS's planned patch, and phantoms of a real brain's size on BraTS's grid.
FULL = Workload(
    ((35840, 96), (4480, 192), (560, 384), (80, 768)), 8, (155, 190, 182), (0, 25, 29), (128, 160, 112), 250
)
SMALL = Workload(((512, 96), (64, 192)), 2, (40, 40, 40), (0, 2, 2), (32, 32, 32), 3)


class Report:
    """Measurements, failures and verdicts. Each is saved at once, so an interrupted run keeps its results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.judges_targets = False
        self.content: dict[str, Any] = {"version": 2, "targets": [], "failed": {}, "measured": {}}
        self._start = time.monotonic()
        self._save()

    def run_check(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Record and return the function's result, or record its failure and return None."""
        result, status = None, "done"
        try:
            result = self.content["measured"][name] = function(*arguments)
        except (Exception, SystemExit) as error:  # The trainer stops with a SystemExit.
            self.content["failed"][name] = traceback.format_exc()
            status = f"FAILED: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self._save()
        print(f"{self.content['elapsed_seconds']:4} s  {name}: {status}", flush=True)
        return result

    def add_target(
        self, name: str, actual: float | None, reference: float | None, min_ratio: float = 1, is_judged: bool = True
    ) -> None:
        """Record that `reference / actual` should reach `min_ratio`. Lower is better in every figure."""
        ratio = reference / actual if actual and reference else None
        is_met = ratio >= min_ratio if ratio and is_judged and self.judges_targets else None
        row = {"name": name, "actual": actual, "reference": reference, "ratio": ratio, "min_ratio": min_ratio}
        self.content["targets"].append({**row, "met": is_met})
        self._save()

    def format_targets(self) -> str:
        lines = [f"{'':56}{'actual':>9}{'reference':>11}{'ratio':>9}{'target':>9}"]
        for row in self.content["targets"]:
            actual, reference, ratio = (
                f"{row[key]:.3g}" if row[key] else "-" for key in ("actual", "reference", "ratio")
            )
            verdict = {True: "met", False: "MISSED", None: "not judged"}[row["met"]]
            lines.append(f"{row['name']:56}{actual:>9}{reference:>11}{ratio:>9}{row['min_ratio']:9.2f}  {verdict}")
        return "\n".join(lines)

    def _save(self) -> None:
        self.content["elapsed_seconds"] = round(time.monotonic() - self._start)
        write_json(self.path, self.content)


def call_in_subprocess(name: str, *arguments: Any) -> Any:
    """Call "module:function" in a separate process. This one never imports torch, so it holds no GPU memory."""
    return run_isolated(_call_by_name, name, *arguments)


def _call_by_name(name: str, *arguments: Any) -> Any:
    return resolve_name(name)(*arguments)


def check_kernels(report: Report, machine: dict[str, Any], workload: Workload) -> None:
    device, results = machine["device"], {}
    for name, reason in machine["backends"].items():
        if reason and reason.startswith("ModuleNotFoundError"):
            print(f"The {name} backend is not installed: {reason}.")
        else:
            arguments = "gpu_kernels:check_backend", name, device, workload.scan_shapes
            results[name] = report.run_check(name, call_in_subprocess, *arguments)
    name, peer, key = ("triton", "mamba_ssm", "kernel_ms") if device == "cuda" else ("numba", "torch", "ms")
    times, peer_times = (results.get(name) or {}).get("ms", {}), (results.get(peer) or {}).get(key, {})
    for shape in (f"{length} x {channels}" for length, channels in workload.scan_shapes):
        report.add_target(f"scan at {shape}, ms: {name} against {peer}", times.get(shape), peer_times.get(shape), 2)


def check_training(report: Report, device: str, workload: Workload, directory: Path) -> None:
    def create_environment(cache_name: str) -> dict[str, str]:
        return {"nnUNet_compile": "true", **{name: str(directory / cache_name / name) for name in CACHE_VARIABLES}}

    def run_jobs(jobs: dict[str, Job]) -> list[dict[str, Any]]:
        def get_result(name: str) -> dict[str, Any]:
            result = dict(futures[name].result())
            models.append(result.pop("model"))
            if len(jobs) == 1:  # These repeat the first run's.
                result = {
                    key: value for key, value in result.items() if key not in ("kernel_choices", "slowest_kernels")
                }
            if device == "cuda" and not result["compiled"]:
                raise RuntimeError(f"{jobs[name].trainer} fell back to eager execution.")
            return result

        futures = time_epochs(jobs, directory)
        return [report.run_check(f"epoch: {name}", get_result, name) or {} for name in jobs]

    arguments = directory, workload.case_count, workload.head_shape, workload.margin
    if not (dataset := report.run_check("dataset", call_in_subprocess, "gpu_cases:create_dataset", *arguments)):
        return
    models: list[str] = []
    cpu_count = min(get_cpu_count(), 16)
    job = Job(directory / "nnUNet_preprocessed" / dataset, device, workload.patch, workload.steps, 2)
    job = replace(job, cpu_count=cpu_count, environment=create_environment("plugin"))
    peer_job = replace(job, trainer=NNUNET_TRAINER, environment=create_environment("nnunet"))
    cold, peer = run_jobs({"cold cache": job, NNUNET_TRAINER: peer_job})
    (warm,) = run_jobs({"warm cache": job})
    (four_cores,) = run_jobs({"4 cores": replace(job, cpu_count=4)}) if cpu_count > 4 else ({},)
    seconds, has_16_cores = cold.get("seconds"), cpu_count == 16
    report.add_target(
        f"epoch on {cpu_count} cores, s: against nnUNetTrainer", seconds, peer.get("seconds"), 4, has_16_cores
    )
    report.add_target(
        f"epoch on 4 cores, s: against {cpu_count}", four_cores.get("seconds"), seconds, 1 / 1.1, has_16_cores
    )
    report.add_target("time to the first step with a cold cache, s", cold.get("first_step_seconds"), 90)
    report.add_target("time to the first step with a warm cache, s", warm.get("first_step_seconds"), 30)
    report.add_target("peak memory, GB", cold.get("peak_gb"), 8)
    if cold:
        arguments = "gpu_cases:time_segment", directory, models[0], device
        report.add_target(
            "segment once warm, s a case", report.run_check("segment", call_in_subprocess, *arguments), 0.2
        )


@click.command(help=__doc__)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="gpu_check.json", help="The report."
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), help="By default, a GPU if there is one.")
@click.option("--small/--full", default=None, help="By default, small on a CPU and full on a GPU.")
@click.option("--only", type=click.Choice(PARTS), help="Run only this part.")
def main(output: Path, device: str | None, small: bool | None, only: str | None) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    report = Report(output)
    if machine := report.run_check("machine", call_in_subprocess, "gpu_kernels:describe_machine", device):
        is_cuda = machine["device"] == "cuda"
        workload = SMALL if (not is_cuda if small is None else small) else FULL
        report.judges_targets = is_cuda and workload is FULL
        report.content["workload"] = vars(workload)
        if only != "training":
            check_kernels(report, machine, workload)
        if only != "kernels":
            with tempfile.TemporaryDirectory() as directory:
                check_training(report, machine["device"], workload, Path(directory))
        print(
            f"\n{machine['name']}, {get_cpu_count()} cores\n{report.format_targets()}\n\nAll figures are in {output}."
        )
    if failed := report.content["failed"]:
        sys.exit(f"Failed: {'; '.join(failed)}. The tracebacks are in {output}.")


if __name__ == "__main__":
    main()
