"""Every backend's scan against a float64 loop: values and all gradients."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_mambaformer.ops import selective_scan, torch_backend
from tests.ops.reference import (
    as_scattered,
    as_slice,
    assert_agrees,
    compute_results,
    create_scan_inputs,
    run_scan_loop,
)

TORCH = SimpleNamespace(name="torch", device="cpu")


def assert_scan_agrees(arguments, backend, delta_softplus=True, **options):
    assert_agrees(selective_scan, run_scan_loop, arguments, backend, delta_softplus=delta_softplus, **options)


@pytest.mark.parametrize(
    ("batch", "length", "channels", "state"),
    [(2, 1, 1, 1), (3, 63, 7, 16), (1, 64, 35, 3), (2, 65, 5, 16), (2, 4097, 3, 2), (1, 20, 2, 40)],
)
def test_shapes(backend, batch, length, channels, state):
    assert_scan_agrees(create_scan_inputs(length, channels, state, batch), backend)


@pytest.mark.parametrize("layout", [as_slice, as_scattered])
def test_strided_arguments(backend, layout):
    assert_scan_agrees(create_scan_inputs(70), backend, layout=layout)


@pytest.mark.parametrize(("absent", "softplus"), [(("D", "z", "delta_bias"), False), (("D", "delta_bias"), True)])
def test_optional_arguments(backend, absent, softplus):
    arguments = {name: x for name, x in create_scan_inputs(70).items() if name not in absent}
    assert_scan_agrees(arguments | {"delta": arguments["delta"].abs() / 10}, backend, softplus)


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(lambda noise: noise - 18, id="tiny"),
        pytest.param(lambda noise: 1000 * noise.exp(), id="huge"),
        pytest.param(lambda noise: 30 * noise, id="mixed"),
    ],
)
def test_extreme_steps(backend, steps):
    arguments = create_scan_inputs(130)
    del arguments["D"]  # The skip connection would hide what tiny steps add.
    assert_scan_agrees(arguments | {"delta": steps(arguments["delta"])}, backend)


def test_steps_that_underflow_give_zeros(backend):
    arguments = create_scan_inputs(130) | {"delta_bias": torch.full((5,), -1000.0)}
    del arguments["D"]
    for name, x in compute_results(
        selective_scan, arguments, backend.device, backend=backend.name, delta_softplus=True
    ).items():
        assert not x.any(), name


def test_saturated_gate(backend):
    arguments = create_scan_inputs(20)
    assert_scan_agrees(arguments | {"z": 100 * arguments["z"]}, backend)


@pytest.mark.parametrize(
    ("dtype", "names"), [(torch.bfloat16, "u delta B C z"), (torch.float16, "u delta B C z"), (torch.float16, "B D z")]
)
def test_half_precision_under_autocast(backend, dtype, names):
    arguments = {name: x.to(dtype) if name in names.split() else x for name, x in create_scan_inputs(70).items()}
    with torch.autocast(backend.device, dtype):
        assert_scan_agrees(arguments, backend)


def test_state_stays_in_float32(backend):
    # Each token adds 1/1024, which a bfloat16 state would round away from 1/4.
    ones = torch.ones(1, 1024, 1, dtype=torch.bfloat16, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        out = selective_scan(ones, ones / 1024, torch.zeros(1, 1, device=ones.device), ones, ones, backend=backend.name)
    assert out[0, -1, 0] == 1


def test_gradients_repeat_exactly(backend):
    if backend.name == "mamba_ssm":
        pytest.skip("mamba-ssm sums its gradients with atomics")
    options = {"device": backend.device, "backend": backend.name, "delta_softplus": True}
    first, second = (compute_results(selective_scan, create_scan_inputs(70), **options) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_sequence_of_many_chunks(backend):
    # More chunks than Triton's carry takes at once. Too long for the loop, against which the torch backend is tested.
    if backend.name == "mamba_ssm" and backend.device == "cpu":
        pytest.skip("The fake extension is the loop")
    assert_agrees(selective_scan, selective_scan, create_scan_inputs(8400, 2, 1, 1), backend, delta_softplus=True)


@pytest.mark.parametrize("length", [*range(1, 18), 128, 129, 300])
def test_float64_over_several_spans(monkeypatch, length):
    monkeypatch.setattr(torch_backend, "CPU_SPAN_ELEMENTS", 2 * 128 * 5 * 4)
    assert_scan_agrees({name: x.double() for name, x in create_scan_inputs(length, seed=length).items()}, TORCH)


def test_torch_backend_needs_few_operations_and_no_whole_state_tensor(monkeypatch):
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                sizes.append(result.numel())
            return result

    monkeypatch.setattr(torch_backend, "CPU_SPAN_ELEMENTS", torch_backend.GPU_SPAN_ELEMENTS)
    inputs = {name: x.to("meta") for name, x in create_scan_inputs(35840, 96, 16).items()}
    with Record():
        out, states = torch_backend.scan_forward(**inputs, delta_softplus=True)
        torch_backend.scan_backward(out, **inputs, delta_softplus=True, states=states)
    assert len(sizes) < 700
    assert max(sizes) < out.numel() * 16 / 3
