"""The reporting of benchmarks/gpu_check.py. Its measurements take minutes, so they are not run here."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from nnunet_mambaformer.ops import torch_backend


@pytest.fixture(autouse=True)
def add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_a_crash_is_recorded_and_the_next_check_runs(tmp_path):
    gpu_check = import_module("gpu_check")
    report = gpu_check.Report(tmp_path / "results.json")
    assert report.run_check("crash", gpu_check.call_in_subprocess, "os:_exit", 1) is None
    assert report.run_check("next", gpu_check.call_in_subprocess, "math:sqrt", 9) == 3
    saved = json.loads(report.path.read_text())
    assert (list(saved["failed"]), saved["measured"]) == (["crash"], {"next": 3})


def test_a_target_needs_both_figures_to_be_met(tmp_path):
    report = import_module("gpu_check").Report(tmp_path / "results.json")
    report.judges_targets = True
    for actual, reference in ((1, 2), (1, 1.9), (1, None), (None, 2)):
        report.add_target("scan", actual, reference, min_ratio=2)
    assert [row["met"] for row in report.content["targets"]] == [True, False, None, None]
    assert report.format_targets().count("MISSED") == 1


def test_a_backend_that_is_wrong_only_on_long_sequences_fails(monkeypatch):
    from nnunet_mambaformer.ops.cpu import backend

    gpu_kernels = import_module("gpu_kernels")
    assert gpu_kernels.check_backend("numba", "cpu", [(64, 16)])["ms"]["64 x 16"] > 0
    monkeypatch.setattr(
        backend, "conv_forward", lambda x, *rest: torch_backend.conv_forward(x, *rest) + (x.shape[1] > 99)
    )
    with pytest.raises(ArithmeticError, match="convolution's output has error"):
        gpu_kernels.check_backend("numba", "cpu", [(64, 16)])
