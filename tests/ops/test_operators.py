"""The operators as PyTorch sees them: registration, compilation and refusals."""

import re

import pytest
import torch

from nnunet_mambaformer.ops import causal_conv1d, conv, scan, selective_scan
from nnunet_mambaformer.ops.self_check import CONV_ARGUMENTS, SCAN_ARGUMENTS, create_arguments
from tests.ops.reference import (
    compute_results,
    create_conv_inputs,
    create_scan_inputs,
    run_reference_conv,
    run_scan_loop,
)


def block(x, weight, bias, u, **scan_arguments):
    return selective_scan(u + causal_conv1d(x, weight, bias), **scan_arguments, delta_softplus=True)


@pytest.mark.parametrize("absent", [(), ("D", "z", "bias")])
def test_opcheck(absent):
    inputs = create_arguments(2, 70, 5, torch.device("cpu"))
    leaves = {name: None if name in absent else x.detach().requires_grad_() for name, x in inputs.items()}
    torch.library.opcheck(scan.scan_forward, (*map(leaves.get, SCAN_ARGUMENTS), True, None, True))
    torch.library.opcheck(conv.conv_forward, (*map(leaves.get, CONV_ARGUMENTS), None, True))


def test_backward_operators_match_their_fake_implementations(backend):
    inputs = create_arguments(2, 5, 8, torch.device(backend.device), torch.float16, state_size=2)
    arguments = [*map(inputs.get, SCAN_ARGUMENTS), True, backend.name]
    states = scan.scan_forward(*arguments, True)[1]
    checks = {
        "test_utils": ("test_schema", "test_faketensor")
    }  # No aliases; the types, shapes and strides of the fakes.
    torch.library.opcheck(scan.scan_backward, (inputs["grad"], states, *arguments), **checks)
    torch.library.opcheck(
        conv.conv_backward, (inputs["grad"], *map(inputs.get, CONV_ARGUMENTS), backend.name), **checks
    )


def test_compiles_to_one_graph_before_the_backend_is_selected(clear_dispatch_caches):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 130):
        arguments = create_scan_inputs(length) | create_conv_inputs(length, 5)
        torch.testing.assert_close(compute_results(compiled, arguments), compute_results(block, arguments))


def test_offsets_beyond_32_bits(backend):
    if backend.device == "cuda" and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("Needs 5 GB of free GPU memory")
    inputs = {
        name: x.to(backend.device)
        for name, x in (create_scan_inputs(3, 8, batch=1) | create_conv_inputs(3, batch=1)).items()
    }
    near = inputs["u"].half()
    far = near.new_empty_strided(near.shape, (8, 2**30, 1)).copy_(near)  # On a CPU, untouched pages take no memory.
    rest = [inputs[name] for name in ("delta", "A", "B", "C")]
    expected = (
        run_scan_loop(near.double(), *rest, delta_softplus=True),
        run_reference_conv(near.float(), inputs["weight"]),
    )
    actual = (
        selective_scan(far, *rest, delta_softplus=True, backend=backend.name),
        causal_conv1d(far, inputs["weight"], backend=backend.name),
    )
    torch.testing.assert_close(actual, tuple(x.half() for x in expected))


@pytest.mark.parametrize(
    ("name", "corrupt", "error", "message"),
    [
        ("u", lambda x: x[0], ValueError, "u has shape (9, 5); expected (batch, length, channels)"),
        ("u", lambda x: x[:, :0], ValueError, "expected no empty axis"),
        ("A", lambda x: x.T, ValueError, "A has shape (4, 5); expected (channels=5, state=4)"),
        ("C", lambda x: x.mT, ValueError, "C has shape (2, 4, 9); expected (batch=2, length=9, state=4)"),
        ("D", lambda x: x[:1], ValueError, "D has shape (1,); expected (channels=5)"),
        ("z", lambda x: x.long(), TypeError, "z has type torch.int64"),
        ("B", lambda x: x.to("meta"), ValueError, "B is on meta, but u is on cpu"),
    ],
)
def test_wrong_scan_arguments_are_named(name, corrupt, error, message):
    arguments = create_scan_inputs(9)
    with pytest.raises(error, match=re.escape(message)):
        selective_scan(**arguments | {name: corrupt(arguments[name])})


def test_conv1d_weight_layout_is_refused():
    with pytest.raises(ValueError, match=re.escape("weight has shape (8, 1, 4); expected (channels=8, width)")):
        causal_conv1d(torch.zeros(2, 9, 8), torch.zeros(8, 1, 4))
