"""Extend nnU-Net's plans with one configuration per variant."""

import copy
from collections.abc import Mapping
from typing import Any

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.model.settings import BLOCK
from nnunet_mambaformer.study.options import Variant
from nnunet_mambaformer.utils.formatting import format_shape

BASE_CONFIGURATION = "3d_fullres"
# The values of nnU-Net's ExperimentPlanner.
_MIN_EDGE_LENGTH, _BASE_FEATURES, _MAX_FEATURES, _CONVOLUTIONS_PER_STAGE = 4, 32, 320, 2


def add_variant_configurations(plans: dict[str, Any], variants: Mapping[str, Variant]) -> dict[str, Any]:
    """Return a copy of `plans` in which each variant inherits from the base configuration."""
    configurations = dict(plans["configurations"])
    for name, variant in variants.items():
        configurations[name] = {"inherits_from": BASE_CONFIGURATION, BLOCK: variant.create_block()}
        if variant.batch_size:
            configurations[name]["batch_size"] = variant.batch_size
        if variant.patch:
            configurations[name] |= plan_patch_size(configurations[BASE_CONFIGURATION], variant.patch)
    return plans | {"configurations": configurations}


def plan_patch_size(configuration: dict[str, Any], patch_size: list[int]) -> dict[str, Any]:
    """Return the configuration entries for `patch_size`, with the U-Net that nnU-Net would plan for it."""
    _, strides, kernel_sizes, *_ = _compute_topology(configuration, patch_size)
    architecture = copy.deepcopy(configuration["architecture"])
    architecture["arch_kwargs"] |= {
        "n_stages": len(strides),
        "features_per_stage": [min(_BASE_FEATURES * 2**stage, _MAX_FEATURES) for stage in range(len(strides))],
        "kernel_sizes": [list(kernel_size) for kernel_size in kernel_sizes],
        "strides": [list(stride) for stride in strides],
        "n_conv_per_stage": [_CONVOLUTIONS_PER_STAGE] * len(strides),
        "n_conv_per_stage_decoder": [_CONVOLUTIONS_PER_STAGE] * (len(strides) - 1),
    }
    return {"patch_size": patch_size, "architecture": architecture}


def check_unet_patch_size(configuration: dict[str, Any], patch_size: list[int]) -> None:
    """Reject a patch size that nnU-Net's U-Net cannot downsample. This package's networks pad their input instead."""
    padded_size = [int(size) for size in _compute_topology(configuration, patch_size)[3]]
    if padded_size != patch_size:
        raise InputError(
            f"The patch size {format_shape(patch_size)} is not divisible by the total stride of nnU-Net's U-Net. "
            f"Pass --patch {','.join(map(str, padded_size))}."
        )


def _compute_topology(configuration: dict[str, Any], patch_size: list[int]) -> Any:
    return get_pool_and_conv_props(configuration["spacing"], patch_size, _MIN_EDGE_LENGTH, max_numpool=999)
