"""The Triton kernels without a GPU. Triton fixes its mode when it is imported, so each mode gets a process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
TEST_DIRECTORY = Path(__file__).parent


def run_python(*arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_backend_test_passes_in_the_interpreter():
    # pytest also fails if it selects nothing.
    run_python("-m", "pytest", TEST_DIRECTORY, "-q", "-k", "triton-cpu", "-p", "no:cacheprovider", TRITON_INTERPRET="1")


def test_kernels_compile_for_four_architectures_within_their_shared_memory():
    from tests.ops.compile_kernels import SHARED_MEMORY_BYTES

    targets = ["75:float16", "80:float32", "86:bfloat16", "90:bfloat16"]
    report = json.loads(run_python(TEST_DIRECTORY / "compile_kernels.py", *targets, TRITON_INTERPRET="0"))
    assert list(report) == targets
    for target, kernels in report.items():
        capability = int(target[:2])
        assert len({kernel["name"] for kernel in kernels}) == (15 if capability == 75 else 17)  # Without dense ones.
        for kernel in kernels:
            name = kernel["name"]
            assert kernel["shared_bytes"] <= SHARED_MEMORY_BYTES[capability], (target, kernel)
            assert kernel["atomics"] == 0, (target, kernel)
            if not name.startswith("dense") or capability == 90:
                assert kernel["spilled_bytes"] == 0, (target, kernel)
            if name.startswith(("pack", "summary", "output", "conv")) or "sweep" in name:
                # A thread holds all states of its channel, so only the sums over channels need shuffles.
                assert kernel["shuffles"] == (16 if "sweep" in name else 0), (target, kernel)
