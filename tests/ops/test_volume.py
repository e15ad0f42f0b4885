"""Each candidate of the volume operators against PyTorch's layers in float64, at seeded irregular sizes."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nnunet_mambaformer.ops import dispatch, layers, volume

CANDIDATES = ["torch-cpu", "folded-cpu"]
if os.environ.get("TRITON_INTERPRET") == "1":
    CANDIDATES = ["triton-cpu"]
elif torch.cuda.is_available():
    CANDIDATES += ["torch-cuda", "folded-cuda", "triton-cuda"]


@pytest.fixture(params=CANDIDATES)
def device(request, monkeypatch):
    """Force one candidate wherever it accepts the shape, and return its device."""
    name, device = request.param.split("-")
    monkeypatch.setattr(dispatch, "MEASURED_DEVICE_TYPES", (device,))
    monkeypatch.setattr(dispatch, "select_candidate", lambda *arguments: name)
    return device


def assert_matches_float64(function, reference, device, *arguments, half_count=1, dtype=torch.float32):
    """Compare the output and every gradient. The first `half_count` arguments are activations, of `dtype`."""
    arguments = [value.to(dtype) if index < half_count else value for index, value in enumerate(arguments)]
    inputs = [value.to(device, copy=True).requires_grad_() for value in arguments]
    exact_inputs = [value.double().requires_grad_() for value in arguments]
    actual, expected = function(*inputs), reference(*exact_inputs)
    assert "mambaformer" in actual.grad_fn.next_functions[0][0].name()
    assert actual.dtype == dtype and actual.movedim(1, -1).is_contiguous()
    grad = torch.randn(actual.shape).to(dtype)
    actual_values = actual, *torch.autograd.grad(actual, inputs, grad.to(device))
    expected_values = expected, *torch.autograd.grad(expected, exact_inputs, grad.double())
    tolerance = 1e-5 if (dtype, device) == (torch.float32, "cpu") else 3e-3  # A GPU multiplies float32 as TF32.
    for a, b in zip(actual_values, expected_values, strict=True):
        torch.testing.assert_close(a.double().cpu(), b, rtol=0, atol=tolerance * b.abs().max().item())


def create_norm(weight, bias):
    norm = nn.GroupNorm(len(weight), len(weight), affine=False)
    norm.__dict__.update(weight=weight, bias=bias)
    return norm


@pytest.mark.parametrize(
    ("input_channels", "output_channels", "shape", "dtype"),
    [
        (4, 16, (2, 3, 11, 14), torch.float16),
        (32, 16, (1, 2, 3, 8), torch.float32),
        (1, 16, (1, 66, 1, 3), torch.float32),
        (5, 20, (1, 1, 4, 1), torch.float32),
    ],
)
def test_dense_convolution(device, input_channels, output_channels, shape, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(shape[0], input_channels, *shape[1:]), torch.randn(output_channels, input_channels, 3, 3, 3)
    assert_matches_float64(layers.conv3d, lambda x, w: F.conv3d(x, w, padding=1), device, x, weight, dtype=dtype)


@pytest.mark.parametrize(("input_channels", "output_channels", "width"), [(4, 16, 8), (16, 3, 6), (32, 16, 5)])
def test_pointwise_convolution(device, input_channels, output_channels, width):
    torch.manual_seed(0)
    x, weight = torch.randn(2, input_channels, 3, 4, width), torch.randn(output_channels, input_channels)
    assert_matches_float64(
        layers.pointwise_conv3d, lambda x, w: F.conv3d(x, w[..., None, None, None]), device, x, weight
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 20, 7, 5, 9), torch.float32), ((1, 48, 1, 2, 1), torch.float16), ((3, 2, 2, 1, 3), torch.float32)],
)
def test_depthwise_convolution(device, shape, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(shape), torch.randn(shape[1], 1, 3, 3, 3)
    assert_matches_float64(
        layers.depthwise_conv3d, lambda x, w: F.conv3d(x, w, padding=1, groups=len(w)), device, x, weight, dtype=dtype
    )


@pytest.mark.parametrize(
    ("shape", "slope", "dtype"),
    [
        ((2, 16, 11, 13, 15), 0.01, torch.float32),
        ((3, 21, 2, 3, 5), 1.0, torch.float16),
        ((1, 3, 1, 4, 1), 0.2, torch.float32),
    ],
)
def test_instance_norm(device, shape, slope, dtype):
    torch.manual_seed(0)
    x, weight, bias = 300 * torch.randn(shape) + 900, torch.randn(shape[1]), torch.randn(shape[1])  # Squares overflow.
    assert_matches_float64(
        lambda x, residual, weight, bias: layers.instance_norm_(x, create_norm(weight, bias), slope, residual),
        lambda x, residual, weight, bias: F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias) + residual, slope),
        *(device, x, torch.randn(shape), weight, bias),
        half_count=2,
        dtype=dtype,
    )
    assert_matches_float64(
        lambda x, weight, bias: layers.instance_norm_(x, create_norm(weight, bias), slope),
        lambda x, weight, bias: F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), slope),
        *(device, x, weight, bias),
        dtype=dtype,
    )


def test_instance_norm_keeps_its_precision_with_a_large_mean(device):
    x = 1000 + torch.randn(1, 16, 10, 10, 10, generator=torch.Generator().manual_seed(0))
    actual = layers.instance_norm_(x.to(device), nn.GroupNorm(16, 16, device=device))
    torch.testing.assert_close(actual.cpu(), F.instance_norm(x.double()).float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_upsample_and_join(device, seed):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    stride, size = tuple(rng.choice([1, 2, 4]) for _ in range(3)), [rng.randint(1, 9) for _ in range(3)]
    channels = rng.choice([3, 16, 20])
    x = torch.randn(2, 8, *(-(-length // step) for length, step in zip(size, stride, strict=True)))

    def upsample(x, skip, weight, bias):
        conv = nn.ConvTranspose3d(8, channels, stride, stride)
        conv.__dict__.update(weight=weight, bias=bias)
        return layers.upsample_and_join(x, conv, skip)

    def reference(x, skip, weight, bias):
        return torch.cat([F.conv_transpose3d(x, weight, bias, stride)[..., : size[0], : size[1], : size[2]], skip], 1)

    arguments = x, torch.randn(2, channels, *size), torch.randn(8, channels, *stride), torch.randn(channels)
    assert_matches_float64(upsample, reference, device, *arguments)


def test_operators_match_their_fake_implementations(device):
    x, weight = torch.randn(2, 2, 1, 4, 4, device=device).half(), torch.randn(4, 4, 3, 3, 3, device=device)
    scale, statistics = torch.ones(4, device=device), torch.ones(2, 2, 4, device=device)
    for operator, arguments in (
        (volume.convolve, (x, weight)),
        (volume.compute_weight_gradient, (x, x, weight)),
        (volume.normalize, (x, x, scale, scale, 1e-5, 0.01)),
        (volume.compute_norm_gradients, (x, x, None, scale, statistics, 1.0, True)),
        (volume.join_patches, (x, x, (1, 1, 1))),
        (volume.split_patches, (x, (1, 1, 1))),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
