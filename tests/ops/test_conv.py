"""Every backend's causal convolution against PyTorch's `conv1d` in float64."""

import pytest
import torch

from nnunet_mambaformer.ops import causal_conv1d
from tests.ops.reference import as_scattered, as_slice, assert_agrees, create_conv_inputs, run_reference_conv


@pytest.mark.parametrize(
    ("length", "channels", "width"),
    [(1, 8, 4), (2, 1, 4), (63, 35, 3), (64, 8, 1), (65, 16, 2), (4097, 8, 4), (20, 8, 7)],
)
def test_shapes(backend, length, channels, width):
    assert_agrees(causal_conv1d, run_reference_conv, create_conv_inputs(length, channels, width), backend)


@pytest.mark.parametrize("layout", [as_slice, as_scattered, lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :]])
def test_strided_arguments(backend, layout):
    assert_agrees(causal_conv1d, run_reference_conv, create_conv_inputs(21), backend, layout)


def test_large_inputs_and_no_bias(backend):
    inputs = create_conv_inputs(21)
    assert_agrees(causal_conv1d, run_reference_conv, {"x": 100 * inputs["x"], "weight": inputs["weight"]}, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_under_autocast(backend, dtype):
    inputs = create_conv_inputs(21)
    with torch.autocast(backend.device, dtype):
        assert_agrees(causal_conv1d, run_reference_conv, inputs | {"x": inputs["x"].to(dtype)}, backend)
