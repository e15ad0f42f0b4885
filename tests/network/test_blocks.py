import pytest
import torch
from mambapy.mamba import MambaBlock, MambaConfig
from torch.nn import functional as F

from nnunet_mambaformer import NetworkSettings
from nnunet_mambaformer.network.lma import LMA
from nnunet_mambaformer.network.malr import MALR
from nnunet_mambaformer.network.vss import VSS


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("channels", "length"), [(48, 300), (21, 65)])
def test_vss_is_mambapys_block(channels, length):
    reference, module = MambaBlock(MambaConfig(d_model=channels, n_layers=1)), VSS(channels)
    module.load_state_dict(reference.state_dict())
    tokens, grad = torch.randn(2, 2, length, channels)
    actual, expected = module(tokens), reference(tokens)
    torch.testing.assert_close(actual, expected)
    actual.backward(grad)
    expected.backward(grad)
    for name, parameter in reference.named_parameters():
        tolerance = 1e-4 * parameter.grad.abs().max().item()
        torch.testing.assert_close(module.get_parameter(name).grad, parameter.grad, rtol=0, atol=tolerance, msg=name)


def test_vss_starts_as_mambapys_does():
    reference, module = MambaBlock(MambaConfig(d_model=384, n_layers=1)), VSS(384)
    for name, parameter in reference.named_parameters():
        quantiles = torch.tensor([0.1, 0.5, 0.9])
        expected = parameter.flatten().quantile(quantiles)
        actual = module.get_parameter(name).flatten().quantile(quantiles)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.15 * expected.abs().max().item(), msg=name)


@pytest.mark.parametrize(("over", "axis"), [("channels", 2), ("tokens", 1)])
def test_lma_is_equations_4_and_5(over, axis):
    lma, x = LMA(16, NetworkSettings(softmax_over=over)), torch.randn(2, 30, 16)
    scores = (lma.query(x) * lma.key(x).mean(dim=1, keepdim=True)).exp()
    torch.testing.assert_close(lma(x), scores / scores.mean(axis, keepdim=True) * lma.vss(lma.value(x)) + x)


def test_malr_is_equations_1_to_3():
    malr, x = MALR(16, NetworkSettings()), torch.randn(2, 16, 3, 4, 5)
    separable = F.conv3d(x, malr.depthwise.weight, padding=1, groups=16)
    separable = F.conv3d(separable, malr.pointwise.weight[..., None, None, None], malr.pointwise.bias)
    y = (separable + x).flatten(2).transpose(1, 2)
    z = malr.lma(malr.norm1(y)) + y
    w = malr.mlp(malr.norm2(z)) + z
    torch.testing.assert_close(malr(x), w.transpose(1, 2).reshape(x.shape))
