"""The metrics of one region of one case, under any of the challenge's scoring rules."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_mambaformer.brats.postprocessing import compute_volume_mm3
from nnunet_mambaformer.evaluation.metrics import run_length
from nnunet_mambaformer.evaluation.metrics.distances import PointSet
from nnunet_mambaformer.evaluation.metrics.run_length import PaddedGrid
from nnunet_mambaformer.evaluation.metrics.surfaces import find_border_voxels, find_surface_elements
from nnunet_mambaformer.evaluation.rules import Rules


@dataclass(frozen=True, eq=False)
class RegionMask:
    """A run-length mask that caches its surface and lesions, since a reference is scored against every model."""

    runs: np.ndarray
    grid: PaddedGrid
    rules: Rules

    @cached_property
    def voxel_count(self) -> int:
        return run_length.count_voxels(self.runs)

    @property
    def volume_mm3(self) -> float:
        return compute_volume_mm3(self.voxel_count, self.grid.spacing)

    @cached_property
    def surface(self) -> tuple[PointSet, np.ndarray | None]:
        """The surface points, and their areas if `rules` weights distances by area."""
        if self.rules.lesion_wise:
            indices, areas = find_surface_elements(self.runs, self.grid)
            return PointSet(indices, self.grid), areas
        return PointSet(find_border_voxels(self.runs, self.grid), self.grid), None

    @cached_property
    def component_ids(self) -> np.ndarray:
        """The ID of each run's connected component."""
        return run_length.label_components(self.runs, self.grid)

    @cached_property
    def dilated(self) -> "RegionMask":
        """The mask whose connected components define the lesions."""
        runs = self.runs
        for _ in range(self.rules.dilation_count):
            runs = run_length.dilate_mask(runs, self.grid)
        return RegionMask(runs, self.grid, self.rules)

    @cached_property
    def lesion_ids(self) -> np.ndarray:
        """The ID of each run's lesion."""
        return self.dilated.component_ids[run_length.find_overlapping_runs(self.runs, self.dilated.runs)[1]]

    @cached_property
    def lesions(self) -> list["RegionMask"]:
        """One mask per lesion if there are several.

        A single lesion is omitted: it would be `self`, and that reference cycle would delay freeing the mask.
        """
        has_several = self.lesion_ids.any()
        return [self.select_runs(indices) for indices in _group_indices(self.lesion_ids)] if has_several else []

    def select_runs(self, indices: np.ndarray) -> "RegionMask":
        """Return the mask of the runs at the sorted `indices`. All runs give `self`, which keeps its cached surface."""
        return self if len(indices) == len(self.runs) else RegionMask(self.runs[indices], self.grid, self.rules)


def compute_metrics(reference: RegionMask, prediction: RegionMask, ignored_voxel_count: int = 0) -> dict[str, float]:
    """Compute each of `reference.rules.metrics`. `ignored_voxel_count` is subtracted from the true negatives."""
    true_positives = run_length.count_intersection(reference.runs, prediction.runs)
    negatives = math.prod(reference.grid.shape) - ignored_voxel_count - reference.voxel_count
    metrics = {
        "dice": _compute_dice(reference, prediction, true_positives),
        "sensitivity": true_positives / reference.voxel_count if reference.voxel_count else not prediction.voxel_count,
        "specificity": 1 - (prediction.voxel_count - true_positives) / max(negatives, 1),
        "hd95": _compute_hd95(reference, prediction),
    }
    if reference.rules.lesion_wise:
        metrics |= _compute_lesion_metrics(reference, prediction, metrics["hd95"])
    return {name: float(value) for name, value in metrics.items()}


def compute_primary_metric(reference: RegionMask, prediction: RegionMask) -> float:
    """Compute only the first of `reference.rules.compared_metrics`, which needs no distances."""
    if not reference.rules.lesion_wise:
        return _compute_dice(reference, prediction, run_length.count_intersection(reference.runs, prediction.runs))
    matches, false_positives, false_negatives = _match_lesions(reference, prediction)
    return _compute_lesion_dice(matches, false_positives + false_negatives)


def _compute_dice(reference: RegionMask, prediction: RegionMask, true_positives: int) -> float:
    total = reference.voxel_count + prediction.voxel_count
    return 2 * true_positives / total if total else 1.0


def _compute_hd95(reference: RegionMask, prediction: RegionMask) -> float:
    if not (reference.voxel_count and prediction.voxel_count):
        return reference.rules.penalty_mm if reference.voxel_count or prediction.voxel_count else 0.0
    (reference_points, reference_areas), (predicted_points, predicted_areas) = reference.surface, prediction.surface
    forward = reference_points.compute_distances(predicted_points)
    backward = predicted_points.compute_distances(reference_points)
    if reference_areas is None or predicted_areas is None:
        return float(np.percentile(np.concatenate((forward, backward)), 95))
    return max(_compute_weighted_p95(forward, reference_areas), _compute_weighted_p95(backward, predicted_areas))


def _compute_weighted_p95(distances: np.ndarray, areas: np.ndarray) -> float:
    """Return the 95th percentile of `distances`, weighted by `areas`."""
    tail_area = 0.05 * areas.sum()
    # An upper bound on the number of elements in the farthest 5% of the area. Only those need sorting.
    tail_count = min(int(tail_area / areas.min()) + 2, len(areas))
    tail = np.argpartition(distances, -tail_count)[-tail_count:]
    tail = tail[np.argsort(-distances[tail])]
    return float(distances[tail[np.searchsorted(np.cumsum(areas[tail]), tail_area, side="right")]])


def _match_lesions(
    reference: RegionMask, prediction: RegionMask
) -> tuple[list[tuple[RegionMask, RegionMask]], int, int]:
    """Return each detected lesion with its predicted components, then the false-positive and false-negative counts."""
    component_ids = prediction.component_ids
    component_count = int(component_ids.max(initial=-1)) + 1
    dilated_indices, predicted_indices = run_length.find_overlapping_runs(reference.dilated.runs, prediction.runs)
    matched_components = component_ids[predicted_indices]
    matched_lesions = reference.dilated.component_ids[dilated_indices]
    false_positives = component_count - int(np.count_nonzero(np.bincount(matched_components)))

    matches, false_negatives = [], 0
    for lesion_id, lesion in enumerate(reference.lesions or [reference]):
        if lesion.volume_mm3 <= reference.rules.small_lesion_mm3:
            continue
        is_matched = np.zeros(component_count, bool)
        is_matched[matched_components[matched_lesions == lesion_id]] = True
        if is_matched.any():
            matches.append((lesion, prediction.select_runs(np.flatnonzero(is_matched[component_ids]))))
        else:
            false_negatives += 1
    return matches, false_positives, false_negatives


def _compute_lesion_dice(matches: list[tuple[RegionMask, RegionMask]], penalty_count: int) -> float:
    dice_sum = sum(_compute_dice(a, b, run_length.count_intersection(a.runs, b.runs)) for a, b in matches)
    return dice_sum / lesion_count if (lesion_count := len(matches) + penalty_count) else 1.0


def _compute_lesion_metrics(reference: RegionMask, prediction: RegionMask, region_hd95: float) -> dict[str, float]:
    matches, false_positives, false_negatives = _match_lesions(reference, prediction)
    hd95_sum = sum(
        region_hd95 if lesion is reference and match is prediction else _compute_hd95(lesion, match)
        for lesion, match in matches
    )
    penalty_count = false_negatives + false_positives
    return {
        "lesion_dice": _compute_lesion_dice(matches, penalty_count),
        "lesion_hd95": (hd95_sum + penalty_count * reference.rules.penalty_mm) / max(len(matches) + penalty_count, 1),
        "lesion_tp": len(matches),
        "lesion_fp": false_positives,
        "lesion_fn": false_negatives,
    }


def _group_indices(ids: np.ndarray) -> list[np.ndarray]:
    """Return, for each ID from 0 to `ids.max()`, the sorted indices at which `ids` has that value."""
    return np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids)))[:-1]
