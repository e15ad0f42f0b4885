import copy
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from torch import nn

from nnunet_mambaformer.model import sliding_window
from nnunet_mambaformer.model.sliding_window import choose_route
from nnunet_mambaformer.network.mambaformer import MambaFormer3D
from nnunet_mambaformer.network.settings import NetworkSettings
from tests.model.nnunet_reference import patch_nnunet_to_float32

predict_logits = partial(sliding_window.predict_logits, float32=True)  # As nnU-Net computes on a CPU.
CLASS_COUNT = 3


def build_convnet(dimensions, seed):
    """The norm makes each voxel depend on its whole tile, so a misplaced tile shows."""
    torch.manual_seed(seed)
    conv = {2: nn.Conv2d, 3: nn.Conv3d}[dimensions]
    return nn.Sequential(conv(2, 4, 3, padding=1), nn.GroupNorm(4, 4), nn.ReLU(), conv(4, CLASS_COUNT, 1)).eval()


@pytest.fixture(scope="module")
def mambaformer():
    torch.manual_seed(0)
    settings = NetworkSettings(widths=(8, 8, 8, 8), depths=(1, 1, 1, 1), decoder_depth=1, stem_width=4)
    return MambaFormer3D(2, CLASS_COUNT, settings).eval()


def predict_with_nnunet(networks, image, patch, mirror_axes):
    predictor = predict_from_raw_data.nnUNetPredictor(
        use_mirroring=bool(mirror_axes), device=torch.device("cpu"), allow_tqdm=False
    )
    predictor.configuration_manager = SimpleNamespace(patch_size=list(patch))
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=CLASS_COUNT)
    predictor.allowed_mirroring_axes = mirror_axes
    logits = []
    for predictor.network in networks:
        logits.append(predictor.predict_sliding_window_return_logits(image).float())
    return torch.stack(logits).mean(0)


@pytest.mark.parametrize(
    ("shape", "patch", "mirror_axes", "fold_count"),
    [
        ((21, 30, 17), (12, 16, 8), (), 1),
        ((7, 30, 8), (12, 16, 8), (), 2),  # Smaller than, larger than and equal to the patch.
        ((13, 9, 19), (8, 8, 8), (0, 1, 2), 2),
        ((13, 9, 19), (8, 8, 8), (1,), 1),
        ((3, 21, 11), (8, 16), (0, 1), 1),
    ],
)
@patch_nnunet_to_float32()
def test_tiles_equal_nnunet_at_every_voxel(shape, patch, mirror_axes, fold_count):
    networks = [build_convnet(len(patch), seed) for seed in range(fold_count)]
    image = torch.randn(2, *shape)
    actual = predict_logits(networks, image, patch, mirror_axes=mirror_axes)
    torch.testing.assert_close(actual, predict_with_nnunet(networks, image, patch, mirror_axes), atol=1e-5, rtol=1e-5)


def test_mambaformer_tiles_differ_from_unchanged_nnunet_by_its_float16_alone(mambaformer):
    image = torch.randn(2, 40, 32, 44)
    actual = predict_logits([mambaformer], image, (32, 32, 32), route="tiles")
    # Towards the volume's corners nnU-Net's weights are subnormal in float16.
    inner = (slice(None), *[slice(5, -5)] * 3)
    expected = predict_with_nnunet([mambaformer], image, (32, 32, 32), ())
    torch.testing.assert_close(actual[inner], expected[inner], atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("width", [8, 16], ids=["torch", "numba"])
def test_one_pass_is_the_network_with_the_norm_statistics_of_the_central_patch(width):
    torch.manual_seed(0)
    settings = NetworkSettings(widths=(width,) * 4, depths=(1, 1, 1, 1), decoder_depth=1, stem_width=width)
    network, image = MambaFormer3D(2, CLASS_COUNT, settings).eval(), torch.randn(2, 64, 32, 128)
    image[..., :20] = 0
    reference = copy.deepcopy(network).double()

    def normalize_by_central_patch(norm, inputs, output):
        (x,), (depth, _, length) = inputs, inputs[0].shape[2:]
        patch = x[:, :, depth // 4 : -depth // 4, :, length // 4 : -length // 4]
        variance, mean = torch.var_mean(patch, (2, 3, 4), correction=0, keepdim=True)
        return (x - mean) / (variance + norm.eps).sqrt() * norm.weight.view(-1, 1, 1, 1) + norm.bias.view(-1, 1, 1, 1)

    for norm, reference_norm in zip(network.modules(), reference.modules(), strict=True):
        if isinstance(norm, nn.GroupNorm):
            for name in ("weight", "bias"):
                getattr(reference_norm, name).data.copy_(getattr(norm, name).data.uniform_(0.5, 1.5))
            reference_norm.register_forward_hook(normalize_by_central_patch)
    with torch.no_grad():
        batch = image[None].double()
        expected = (reference(batch) + reference(batch.flip(4)).flip(4))[0].float() / 2
        before = network(image[None])
        actual = predict_logits([network], image, (32, 32, 64), route="one-pass", mirror_axes=[2])
        assert torch.equal(network(image[None]), before)  # The window does not outlast the call.
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_auto_is_one_pass_only_on_a_cpu_and_near_the_patch_size(mambaformer, monkeypatch):
    brain, patch = (146, 175, 146), (128, 160, 112)
    monkeypatch.setattr(sliding_window, "get_memory_limit", lambda: 8 * 2**30)
    assert choose_route(mambaformer, brain, patch, "auto") == "one-pass"
    assert choose_route(mambaformer, (170, 200, 150), patch, "auto") == "few-tiles"
    assert choose_route(mambaformer, (128, 160, 170), patch, "auto") == "tiles"
    assert choose_route(mambaformer, brain, (64, 64, 64), "auto") == "tiles"
    assert choose_route(build_convnet(3, 0), brain, patch, "auto") == "tiles"
    with monkeypatch.context() as context:
        context.setattr(sliding_window, "_get_device", lambda network: torch.device("cuda"))
        assert choose_route(mambaformer, brain, patch, "auto") == "few-tiles"
    monkeypatch.setattr(sliding_window, "get_memory_limit", lambda: 2**29)
    assert choose_route(mambaformer, brain, patch, "auto") == "few-tiles"


@pytest.mark.parametrize("is_gpu_path", [False, True])
def test_one_pass_in_mixed_precision_or_on_the_gpu_operators_matches_float32(mambaformer, monkeypatch, is_gpu_path):
    image = torch.randn(2, 37, 33, 41) * torch.linspace(-1, 1, 41) ** 2
    expected = predict_logits([mambaformer], image, (32, 32, 24), route="one-pass")
    monkeypatch.setattr(sliding_window, "get_inference_dtype", lambda device: torch.bfloat16)
    if is_gpu_path:
        monkeypatch.setattr("nnunet_mambaformer.ops.dispatch.MEASURED_DEVICE_TYPES", ("cpu",))
        monkeypatch.setenv("MAMBAFORMER_BACKEND", "torch")
    actual = sliding_window.predict_logits([mambaformer], image, (32, 32, 24), route="one-pass")
    assert 0 < (actual - expected).norm() < 0.03 * expected.norm()


def test_routes_agree_on_a_volume_within_one_patch(mambaformer):
    image = torch.randn(2, 20, 32, 27)
    one_pass, tiles = (predict_logits([mambaformer], image, (32, 32, 32), route=r) for r in ("one-pass", "tiles"))
    assert one_pass.shape == (CLASS_COUNT, 20, 32, 27)
    torch.testing.assert_close(one_pass, tiles)


def test_few_tiles_are_for_mambaformer_on_a_volume_little_larger_than_the_patch(mambaformer):
    patch = (128, 160, 112)
    assert choose_route(mambaformer, (150, 188, 168), patch, "few-tiles") == "few-tiles"
    assert choose_route(mambaformer, (150, 188, 169), patch, "few-tiles") == "tiles"
    assert choose_route(build_convnet(3, 0), (150, 188, 168), patch, "few-tiles") == "tiles"
    assert choose_route(mambaformer, (140, 172, 138), (64, 64, 64), "one-pass") == "one-pass"


def test_a_ball_takes_two_tiles_and_the_rest_of_its_box_is_background(mambaformer):
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 36)] * 3, indexing="ij"))
    image = torch.randn(2, 36, 36, 36) * (grid.norm(dim=0) < 1.01)
    logits = predict_logits([mambaformer], image, (32, 32, 32), route="few-tiles")
    with torch.no_grad():
        low, high = (mambaformer(image[None, :, *[span] * 3])[0] for span in (slice(32), slice(4, 36)))
    torch.testing.assert_close(logits[:, :4, :32, :32], low[:, :4])
    torch.testing.assert_close(logits[:, 32:, 4:, 4:], high[:, 28:])
    outside = logits[:, :4, 32:]
    assert outside.sigmoid().max() < 1e-6 and outside.softmax(0)[0].min() > 1 - 1e-6


def test_resampling_a_ball_adds_no_tile():
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 80)] * 3, indexing="ij"))
    ball = torch.randn(2, 80, 80, 80, generator=torch.Generator().manual_seed(0)) * (grid.norm(dim=0) < 1)
    resampled = torch.as_tensor(resample_data_or_seg_to_shape(ball.numpy(), (70, 70, 70), (1, 1, 1), (8 / 7,) * 3))
    assert resampled[:, :6, :6, 30:40].any()  # Outside the ball, and yet not zero.
    assert (
        len(
            sliding_window._select_covering_windows(sliding_window._list_windows((70, 70, 70), (64, 64, 64)), resampled)
        )
        == 2
    )


def test_few_tiles_are_all_tiles_where_nothing_is_empty(mambaformer):
    image = torch.randn(2, 36, 32, 41)
    few_tiles, all_tiles = (predict_logits([mambaformer], image, (32, 32, 32), route=r) for r in ("few-tiles", "tiles"))
    assert torch.equal(few_tiles, all_tiles)


@pytest.mark.parametrize("seed", range(20))
def test_few_tiles_cover_every_non_zero_voxel_and_no_fewer_would(seed):
    generator = torch.Generator().manual_seed(seed)
    shape = torch.randint(8, 13, (3,), generator=generator).tolist()
    image = (torch.rand(2, *shape, generator=generator) < 0.001 * seed) * -1.0
    windows = sliding_window._list_windows(shape, (8, 8, 8))

    def misses_foreground(subset):
        rest = image.clone()
        for window in subset:
            rest[:, *window] = 0
        return rest.any()

    chosen = sliding_window._select_covering_windows(windows, image)
    assert chosen and not misses_foreground(chosen)
    assert len(chosen) == 1 or all(map(misses_foreground, itertools.combinations(windows, len(chosen) - 1)))


def test_one_pass_needs_memory_and_a_network_of_any_size(mambaformer, monkeypatch):
    brain, patch = (140, 172, 138), (128, 160, 112)
    monkeypatch.setattr(sliding_window, "get_memory_limit", lambda: 8 * 2**30)
    assert choose_route(mambaformer, brain, patch, "one-pass") == "one-pass"
    assert choose_route(mambaformer, brain, patch, "tiles") == "tiles"
    assert choose_route(build_convnet(3, 0), brain, patch, "one-pass") == "tiles"
    assert choose_route(mambaformer, (512, 512, 512), patch, "one-pass") == "tiles"
    monkeypatch.setattr(sliding_window, "get_memory_limit", lambda: 2**29)
    assert choose_route(mambaformer, brain, patch, "one-pass") == "tiles"


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_predicts_in_bfloat16_only_if_it_has_it(mambaformer, monkeypatch, has_bf16):
    monkeypatch.setattr("nnunet_mambaformer.model.precision.get_host_cpu_features", lambda: {"avx512bf16": has_bf16})
    image = torch.randn(2, 37, 33, 41)
    actual, exact = (
        predict([mambaformer], image, (32, 32, 32)) for predict in (sliding_window.predict_logits, predict_logits)
    )
    assert actual.dtype == torch.float32
    assert torch.equal(actual, exact) != has_bf16
    assert (actual - exact).norm() < 0.03 * exact.norm()


def test_a_float16_overflow_is_retried_in_float32(monkeypatch):
    monkeypatch.setattr(sliding_window, "get_inference_dtype", lambda device: torch.float16)
    networks, image = [build_convnet(3, 0)], torch.randn(2, 9, 8, 8) * 1e6
    actual = sliding_window.predict_logits(networks, image, (8, 8, 8))
    assert torch.equal(actual, predict_logits(networks, image, (8, 8, 8)))
