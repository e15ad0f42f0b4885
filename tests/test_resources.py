import os
from unittest import mock

import pytest

from nnunet_mambaformer import resources


@pytest.fixture
def eight_cpus():
    """A host with eight CPUs and an empty environment."""
    with mock.patch("joblib.cpu_count", return_value=8), mock.patch.dict(os.environ, clear=True):
        yield


@pytest.mark.parametrize(
    ("value", "expected_counts"),
    [("3", (3, 3)), (" 4,2", (4, 4)), ("1", (1, 8)), *((value, (8, 8)) for value in ("64", "0", "-2", "2x", ""))],
)
def test_omp_num_threads_limits_the_cpu_count(eight_cpus, value, expected_counts):
    os.environ["OMP_NUM_THREADS"] = value
    assert (resources.get_cpu_count(), resources.get_loader_cpu_count()) == expected_counts


def test_omp_num_threads_is_divided_among_subprocesses_and_does_not_limit_memory(eight_cpus):
    os.environ.update(OMP_NUM_THREADS="4", SLURM_MEM_PER_CPU="10")
    assert resources.get_memory_limit() == 80 * 2**20
    os.environ.update(resources.divide_resources(2))
    assert resources.get_cpu_count() == 2


@pytest.mark.parametrize("variables", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "7"}])
def test_the_users_wait_policy_is_kept(eight_cpus, variables):
    os.environ.update(variables)
    expected = dict(os.environ)
    resources.limit_spin_waiting()
    assert os.environ == expected


def test_a_slurm_allocation_limits_cores_and_memory(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert (resources.get_cpu_count(), resources.get_memory_limit()) == (1, 300 * 2**20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    assert resources.get_memory_limit() == 512 * 2**20


def test_limits_of_a_cgroup_and_its_ancestors_are_found(tmp_path):
    files = {
        "job/memory.max": "1000",
        "job/step/memory.max": "max",
        "other/memory.max": "1",
        "memory/old/memory.limit_in_bytes": "2000",
        "membership": "0::/job/step\n4:memory:/old\n3:cpu,cpuacct:/other\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources._read_cgroup_limits(tmp_path / "membership", tmp_path) == [1000, 2000]


def test_divided_resources_limit_a_subprocess(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    for name, value in resources.divide_resources(1024).items():
        monkeypatch.setenv(name, value)
    assert (resources.get_cpu_count(), resources.get_memory_limit()) == (1, 2**19)
