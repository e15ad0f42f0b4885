"""Which backend runs, and what the user is told."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.ops import (
    BACKEND_VARIABLE,
    backend_status,
    chosen_backend,
    dispatch,
    selective_scan,
    torch_backend,
)
from nnunet_mambaformer.ops.layers import can_use_cpu_kernels
from tests.ops.reference import create_scan_inputs

pytestmark = pytest.mark.usefixtures("clear_dispatch_caches")


@pytest.fixture
def fake_numba_backend(monkeypatch):
    """A copy of the torch backend that replaces Numba's, for a test to modify."""
    module = SimpleNamespace(**vars(torch_backend))
    monkeypatch.setitem(sys.modules, dispatch.MODULES["numba"], module)
    return module


def test_numba_is_the_default_on_a_cpu(caplog):
    assert chosen_backend("cpu") == "numba"
    assert backend_status("cpu") == {"numba": None, "torch": None}
    assert not caplog.messages


def test_an_extension_that_fails_to_load_is_skipped_in_one_line(monkeypatch, tmp_path, caplog):
    (tmp_path / "broken_extension.py").write_text("raise ImportError('undefined symbol: _ZN3c10\\nand much more')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(dispatch.MODULES, "numba", "broken_extension")
    selective_scan(**create_scan_inputs(3))
    assert chosen_backend("cpu") == "torch"
    assert caplog.messages == ["Skipping the numba backend on cpu: ImportError: undefined symbol: _ZN3c10."]
    with pytest.raises(InputError, match=r"numba backend cannot run on cpu: .*undefined symbol"):
        selective_scan(**create_scan_inputs(3), backend="numba")


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_wrong_values_are_caught(fake_numba_backend, factor):
    fake_numba_backend.conv_forward = lambda *arguments: factor * torch_backend.conv_forward(*arguments)
    assert chosen_backend("cpu", gradients=False) == "torch"
    assert "the convolution's output differs" in backend_status("cpu")["numba"]


def test_a_wrong_gradient_rules_a_backend_out_of_training_only(fake_numba_backend):
    def scan_backward(*arguments):
        du, ddelta, dA, *rest = torch_backend.scan_backward(*arguments)
        return du, ddelta, -dA, *rest

    fake_numba_backend.scan_backward = scan_backward
    assert chosen_backend("cpu", gradients=False) == "numba"
    assert chosen_backend("cpu") == "torch"
    assert "the gradient of A differs" in backend_status("cpu")["numba"]


def test_prediction_never_runs_backward_kernels(fake_numba_backend, caplog):
    fake_numba_backend.scan_backward = fake_numba_backend.conv_backward = None
    with torch.no_grad():
        selective_scan(**{name: x.requires_grad_() for name, x in create_scan_inputs(3).items()})
        assert can_use_cpu_kernels(torch.zeros(1))
    assert not caplog.messages


def test_the_check_keeps_the_random_state_and_works_in_any_mode():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert chosen_backend("cpu") == "numba"
    assert torch.equal(torch.get_rng_state(), before)


def test_the_environment_forces_a_backend_unless_the_call_names_one(monkeypatch):
    monkeypatch.setenv(BACKEND_VARIABLE, "torch")
    assert (chosen_backend("cpu"), chosen_backend("cpu", "numba")) == ("torch", "numba")
    monkeypatch.setenv(BACKEND_VARIABLE, "mamba_ssm")
    with pytest.raises(InputError, match=f"no kernels for cpu tensors. Unset {BACKEND_VARIABLE}"):
        selective_scan(**create_scan_inputs(3))
    monkeypatch.setenv(BACKEND_VARIABLE, "cuda")
    with pytest.raises(InputError, match=f"{BACKEND_VARIABLE} is 'cuda'; expected one of numba"):
        selective_scan(**create_scan_inputs(3))


@pytest.mark.parametrize(
    ("unavailable", "chosen"), [((), "triton"), (("triton",), "mamba_ssm"), (("mamba_ssm", "triton"), "torch")]
)
def test_order_on_a_gpu(monkeypatch, caplog, unavailable, chosen):
    monkeypatch.setattr(
        dispatch, "_get_unavailable_reason", lambda name, *rest: "broken" if name in unavailable else None
    )
    assert chosen_backend("cuda:1") == chosen
    assert len(caplog.messages) == len(unavailable)


def test_float64_is_never_rounded_silently():
    arguments = {name: x.double() for name, x in create_scan_inputs(3).items()}
    assert torch.equal(selective_scan(**arguments), selective_scan(**arguments, backend="torch"))
    with pytest.raises(InputError, match="computes in float32"):
        selective_scan(**arguments, backend="numba")


def test_the_network_runs_when_numba_cannot_be_imported():
    script = (
        "import sys; sys.modules['numba'] = None; import torch; from nnunet_mambaformer import MambaFormer3D, ops; "
        "print(*MambaFormer3D()(torch.zeros(1, 4, 8, 8, 8)).shape, ops.chosen_backend('cpu'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1 3 8 8 8 torch"
