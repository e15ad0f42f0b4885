"""Tabulate the effect of each candidate threshold on one case, from its run-length masks and without distances."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_mambaformer.brats.postprocessing import compute_removal_volumes
from nnunet_mambaformer.evaluation.metrics import run_length
from nnunet_mambaformer.evaluation.metrics.region_metrics import RegionMask, compute_primary_metric
from nnunet_mambaformer.evaluation.rules import RULES

# A coarse grid limits overfitting to single cases. The challenge winners of 2021 and 2023 used 100 to 250. A sphere of
# 1,000 mm³ is 12 mm wide, and the validation cases may contain no lesion that shows the cost of a higher threshold.
CANDIDATE_THRESHOLDS_MM3 = np.array([0, 10, 25, 50, 100, 200, 300, 500, 750, 1000], float)
# A predicted component is a detection if it has this Dice with a reference lesion. A stray voxel on a lesion is not.
MIN_DETECTION_DICE = 0.1
# The smallest detection in a sample of cases overestimates the smallest in new cases, so a threshold keeps a margin.
MAX_DETECTION_VOLUME_FRACTION = 0.5
# Under all rules, detections are protected down to the smallest lesion that the metastasis rules score.
SMALL_LESION_MM3 = RULES["2023-met"].small_lesion_mm3


@dataclass(frozen=True)
class ThresholdEffects:
    """One case's results for each of `CANDIDATE_THRESHOLDS_MM3`, with the rule applied to one region at a time.

    Attributes:
        scores: The primary metric, (regions, candidates).
        max_thresholds: For each region, the highest threshold that is safe for its detections and the inner regions'.
        min_removal_volumes: The volume of each region's smallest removable component, or infinity.
        et_volumes: The remaining ET volume in mm³, (candidates,).
        empty_et_score: The primary metric of a prediction without ET.
    """

    scores: np.ndarray
    max_thresholds: np.ndarray
    min_removal_volumes: np.ndarray
    et_volumes: np.ndarray
    empty_et_score: float


def analyze_components(references: Mapping[str, RegionMask], predictions: Mapping[str, RegionMask]) -> ThresholdEffects:
    """Both mappings have the regions WT, TC and ET, in that order."""
    scores, max_thresholds, min_removal_volumes, et_volumes = [], [], [], []
    detection_runs: list[np.ndarray] = []
    for region in reversed(list(references)):
        reference, prediction = references[region], predictions[region]
        voxel_counts = run_length.count_voxels_by_id(prediction.runs, prediction.component_ids)
        run_volumes = compute_removal_volumes(voxel_counts, prediction.grid.spacing)[prediction.component_ids]
        min_removal_volumes.append(run_volumes.min(initial=np.inf))

        is_kept = run_volumes >= CANDIDATE_THRESHOLDS_MM3[:, None]
        # Candidates that keep the same number of runs keep the same runs.
        _, first_indices, mask_indices = np.unique(is_kept.sum(axis=1), return_index=True, return_inverse=True)
        masks = [prediction.select_runs(np.flatnonzero(is_kept[index])) for index in first_indices]
        scores.append(np.array([compute_primary_metric(reference, mask) for mask in masks])[mask_indices])
        if region == "ET":
            et_volumes = [masks[index].volume_mm3 for index in mask_indices]

        # Removing a component also removes the inner regions' components that it contains.
        detection_runs.append(prediction.runs[_find_detections(reference, prediction, voxel_counts)])
        indices = np.concatenate([run_length.find_overlapping_runs(prediction.runs, x)[0] for x in detection_runs])
        min_voxel_count = np.min(voxel_counts[prediction.component_ids[indices]].astype(float), initial=np.inf)
        max_thresholds.append(MAX_DETECTION_VOLUME_FRACTION * min_voxel_count * np.prod(prediction.grid.spacing))

    empty_et_score = compute_primary_metric(references["ET"], predictions["ET"].select_runs(np.arange(0)))
    return ThresholdEffects(
        scores=np.array(scores[::-1]),
        max_thresholds=np.array(max_thresholds[::-1]),
        min_removal_volumes=np.array(min_removal_volumes[::-1]),
        et_volumes=np.array(et_volumes),
        empty_et_score=empty_et_score,
    )


def _find_detections(reference: RegionMask, prediction: RegionMask, component_sizes: np.ndarray) -> np.ndarray:
    """Return whether each predicted run belongs to a component that is a detection."""
    lesion_sizes = run_length.count_voxels_by_id(reference.runs, reference.lesion_ids)
    i, j, lengths = run_length.intersect_runs(reference.runs, prediction.runs)
    component_count = max(len(component_sizes), 1)
    pair_ids = reference.lesion_ids[i] * component_count + prediction.component_ids[j]
    pairs, pair_indices = np.unique(pair_ids, return_inverse=True)
    lesions, components = np.divmod(pairs, component_count)
    dice = 2 * np.bincount(pair_indices, lengths) / (lesion_sizes[lesions] + component_sizes[components])
    is_lesion = lesion_sizes[lesions] * np.prod(reference.grid.spacing) > SMALL_LESION_MM3
    return np.isin(prediction.component_ids, components[is_lesion & (dice >= MIN_DETECTION_DICE)])
