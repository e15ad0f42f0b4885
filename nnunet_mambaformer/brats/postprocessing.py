"""The postprocessing of a BraTS prediction: the small-component rule for each region, then the small-ET rule.

Each rule moves voxels to the class that surrounds their region, so the regions stay nested and no outer region changes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cc3d
import numpy as np

from nnunet_mambaformer.brats.editions import Numbering
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import find_bounding_box
from nnunet_mambaformer.utils.filesystem import read_json, write_json
from nnunet_mambaformer.utils.format_version import check_format_version

PLANS_KEY = "mambaformer_postprocessing"
FORMAT_VERSION = 2  # Version 1 has no "component_rules".
VOLUME_DECIMAL_COUNT = 6  # The rounding error in an oblique grid's spacing must not move a volume across a threshold.


def compute_volume_mm3(voxel_count: int | np.integer, spacing: Sequence[float]) -> float:
    return round(int(voxel_count) * math.prod(spacing), VOLUME_DECIMAL_COUNT)


def compute_removal_volumes(voxel_counts: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the volume in mm³ that a threshold must exceed to remove each component: infinity for the largest."""
    volumes = np.round(voxel_counts * math.prod(spacing), VOLUME_DECIMAL_COUNT)
    return np.where(voxel_counts == voxel_counts.max(initial=0), np.inf, volumes)


@dataclass(frozen=True)
class SmallComponentRule:
    """Relabels each 26-connected component of a region below `threshold_mm3`, except the region's largest."""

    region: str
    threshold_mm3: float
    region_labels: tuple[int, ...]
    replacement_label: int

    def apply_in_place(self, labels: np.ndarray, spacing: Sequence[float]) -> None:
        mask = np.zeros_like(labels, bool)
        for value in self.region_labels:  # np.isin is several times slower.
            mask |= labels == value
        if (box := find_bounding_box(mask)) is None:
            return
        mask, labels = np.ascontiguousarray(mask[box]), labels[box]
        indices = np.flatnonzero(mask)
        # cc3d 4.1's algorithm for boolean arrays raises RuntimeError for some thin shapes.
        component_ids = cc3d.connected_components(mask.view(np.uint8), connectivity=26).ravel()[indices]
        is_removed = compute_removal_volumes(np.bincount(component_ids), spacing) < self.threshold_mm3
        labels[np.unravel_index(indices[is_removed[component_ids]], mask.shape)] = self.replacement_label


@dataclass(frozen=True)
class SmallETRule:
    """Relabels all ET as NCR if its total volume is below `threshold_mm3`.

    A few ET voxels in a case without ET make its ET Dice 0.
    """

    threshold_mm3: float
    enhancing_label: int = 3
    necrotic_label: int = 1

    def apply_in_place(self, labels: np.ndarray, spacing: Sequence[float]) -> None:
        is_enhancing = labels == self.enhancing_label
        if compute_volume_mm3(np.count_nonzero(is_enhancing), spacing) < self.threshold_mm3:
            labels[is_enhancing] = self.necrotic_label


@dataclass(frozen=True)
class Postprocessing:
    """A model's rules, with label values in that model's numbering. `component_rules` starts with the outer region."""

    small_et_rule: SmallETRule
    component_rules: tuple[SmallComponentRule, ...] = ()

    @classmethod
    def from_thresholds(
        cls, numbering: Numbering, component_thresholds_mm3: Mapping[str, float], et_threshold_mm3: float = 0
    ) -> "Postprocessing":
        """Create the rules. `component_thresholds_mm3` is indexed by region, and a missing region gets 0."""
        replacement_labels = {"WT": 0, "TC": numbering.ed, "ET": numbering.ncr}
        component_rules = tuple(
            SmallComponentRule(region, component_thresholds_mm3.get(region, 0), numbering.regions[region], label)
            for region, label in replacement_labels.items()
        )
        return cls(SmallETRule(et_threshold_mm3, numbering.et, numbering.ncr), component_rules)

    @classmethod
    def from_plans(cls, plans: Mapping[str, Any]) -> "Postprocessing | None":
        """Return the rules in a model's plans, or None if none have been saved since its training."""
        if (entry := plans.get(PLANS_KEY)) is None:
            return None
        try:
            check_format_version(entry["version"], FORMAT_VERSION, f'"{PLANS_KEY}" in the model\'s plans')
            component_rules = tuple(
                SmallComponentRule(
                    str(rule["region"]),
                    float(rule["threshold_mm3"]),
                    tuple(map(_parse_label, rule["region_labels"])),
                    _parse_label(rule["replacement_label"]),
                )
                for rule in entry.get("component_rules", ())
            )
            et_labels = map(_parse_label, (entry["enhancing_label"], entry["necrotic_label"]))
            return cls(SmallETRule(float(entry["threshold_mm3"]), *et_labels), component_rules)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f'"{PLANS_KEY}" in the model\'s plans is damaged: found {entry!r}. Select the thresholds again with '
                "`mambaformer evaluate --save-threshold`."
            ) from error

    def save(self, results_directory: Path) -> None:
        """Store the rules in the directory's plans.json. Training rewrites that file, which removes them."""
        path = results_directory / "plans.json"
        entry = {"version": FORMAT_VERSION, **asdict(self.small_et_rule)}
        entry["component_rules"] = [asdict(rule) for rule in self.component_rules]
        write_json(path, read_json(path) | {PLANS_KEY: entry})

    def apply(self, labels: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """Return the postprocessed labels for voxels of `spacing` mm. `labels` is not modified."""
        rules: list[SmallComponentRule | SmallETRule] = [*self.component_rules, self.small_et_rule]
        rules = [rule for rule in rules if rule.threshold_mm3]
        if not rules or (box := find_bounding_box(labels)) is None:
            return labels
        result = labels.copy(order="K")
        foreground = result[box]
        for rule in rules:
            rule.apply_in_place(foreground, spacing)
        return result

    def describe(self) -> str:
        """Describe the rules whose threshold is not 0."""
        parts = []
        if limits := [f"{r.threshold_mm3:g} mm³ ({r.region})" for r in self.component_rules if r.threshold_mm3]:
            parts.append(f"components under {', '.join(limits)} are removed")
        if self.small_et_rule.threshold_mm3:
            parts.append(f"ET under {self.small_et_rule.threshold_mm3:g} mm³ becomes NCR")
        return "; ".join(parts) or "none"


def _parse_label(value: Any) -> int:
    """Return `value` as an integer. Raise OverflowError if a label map of uint8 cannot hold it."""
    return int(np.uint8(int(value)))
