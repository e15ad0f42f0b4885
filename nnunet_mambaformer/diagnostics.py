"""`doctor`: checks of the installation. Each check imports what it needs, so an import failure becomes a finding."""

import inspect
import io
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from nnunet_mambaformer import plugin
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.resources import get_cpu_count, get_memory_limit
from nnunet_mambaformer.utils.formatting import format_bytes

Level = Literal["ok", "note", "error"]
CheckResults = Iterator[tuple[Level, str]]

DISTRIBUTION = "nnunet-mambaformer"
REPORTED_PACKAGES = (
    "nnunetv2",
    "torch",
    "numba",
    "numpy",
    "SimpleITK",
    "dynamic-network-architectures",
    "batchgeneratorsv2",
)
EXTRA_MAIN_PACKAGES = {"baselines": "monai", "slurm": "submitit", "cuda": "mamba-ssm"}
REINSTALL_COMMAND = "pip uninstall {} && pip install --force-reinstall --no-deps nnunetv2"
DIRECTORY_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Finding:
    """One result of a check. An "error" prevents or slows down training or inference."""

    section: str
    level: Level
    text: str


def doctor(device: str | None = None) -> Iterator[Finding]:
    """Check the installation, yielding each finding as soon as it is known.

    Args:
        device: "cpu" or "cuda", for the end-to-end test. The default is "cuda" if torch finds a GPU.
    """
    checks: dict[str, Callable[[], CheckResults]] = {
        "Versions": _check_versions,
        "nnU-Net": _check_nnunet_origin,
        "Devices": _check_devices,
        "Backends": _check_backends,
        "nnU-Net's directories": _check_directories,
        "Trainers": _check_trainers,
        "End-to-end test": partial(_check_end_to_end, device),
    }
    for section, check in checks.items():
        try:
            for level, text in check():
                yield Finding(section, level, text)
        except InputError as error:
            yield Finding(section, "error", str(error))
        except Exception as error:  # Importing a broken package can raise any exception.
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
            location = f"{frames[-1].filename}, line {frames[-1].lineno}"
            yield Finding(section, "error", f"This check failed with {type(error).__name__}: {error}\nIn {location}.")


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_unmet_requirements(extra: str = "") -> Iterator[str]:
    """Yield a message for each unmet requirement of `extra`, or of the base installation if `extra` is empty."""
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
        if requirement.marker.evaluate({"extra": extra}) if requirement.marker else not extra:
            name, version = requirement.name, _get_version(requirement.name)
            if version is None or not requirement.specifier.contains(version, prereleases=True):
                yield f'{name} is {version or "not installed"}. Run: pip install "{name}{requirement.specifier}"'


def _check_versions() -> CheckResults:
    yield "ok", f"{DISTRIBUTION} {_get_version(DISTRIBUTION)}, Python {platform.python_version()} ({sys.executable})"
    yield "ok", platform.platform()
    for package in filter(_get_version, REPORTED_PACKAGES):
        yield "ok", f"{package} {_get_version(package)}"
    for message in _describe_unmet_requirements():
        yield "error", message
    for extra, package in EXTRA_MAIN_PACKAGES.items():
        if version := _get_version(package):
            yield "ok", f"{package} {version}"
            for message in _describe_unmet_requirements(extra):
                yield "note", f"The {extra} extra has an unmet requirement: {message}"
        else:
            yield "ok", f"{package} is not installed. Only the optional {extra} extra needs it."


def _check_nnunet_origin() -> CheckResults:
    """Detect a fork: several Mamba projects install a modified old nnU-Net under the package name nnunetv2."""
    if not (spec := find_spec("nnunetv2")) or not spec.submodule_search_locations:
        raise InputError("nnunetv2 cannot be imported. Run: pip install nnunetv2")
    directory = Path(next(iter(spec.submodule_search_locations)))
    forks = " ".join(sorted(set(metadata.packages_distributions().get("nnunetv2", ())) - {"nnunetv2"}))
    if forks:
        yield "error", f"{forks} installs a fork under the name nnunetv2. Run: {REINSTALL_COMMAND.format(forks)}"
    paths_module = directory / "paths.py"
    if not paths_module.is_file() or plugin.SEARCH_PATH_VARIABLE not in paths_module.read_text(encoding="utf-8"):
        raise InputError(
            f"The nnunetv2 in {directory} is a fork or an old release, and does not support external trainers. "
            f"Remove it from PYTHONPATH, or run: {REINSTALL_COMMAND.format('nnunetv2')}"
        )
    if added_files := sorted(path.name for path in directory.rglob("*[Mm]amba*.py")):
        yield "note", f"The nnunetv2 in {directory} is a fork, or contains added files such as {added_files[0]}."
    elif not forks:
        yield "ok", f"nnunetv2 is imported from {directory}"


def _list_driver_gpus() -> list[str]:
    """Return the names of the GPUs that the NVIDIA driver reports, whether or not torch can use them."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    return [] if result.returncode else result.stdout.splitlines()


def _check_devices() -> CheckResults:
    import torch

    yield "ok", f"CPU: {get_cpu_count()} cores and {format_bytes(get_memory_limit())} of memory for this job"
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield "ok", f"cuda:{index}: {gpu.name}, {format_bytes(gpu.total_memory)}, sm_{gpu.major}{gpu.minor}"
    elif not (gpu_names := _list_driver_gpus()):
        yield "note", "No NVIDIA GPU. Everything runs on the CPU, where the full training schedule takes weeks."
    elif torch.version.cuda is None:
        raise InputError(
            f"This machine has an {gpu_names[0]}, but torch {torch.__version__} is built for the CPU only. "
            "Install a CUDA build of torch and torchvision, as pytorch.org describes."
        )
    elif (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        yield "note", f"CUDA_VISIBLE_DEVICES={visible_devices} hides this machine's {gpu_names[0]}."
    else:
        raise InputError(
            f"This machine has an {gpu_names[0]}, but torch, built for CUDA {torch.version.cuda}, cannot use it. "
            "Update the driver, or install a torch for the CUDA version that nvidia-smi shows."
        )


def _check_backends() -> CheckResults:
    import torch

    from nnunet_mambaformer import ops

    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        unavailable_reasons = ops.backend_status(device)
        available = [name for name, reason in unavailable_reasons.items() if reason is None]
        for name, reason in unavailable_reasons.items():
            if reason:
                yield "error" if available == ["torch"] else "note", f"{device}: {name} is unavailable: {reason}"
            elif name != "torch":
                yield "ok", f"{device}: {name} passed its self-check of values and gradients"
        yield "ok", f"{device}: using the {ops.chosen_backend(device)} backend"


def _check_directories() -> CheckResults:
    for variable in filter(os.environ.get, DIRECTORY_VARIABLES):
        directory = Path(os.environ[variable]).absolute()
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not ancestor.is_dir() or (variable != "nnUNet_raw" and not os.access(ancestor, os.W_OK)):
            yield "error", f"{variable} is {directory}, but {ancestor} is not a writable directory."
        elif ancestor != directory:
            yield "note", f"{variable} is {directory}, which does not exist yet."
        else:
            yield "ok", f"{variable} is {directory}, with {format_bytes(shutil.disk_usage(directory).free)} free"
    if unset := [variable for variable in DIRECTORY_VARIABLES if not os.environ.get(variable)]:
        yield "note", f"Not set: {', '.join(unset)}. nnU-Net's own commands need them; `mambaformer run` does not."


def _check_trainers() -> CheckResults:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    if plugin.TRAINER_DIRECTORY not in plugin.get_search_path():
        raise InputError(
            f"The start-up hook has not run, so nnU-Net cannot find the trainers. Reinstall {DISTRIBUTION}."
        )
    for directory in plugin.get_search_path():
        if not Path(directory).is_dir():
            yield "note", f"{plugin.SEARCH_PATH_VARIABLE} contains {directory}, which is not a directory."
    plugin_trainers = import_module(f"{plugin.__name__}.trainers.nnunet_mambaformer_trainers")
    for name in plugin_trainers.__all__:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            trainer_class = recursive_find_trainer_class_by_name(name)
        if trainer_class is getattr(plugin_trainers, name):
            yield "ok", f"{name}: {_find_source_file(trainer_class)}"
        else:
            yield "error", f"{name} is shadowed by {_find_source_file(trainer_class)}. Rename or remove that class."


def _find_source_file(trainer_class: type) -> str:
    """nnU-Net unloads an external module after its search, so such a module is looked up on the search path."""
    if trainer_class.__module__ in sys.modules:
        return inspect.getfile(trainer_class)
    parts = trainer_class.__module__.split(".")
    candidates = (Path(directory, *parts).with_suffix(".py") for directory in plugin.get_search_path())
    return str(next(filter(Path.is_file, candidates), trainer_class.__module__))


def _check_end_to_end(device: str | None) -> CheckResults:
    """Run the stages of `smoke_test` in a subprocess, where a crash or an exit in nnU-Net cannot end this process."""
    import torch

    from nnunet_mambaformer.execution.worker import Task, Worker
    from nnunet_mambaformer.utils.progress import ignore_progress

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("The device is cuda, but torch finds no CUDA GPU.")
    stages = {
        "plan_experiment": "Planning",
        "preprocess_cases": "Preprocessing",
        "train_fold": f"Training and validation on {device}",
        "predict_case": f"Inference on {device}",
    }
    directory = Path(tempfile.mkdtemp(prefix="mambaformer-doctor-"))
    environment = {variable: str(directory / variable) for variable in DIRECTORY_VARIABLES}
    environment |= {"nnUNet_def_n_proc": "1", "nnUNet_wandb_enabled": "0"}
    with closing(Worker(directory, environment)) as worker:
        for function, title in stages.items():
            start = time.monotonic()
            task = Task(function, title, f"{__package__}.smoke_test:{function}", {"device": device})
            try:
                detail_lines = worker.run_task(task, ignore_progress)
            except InputError as error:
                raise InputError(f"{title} failed: {error}\nThe test's files and logs are in {directory}.") from None
            yield "ok", f"{title} passed in {time.monotonic() - start:.1f} s"
            for line in detail_lines or ():
                yield "ok", line
    shutil.rmtree(directory)
