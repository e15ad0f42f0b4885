"""Time an epoch, loading and validation steps included: the plugin's trainer and nnU-Net's nnUNetTrainer.

\b
python benchmarks/epoch.py $nnUNet_preprocessed/Dataset019_BraTS2019
python benchmarks/epoch.py $nnUNet_preprocessed/Dataset019_BraTS2019 --device cpu --patch 64 64 64 --steps 20

Each trainer runs its own loop in its own process. They compile and warm up concurrently in a short first epoch, and
are then timed one at a time. The time is the "Epoch time" of nnU-Net's log, which excludes checkpoints and plots.
Every step has the full patch size.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import click
import psutil
from isolated import run_isolated

from nnunet_mambaformer.resources import get_cpu_count, keep_freed_memory

PLUGIN_TRAINER, NNUNET_TRAINER = "nnUNetTrainerMambaFormer3D", "nnUNetTrainer"
WARM_UP_STEP_COUNT = {"cuda": 5, "cpu": 2}


@dataclass(frozen=True)
class Job:
    """One training run. As in nnU-Net, an epoch has one validation step for every five training steps."""

    dataset: Path
    device: str
    patch: tuple[int, ...] | None
    steps: int
    epochs: int = 1
    trainer: str = PLUGIN_TRAINER
    cpu_count: int = field(default_factory=get_cpu_count)
    environment: Mapping[str, str] = field(default_factory=dict)


def time_epochs(jobs: Mapping[str, Job], results_directory: Path) -> dict[str, Future[dict[str, Any]]]:
    """Warm all jobs up concurrently, then time each alone. Return their completed futures."""
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(len(jobs)) as pool:
        events = {name: (manager.Event(), manager.Event()) for name in jobs}
        futures = {
            name: pool.submit(
                run_job, _time_training, job, Path(tempfile.mkdtemp(dir=results_directory)), *events[name]
            )
            for name, job in jobs.items()
        }
        for name, (is_warm, _) in events.items():
            while not (is_warm.wait(0.1) or futures[name].done()):
                pass
        for name, (_, may_start) in events.items():
            may_start.set()
            futures[name].exception()  # Waits.
    return futures


def run_job(function: Callable[..., Any], job: Job, results_directory: Path, *arguments: Any) -> Any:
    """Call `function(job, *arguments)` in a separate process that has nnU-Net's variables set."""
    environment = {
        "nnUNet_preprocessed": str(job.dataset.resolve().parent),
        "nnUNet_results": str(results_directory),
        "nnUNet_n_proc_DA": str(min(job.cpu_count, 12)),  # nnU-Net's default, which would count the host's cores.
    }
    return run_isolated(
        function, job, *arguments, cpu_count=job.cpu_count, environment={**environment, **job.environment}
    )


def build_trainer(job: Job, fold: int | str, settings: dict[str, Any] | None = None) -> Any:
    import torch
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    from nnunet_mambaformer.study.configurations import plan_patch_size

    if job.device == "cpu":
        keep_freed_memory()  # The plugin's trainer does this, and nnU-Net's gains from it too.
    # As nnUNetv2_train sets them.
    torch.set_num_threads(1 if job.device == "cuda" else get_cpu_count())
    torch.backends.cudnn.benchmark = True

    plans, dataset_json = (
        json.loads((job.dataset / name).read_bytes()) for name in ("nnUNetPlans.json", "dataset.json")
    )
    configuration = plans["configurations"]["3d_fullres"]
    if job.patch:
        configuration |= plan_patch_size(configuration, list(job.patch))
    plans["continue_training"] = False
    configuration["mambaformer"] = settings or {}
    trainer_class = recursive_find_trainer_class_by_name(job.trainer)
    return trainer_class(plans, "3d_fullres", fold, dataset_json, torch.device(job.device))


def _time_training(job: Job, is_warm: Event, may_start: Event) -> dict[str, Any]:
    import torch

    from nnunet_mambaformer.ops import get_kernel_choices

    trainer, is_cuda, result = build_trainer(job, "all", {"patch_scales": [1]}), job.device == "cuda", {}
    trainer.num_epochs = 1 + job.epochs

    def limit_step_count(limit: int) -> None:
        trainer.num_iterations_per_epoch = min(job.steps, limit)
        trainer.num_val_iterations_per_epoch = min(max(job.steps // 5, 1), limit)

    def run_first_step(batch: dict[str, Any]) -> dict[str, Any]:
        del trainer.train_step
        output = trainer.train_step(batch)
        float(output["loss"])  # Waits for the device.
        result["first_step_seconds"] = time.time() - psutil.Process().create_time()
        return output

    def on_epoch_start() -> None:
        limit_step_count(job.steps if trainer.current_epoch else WARM_UP_STEP_COUNT[job.device])
        if trainer.current_epoch == 1:
            is_warm.set()
            may_start.wait()
            if is_cuda:  # cuDNN's algorithm search takes whatever memory is free.
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
        type(trainer).on_epoch_start(trainer)

    def on_train_end() -> None:
        result["peak_gb"] = (torch.cuda.max_memory_reserved() if is_cuda else _get_peak_resident_bytes()) / 1e9
        result["compiled"] = trainer.step_runner.compiled if job.trainer == PLUGIN_TRAINER else trainer._do_i_compile()
        if is_cuda:
            trainer.network.train()
            result.update(_profile_step(trainer, next(trainer.dataloader_train)))
        type(trainer).on_train_end(trainer)

    limit_step_count(job.steps)
    trainer.train_step, trainer.on_epoch_start, trainer.on_train_end = run_first_step, on_epoch_start, on_train_end
    trainer.run_training()
    log = trainer.logger.get_checkpoint()
    durations = [
        end - start for start, end in zip(log["epoch_start_timestamps"], log["epoch_end_timestamps"], strict=True)
    ]
    return {
        "seconds": statistics.median(durations[1:]),
        "epoch_seconds": durations[1:],
        "loss": float(log["train_losses"][-1]),
        "cpu_count": get_cpu_count(),
        "model": trainer.output_folder_base,
        "kernel_choices": get_kernel_choices(),
        **result,
    }


def _profile_step(trainer: Any, batch: dict[str, Any], step_count: int = 20) -> dict[str, Any]:
    """Return the time of a training step without the loader, and the 30 kernels that take most of it."""
    import torch

    trainer.train_step(batch)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(step_count):
        trainer.train_step(batch)
    torch.cuda.synchronize()
    milliseconds = 1000 * (time.perf_counter() - start) / step_count
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.train_step(batch)
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    return {
        "step_ms": milliseconds,
        "slowest_kernels": [
            {"name": kernel.key[:120], "calls": kernel.count, "ms": round(kernel.device_time_total / 1000, 3)}
            for kernel in kernels[:30]
        ],
    }


def _get_peak_resident_bytes() -> int:
    """Return this process's peak, which excludes nnU-Net's loader processes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True, help="Where to train.")
@click.option("--patch", type=click.IntRange(16), nargs=3, help="Patch size. By default, the planned one.")
@click.option("--steps", type=click.IntRange(1), default=250, show_default=True, help="Training steps in an epoch.")
@click.option("--epochs", type=click.IntRange(1), default=1, show_default=True, help="Epochs to take the median of.")
def main(dataset: Path, device: str, patch: tuple[int, ...] | None, steps: int, epochs: int) -> None:
    if not (dataset / "nnUNetPlans.json").exists():
        raise click.ClickException(f"{dataset} has no nnUNetPlans.json. Name a dataset in nnUNet_preprocessed.")
    jobs = {name: Job(dataset, device, patch, steps, epochs, name) for name in (NNUNET_TRAINER, PLUGIN_TRAINER)}
    with tempfile.TemporaryDirectory() as directory:
        runs = {name: future.result() for name, future in time_epochs(jobs, Path(directory)).items()}
    shape = " x ".join(map(str, patch)) if patch else "as planned"
    print(f"{steps} steps on {device} with {get_cpu_count()} cores, patch {shape}")
    print(f"{'trainer':28}{'epoch, s':>10}{'speed-up':>10}{'peak GB':>10}")
    for name, run in runs.items():
        speedup = runs[NNUNET_TRAINER]["seconds"] / run["seconds"]
        print(f"{name:28}{run['seconds']:10.2f}{speedup:9.1f}x{run['peak_gb']:10.2f}")


if __name__ == "__main__":
    main()
