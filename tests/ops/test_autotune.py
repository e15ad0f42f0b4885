"""Measured dispatch, run on a CPU."""

import copy
import json
import time

import pytest
import torch

from nnunet_mambaformer import MambaFormer3D, NetworkSettings
from nnunet_mambaformer.ops import (
    BACKEND_VARIABLE,
    autotune,
    describe_kernel_choices,
    dispatch,
    get_kernel_choices,
    restore_kernel_choices,
    selective_scan,
    torch_backend,
)
from nnunet_mambaformer.ops.cpu import backend as numba_backend

X = torch.arange(1.0, 7.0).view(2, 3)


@pytest.fixture(autouse=True)
def empty_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "_choices", {})
    monkeypatch.setattr(autotune.platformdirs, "user_cache_path", lambda name: tmp_path)


@pytest.fixture
def measured_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "MEASURED_DEVICE_TYPES", ("cpu",))
    monkeypatch.delenv(BACKEND_VARIABLE, raising=False)
    monkeypatch.delitem(dispatch.VOLUME_MODULES, "triton")


def select(candidates, x=X):
    def run_reference():
        time.sleep(0.005)
        return [x, 2 * x]

    functions = {"torch": run_reference, **candidates}
    return autotune.select_candidate("example", [x], list(functions), lambda: lambda name: functions[name]())


def raise_error(error):
    raise error


def test_the_fastest_correct_candidate_is_selected_and_the_others_are_explained():
    candidates = {
        "wrong_gradient": lambda: [X, -2 * X],
        "nan": lambda: [X, X * torch.nan],
        "too_large": lambda: raise_error(RuntimeError("out of resource: shared memory\nmore")),
        "other_shape": lambda: raise_error(NotImplementedError),
        "correct": lambda: [X, 2 * X],
    }
    assert select(candidates) == "correct"
    (line,) = describe_kernel_choices("cpu")
    assert line.startswith("example float32 2x3: correct (torch ")
    assert "too_large rejected: RuntimeError: out of resource: shared memory" in line
    assert "wrong_gradient rejected" in line and "nan rejected" in line and "other_shape" not in line


def test_a_choice_is_cached_on_disk_by_shape_and_environment(monkeypatch, tmp_path):
    assert select({"fast": lambda: [X, 2 * X]}) == "fast"
    autotune._choices.clear()
    incorrect = {"fast": lambda: [X * 0, X * 0]}
    assert select(incorrect) == "fast"
    assert select(incorrect, X[:1]) == "torch"
    with monkeypatch.context() as patch:
        patch.setattr(autotune, "describe_environment", lambda device: "another GPU")
        assert select(incorrect) == "torch"
    for path in tmp_path.rglob("*.json"):
        path.write_text("{")
    autotune._choices.clear()
    assert select(incorrect) == "torch"


def test_a_compiler_failure_is_logged_once_and_not_cached(caplog):
    autotune.warn_once.cache_clear()
    candidates = {
        "fast": lambda: raise_error(RuntimeError("Failed to find C compiler")),
        "optional": lambda: raise_error(ModuleNotFoundError("optional")),
    }
    assert select(candidates) == select(candidates, X[:1]) == "torch"
    assert caplog.messages == ["Skipping a fast kernel on cpu: RuntimeError: Failed to find C compiler."]
    autotune._choices.clear()
    assert select({"fast": lambda: [X, 2 * X]}) == "fast"


def test_operators_run_if_only_the_measurement_exceeds_the_memory(measured_cpu, monkeypatch, tmp_path):
    def allocate_too_much(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert select({"torch": allocate_too_much, "fast": lambda: [X, 2 * X]}) == "torch"
    u, A = torch.rand(1, 5, 16), -torch.rand(16, 16)
    expected = selective_scan(u, u, A, u, u, backend="torch")
    monkeypatch.setattr(dispatch, "create_arguments", allocate_too_much)
    torch.testing.assert_close(selective_scan(u, u, A, u, u), expected, atol=1e-4, rtol=1e-4)
    assert describe_kernel_choices("cpu")[1].startswith("scan float32 1x5x16 16x16: numba (measurement rejected")
    assert not list(tmp_path.rglob("*.json"))


def test_restored_choices_override_the_cache_on_the_same_gpu_only(monkeypatch):
    select({"fast": lambda: [X, 2 * X]})
    saved = json.loads(json.dumps(get_kernel_choices()).replace('"selected": "fast"', '"selected": "torch"'))
    autotune._choices.clear()
    restore_kernel_choices(saved)
    assert select({"fast": lambda: [X, 2 * X]}) == "torch"
    monkeypatch.setattr(autotune, "describe_environment", lambda device: "another GPU")
    assert select({"fast": lambda: [X, 2 * X]}) == "fast"


def create_network_and_image():
    torch.manual_seed(0)
    settings = NetworkSettings(widths=(8, 8, 8, 8), depths=(1, 1, 1, 1), decoder_depth=1, stem_width=4, state_size=4)
    return MambaFormer3D(4, 3, settings, deep_supervision=True), torch.randn(2, 4, 18, 33, 20)


def test_a_measured_network_matches_float64_without_an_incorrect_backend(measured_cpu, monkeypatch):
    def scan_backward(*arguments):
        du, *others = torch_backend.scan_backward(*arguments)
        return du + (du.shape[1] > 99), *others  # Incorrect only in the first stage.

    monkeypatch.setattr(numba_backend, "scan_backward", scan_backward)
    network, image = create_network_and_image()
    exact = copy.deepcopy(network).double()
    random_state = torch.get_rng_state()
    sum(logits.sigmoid().mean() for logits in network(image)).backward()
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.setattr(dispatch, "MEASURED_DEVICE_TYPES", ())
    sum(logits.sigmoid().mean() for logits in exact(image.double())).backward()
    for (name, actual), expected in zip(network.named_parameters(), exact.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 1e-2 * expected.grad.norm(), name
    lines = describe_kernel_choices("cpu")
    assert len({line.split()[0] for line in lines}) == 8
    assert [line.split()[:3] for line in lines if "rejected" in line] == [
        ["scan_with_gradients", "float32", "2x225x16"]
    ]


def test_the_backend_variable_overrides_the_measurement(measured_cpu, monkeypatch):
    network, image = create_network_and_image()
    monkeypatch.setenv(BACKEND_VARIABLE, "torch")
    assert network(image)[0].isfinite().all()
    assert not describe_kernel_choices("cpu")
