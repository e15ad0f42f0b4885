import os
import sys
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from nnunet_mambaformer.ops import BACKEND_VARIABLE, dispatch, interface
from tests.ops import fake_cuda_extensions

BACKENDS = ["numba-cpu", "torch-cpu", "mamba_ssm-cpu"]
if os.environ.get("TRITON_INTERPRET") == "1":  # Set by test_triton.py, since Triton reads it when it is imported.
    BACKENDS = ["triton-cpu"]
elif torch.cuda.is_available():
    optional = {"triton": "triton-cuda", "selective_scan_cuda": "mamba_ssm-cuda"}
    BACKENDS += ["torch-cuda", *(name for module, name in optional.items() if find_spec(module))]


@pytest.fixture
def clear_dispatch_caches(monkeypatch):
    """Clear the cached imports, self-checks and warnings for one test."""
    monkeypatch.delenv(BACKEND_VARIABLE, raising=False)
    for name in ("_load_backend", "_get_unavailable_reason", "_find_available_backend", "warn_once"):
        monkeypatch.setattr(dispatch, name, cache(getattr(dispatch, name).__wrapped__))


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Each backend that runs here, and the GPU's backends as far as a CPU can emulate them."""
    name, device = request.param.split("-")
    if name != "numba":
        monkeypatch.setitem(interface.SHORT_SEQUENCE_LENGTH, "cpu", interface.SHORT_SEQUENCE_LENGTH["cuda"])
    if request.param == "mamba_ssm-cpu":
        request.getfixturevalue("clear_dispatch_caches")
        monkeypatch.setitem(dispatch.FAST_BACKENDS, "cpu", (name,))
        monkeypatch.setattr(
            dispatch, "check_backend", lambda *arguments: None
        )  # Slow on loops, and these tests do more.
        for module, fake_module in fake_cuda_extensions.MODULES.items():
            monkeypatch.setitem(sys.modules, module, fake_module)
        sys.modules.pop(dispatch.MODULES[name], None)
        request.addfinalizer(lambda: sys.modules.pop(dispatch.MODULES[name], None))
    return SimpleNamespace(name=name, device=device)
