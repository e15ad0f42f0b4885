"""The job's devices, and its CPU and memory limits, which on a cluster or in a container are below the host's."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import joblib
import psutil

from nnunet_mambaformer.errors import InputError

# Python's default start method pickles the loader's transforms, which fails for an external trainer: nnU-Net unloads
# the trainer's module after importing its class. Forked workers also share the memory of the imported modules.
LOADER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
CPU_COUNT_VARIABLE, MEMORY_LIMIT_VARIABLE = "MAMBAFORMER_CPU_COUNT", "MAMBAFORMER_MEMORY_BYTES"
# How long an idle OpenMP thread spins before it sleeps: iterations for GNU's runtime, whose default of 300,000 takes
# several milliseconds, and milliseconds for LLVM's and Intel's, whose default is 200.
SPIN_LIMITS = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "1"}


def get_cpu_count() -> int:
    """Return the thread count of every pool: the job's CPU count, or OMP_NUM_THREADS if that is lower."""
    # Like OpenMP, use the first entry of a list and ignore an invalid value.
    match = re.match(r"\s*0*([1-9]\d{0,8})\s*(,|$)", os.environ.get("OMP_NUM_THREADS", ""))
    return min(_get_allocated_cpu_count(), int(match[1]) if match else sys.maxsize)


def get_loader_cpu_count() -> int:
    """Return the CPU count for the data loader of a GPU.

    OMP_NUM_THREADS=1 does not limit it: torchrun and nnU-Net set that value for each of many loader workers.
    """
    return cpu_count if (cpu_count := get_cpu_count()) > 1 else _get_allocated_cpu_count()


def get_memory_limit() -> int:
    """Return the bytes allowed by the host, the cgroup limits, the Slurm allocation and `divide_resources`."""
    # Slurm's unit is MiB, and 0 means the node's entire memory.
    slurm_cpu_count = int(os.environ.get("SLURM_CPUS_ON_NODE", _get_allocated_cpu_count()))
    slurm_limit = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * slurm_cpu_count
    )
    limits = [psutil.virtual_memory().total, slurm_limit * 2**20, int(os.environ.get(MEMORY_LIMIT_VARIABLE, 0))]
    return min(filter(None, limits + _read_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))))


def divide_resources(process_count: int) -> dict[str, str]:
    """Return the environment variables that limit a subprocess to 1 / `process_count` of the CPUs and memory."""
    return {
        CPU_COUNT_VARIABLE: str(max(get_loader_cpu_count() // process_count, 1)),
        MEMORY_LIMIT_VARIABLE: str(get_memory_limit() // process_count),
    }


def parse_device(device: str | None, *, allow_multiple: bool = False) -> list[int] | None:
    """Return the CUDA indices that `device` names: [] for "cpu" or "mps", and None for "cuda" or None."""
    if device in (None, "cuda"):
        return None
    if device == "cpu" or (device == "mps" and not allow_multiple):
        return []
    if not re.fullmatch(r"cuda:\d+(,(cuda:)?\d+)*" if allow_multiple else r"cuda:\d+", str(device)):
        gpu_syntax = "a list of GPUs such as cuda:0,2" if allow_multiple else "cuda:N"
        raise InputError(f"The device is {device!r}; expected cpu, cuda or {gpu_syntax}.")
    return list(dict.fromkeys(map(int, re.findall(r"\d+", str(device)))))


def keep_freed_memory(single_arena: bool = False) -> None:
    """Configure glibc to reuse large freed blocks instead of unmapping them, which avoids page faults in each step.

    The setting is process-wide and irreversible, so only entry points call this function. With `single_arena`, all
    threads share the freed blocks.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
        if single_arena:
            libc.mallopt(arena_max, 1)


def limit_spin_waiting() -> None:
    """Make a waiting OpenMP thread release its core soon, unless the user has set a wait policy.

    Beside a busy process, a spinning thread occupies the core that the thread it waits for needs. OpenMP reads the
    variables when torch is imported, so entry points call this function before that.
    """
    if not os.environ.keys() & {"OMP_WAIT_POLICY", *SPIN_LIMITS}:
        os.environ.update(SPIN_LIMITS)


def _get_allocated_cpu_count() -> int:
    """Return the CPU count allowed by the affinity, the cgroup quota, the Slurm allocation and `divide_resources`."""
    limits = [int(os.environ.get(name, 0)) for name in ("SLURM_CPUS_PER_TASK", CPU_COUNT_VARIABLE)]
    return min(filter(None, [joblib.cpu_count(), *limits]))


def _read_cgroup_limits(membership_path: Path, mount_path: Path) -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, for cgroup versions 1 and 2."""
    limits = []
    for line in membership_path.read_text().splitlines() if membership_path.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (mount_path / "memory", "memory.limit_in_bytes") if controllers else (mount_path, "memory.max")
        leaf = Path(group.lstrip("/"))
        for path in (root / directory / name for directory in (leaf, *leaf.parents)):
            if path.exists() and (value := path.read_text().strip()) != "max":
                limits.append(int(value))
    return limits
