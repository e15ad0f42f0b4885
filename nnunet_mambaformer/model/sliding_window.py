"""Logits for a preprocessed volume: nnU-Net's Gaussian-weighted sliding window, a subset of its tiles, or one pass."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, Literal

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from torch import Tensor, nn

from nnunet_mambaformer.model.precision import get_inference_dtype
from nnunet_mambaformer.network.mambaformer import MambaFormer3D
from nnunet_mambaformer.ops.layers import limit_norm_statistics
from nnunet_mambaformer.resources import get_memory_limit

# The background around a training patch would shift the instance norms' statistics, so "one-pass" takes them from a
# centred patch. "few-tiles" and "auto" require a zero background. benchmarks/routes.py compares the routes.
Route = Literal["auto", "few-tiles", "tiles", "one-pass"]
Window = tuple[slice, ...]

TILE_STEP = 0.5  # Fraction of the patch size; nnU-Net's default.
# The largest ratio of a volume's voxels to the patch's at which one pass has measured as accurate as tiles.
MAX_ONE_PASS_RATIO = 1.8
# Logits of the first output and of the others that give background under both a softmax and sigmoids.
BACKGROUND_LOGITS = -20.0, -40.0
# In standard deviations. Spline resampling leaves small non-zero values outside the anatomy.
FOREGROUND_THRESHOLD = 0.01
WEIGHT_EPSILON = 1e-30  # Negligible beside the Gaussian weight of a tile's corner, 4e-11.


def choose_route(network: nn.Module, shape: Sequence[int], patch_size: Sequence[int], route: Route) -> Route:
    """Return the fastest route that `route` allows for the network and a volume of `shape` (D, H, W), else "tiles".

    "few-tiles" requires at most two tiles per axis, so that any two overlap. "one-pass" must fit in memory. "auto"
    tries both, but takes one pass only on a CPU, because a GPU measures its kernels again for each shape.
    """
    if route == "tiles" or not isinstance(network, MambaFormer3D):
        return "tiles"
    device, voxel_count = _get_device(network), math.prod(map(max, shape, patch_size))
    has_few_tiles = all(size <= (1 + TILE_STEP) * patch for size, patch in zip(shape, patch_size, strict=True))
    is_near_patch = has_few_tiles and voxel_count <= MAX_ONE_PASS_RATIO * math.prod(patch_size)
    prefers_one_pass = route == "one-pass" or (route == "auto" and is_near_patch and device.type == "cpu")
    if prefers_one_pass and voxel_count * _estimate_bytes_per_voxel(network) <= _get_memory_budget(device):
        return "one-pass"
    return "few-tiles" if has_few_tiles and route != "one-pass" else "tiles"


@torch.inference_mode()
def predict_logits(
    networks: Sequence[nn.Module],
    volume: Tensor,
    patch_size: Sequence[int],
    *,
    route: Route = "tiles",
    mirror_axes: Sequence[int] = (),
    float32: bool = False,
    keep_on_device: bool = False,
    on_network_output: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Map a preprocessed volume (C, D, H, W) to float32 logits (classes, D, H, W).

    The volume is uploaded once, and no tile synchronizes with the host. If the volume and its logits exceed the
    device's memory budget, they stay on the CPU and each tile is transferred.

    Args:
        networks: One network or an ensemble, whose logits are averaged. All are on one device, in eval mode, with deep
            supervision off, and not wrapped by DDP or `torch.compile`.
        volume: The input, on any device.
        patch_size: The training patch size. With two entries, the networks are 2D and run on each slice.
        route: The preferred route; see `choose_route`.
        mirror_axes: Patch axes, from 0, for test-time augmentation. Logits are averaged over all their flips.
        float32: Disable autocast.
        keep_on_device: Return the logits on the device that accumulated them, instead of on the CPU.
        on_network_output: Receives each network's logits for each tile, summed over flips. It must not keep them.
    """
    device = _get_device(networks[0])
    route = choose_route(networks[0], volume.shape[1:], patch_size, route)
    # The padded input and its copy; `_blend_tiles` checks again when it knows the class count.
    volume = volume.to(_choose_buffer_device(device, 2 * volume.numel()))
    # A volume smaller than the patch is padded on every route, as in training.
    padded, unpad = pad_nd_image(volume, patch_size, "constant", {"value": 0}, return_slicer=True)
    windows = [] if route == "one-pass" else _list_windows(padded.shape[1:], patch_size)
    if route == "few-tiles":
        windows = _select_covering_windows(windows, padded)

    def predict_volume(dtype: torch.dtype | None) -> Tensor:
        predict_tile = partial(_predict_tile, networks, mirror_axes, on_network_output)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            if route == "one-pass":
                with limit_norm_statistics(list(map(operator.truediv, patch_size, padded.shape[1:]))):
                    return predict_tile(padded)
            return _blend_tiles(predict_tile, padded, windows, patch_size)

    dtype = None if float32 else get_inference_dtype(device)
    logits = predict_volume(dtype)
    if dtype == torch.float16 and not logits.isfinite().all():  # Activations exceeded float16's maximum, 65,504.
        logits = predict_volume(None)
    logits = logits[(slice(None), *unpad[1:])]
    return logits if keep_on_device else logits.contiguous().cpu()


def _get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


def _estimate_bytes_per_voxel(network: MambaFormer3D) -> float:
    """Return an upper bound on the live float32 activations: at full resolution, in the first stage, and as logits."""
    heads = network.decoder.seg_layers
    (class_count, stem_width), (_, width) = (heads.get_parameter(f"{level}.weight").shape[:2] for level in (0, 1))
    return 4 * (8 * stem_width + 24 * width / math.prod(network.output_strides[1]) + 3 * class_count)


def _get_memory_budget(device: torch.device) -> int:
    """Return half of the job's or the GPU's available bytes. The rest is for weights, libraries and queued cases."""
    if device.type != "cuda":
        return get_memory_limit() // 2
    return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 2


def _choose_buffer_device(device: torch.device, value_count: int) -> torch.device:
    """Return `device` if `value_count` float32 values fit in its memory budget, else the CPU."""
    return device if 4 * value_count <= _get_memory_budget(device) else torch.device("cpu")


def _predict_tile(
    networks: Sequence[nn.Module],
    mirror_axes: Sequence[int],
    on_network_output: Callable[[Tensor], None] | None,
    tile: Tensor,
) -> Tensor:
    """Average the logits of one tile over networks and flips, in float32 on the networks' device."""
    batch = tile[None].to(_get_device(networks[0]))
    flips = [
        [axis + 2 for axis in axes]
        for axis_count in range(len(mirror_axes) + 1)
        for axes in itertools.combinations(mirror_axes, axis_count)
    ]

    def flip_axes(x: Tensor, dims: list[int]) -> Tensor:
        return x.flip(dims) if dims else x  # `flip` copies even when `dims` is empty.

    def sum_over_flips(network: nn.Module) -> Tensor:
        # `forward` bypasses the float16 overflow hook, which would synchronize with the host on each call.
        outputs = (flip_axes(network.forward(flip_axes(batch, dims)), dims).float() for dims in flips)
        total = reduce(Tensor.add_, outputs)[0]
        if on_network_output:
            on_network_output(total)
        return total

    return reduce(Tensor.add_, map(sum_over_flips, networks)).div_(len(networks) * len(flips))


def _list_windows(shape: Sequence[int], patch_size: Sequence[int]) -> list[Window]:
    """Return nnU-Net's tile positions. A 2D patch is placed on each slice."""
    from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window  # It imports SciPy.

    steps = compute_steps_for_sliding_window(shape[-len(patch_size) :], patch_size, TILE_STEP)
    spans = [[slice(start, start + size) for start in starts] for starts, size in zip(steps, patch_size, strict=True)]
    axes: list[Sequence[Any]] = [*map(range, shape[: -len(patch_size)]), *spans]
    return list(itertools.product(*axes))


def _select_covering_windows(windows: list[Window], volume: Tensor) -> list[Window]:
    """Return the smallest subset of up to eight `windows` that covers the foreground of `volume`."""
    # The windows' faces partition the volume into cells, each entirely inside or outside any window.
    cuts = [sorted({end for span in spans for end in (span.start, span.stop)}) for spans in zip(*windows, strict=True)]
    cells = list(itertools.product(*(itertools.starmap(slice, itertools.pairwise(ends)) for ends in cuts)))
    maxima = torch.stack([volume[:, *cell].abs().max() for cell in cells]).tolist()  # One transfer for all cells.
    foreground = [cell for cell, maximum in zip(cells, maxima, strict=True) if maximum > FOREGROUND_THRESHOLD]

    def contains_cell(window: Window, cell: Window) -> bool:
        return all(span.start <= part.start < span.stop for span, part in zip(window, cell, strict=True))

    def covers_foreground(subset: Sequence[Window]) -> bool:
        return all(any(contains_cell(window, cell) for window in subset) for cell in foreground)

    subsets = (subset for size in range(len(windows)) for subset in itertools.combinations(windows, size + 1))
    return list(next(subset for subset in subsets if covers_foreground(subset)))


@lru_cache(maxsize=2)
def _get_gaussian(patch_size: tuple[int, ...], device: torch.device) -> Tensor:
    from nnunetv2.inference.sliding_window_prediction import compute_gaussian

    return compute_gaussian(patch_size, dtype=torch.float32, device=torch.device("cpu")).to(device)


def _blend_tiles(
    predict_tile: Callable[[Tensor], Tensor], volume: Tensor, windows: list[Window], patch_size: Sequence[int]
) -> Tensor:
    """Compute nnU-Net's Gaussian-weighted mean in float32; its float16 sums underflow in the corners of a tile.

    A voxel outside all `windows` is background, like one that nnU-Net crops away.
    """
    shape = volume.shape[1:]
    tiles = ((window, predict_tile(volume[:, *window])) for window in windows)
    first_window, first_tile = next(tiles)
    class_count = len(first_tile)
    device = _choose_buffer_device(first_tile.device, (class_count + 1) * shape.numel())
    gaussian = _get_gaussian(tuple(patch_size), device)
    logits, weights = torch.empty(class_count, *shape, device=device), torch.full(shape, WEIGHT_EPSILON, device=device)
    logits[0].fill_(WEIGHT_EPSILON * BACKGROUND_LOGITS[0])
    logits[1:].fill_(WEIGHT_EPSILON * BACKGROUND_LOGITS[1])
    for window, tile in itertools.chain([(first_window, first_tile)], tiles):
        logits[:, *window].addcmul_(tile.to(device), gaussian)
        weights[window].add_(gaussian)
    return logits.div_(weights)
