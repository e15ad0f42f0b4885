"""Select the thresholds of the postprocessing by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_mambaformer.brats.postprocessing import Postprocessing
from nnunet_mambaformer.evaluation.component_analysis import CANDIDATE_THRESHOLDS_MM3, ThresholdEffects
from nnunet_mambaformer.evaluation.input_matching import LabelSet

GAIN_DECIMAL_COUNT = 10  # Floating-point error must not break a tie.


@dataclass(frozen=True)
class ThresholdSearchResult:
    """The postprocessing of one model.

    Attributes:
        rules: The rules for new cases, selected on all cases.
        fold_rules: Each fold's rules, selected on the other folds. Empty for a single fold.
        case_rules: The rules that each case is scored with: its fold's or, in a single fold, those selected on the
            other patients. Empty for a single patient.
        relabelled_case_count: The number of cases that their rules change.
    """

    model: LabelSet
    rules: Postprocessing
    fold_rules: dict[int, Postprocessing]
    case_rules: dict[str, Postprocessing]
    relabelled_case_count: int = 0


def supports_threshold_search(model: LabelSet) -> bool:
    """Return whether `model` is a results directory with BraTS labels that include the necrotic core."""
    return bool(model.case_folds and model.schema.numbering and model.schema.numbering.ncr)


def select_candidate(gains: np.ndarray) -> np.ndarray:
    """Return the index of the lowest candidate with the maximum total gain. `gains` is (cases, …, candidates)."""
    return gains.sum(axis=0).round(GAIN_DECIMAL_COUNT).argmax(axis=-1)


def search_thresholds(
    model: LabelSet, cases: Sequence[str], patients: Mapping[str, str], effects: Sequence[ThresholdEffects]
) -> ThresholdSearchResult:
    """Select the rules for new cases, and for each of `cases` on other cases. `effects` has one entry per case."""
    numbering = model.schema.numbering
    assert numbering
    scores = np.array([case.scores for case in effects])  # (cases, regions, candidates)
    # No gain in other cases compensates for a deleted detection. The first candidate, 0, is always allowed.
    is_allowed = np.array([case.max_thresholds for case in effects])[..., None] >= CANDIDATE_THRESHOLDS_MM3
    gains = np.where(is_allowed, scores - scores[..., :1], -np.inf)
    et_volumes = np.array([case.et_volumes for case in effects])
    et_gains = np.array([[case.empty_et_score] for case in effects]) - scores[:, -1]

    def select_rules(case_mask: np.ndarray) -> Postprocessing:
        indices = select_candidate(gains[case_mask])
        is_relabelled = et_volumes[case_mask, indices[-1], None] < CANDIDATE_THRESHOLDS_MM3
        et_index = select_candidate(is_relabelled * et_gains[case_mask, indices[-1], None])
        thresholds = dict(zip(numbering.regions, CANDIDATE_THRESHOLDS_MM3[indices].tolist(), strict=True))
        return Postprocessing.from_thresholds(numbering, thresholds, float(CANDIDATE_THRESHOLDS_MM3[et_index]))

    folds = np.array([model.case_folds[case] for case in cases])
    has_several_folds = len(set(folds)) > 1
    groups = folds if has_several_folds else np.array([patients[case] for case in cases])
    rules_by_group = {group: select_rules(groups != group) for group in np.unique(groups).tolist()}
    case_rules = {case: rules_by_group[group] for case, group in zip(cases, groups.tolist(), strict=True)}
    return ThresholdSearchResult(
        model,
        select_rules(np.ones(len(cases), bool)),
        rules_by_group if has_several_folds else {},
        case_rules if len(rules_by_group) > 1 else {},
    )


def changes_case(rules: Postprocessing, effects: ThresholdEffects) -> bool:
    """Return whether `rules` relabel any voxel of the case that `effects` describes."""
    removes_component = effects.min_removal_volumes < [rule.threshold_mm3 for rule in rules.component_rules]
    return bool(removes_component.any() or 0 < effects.et_volumes[0] < rules.small_et_rule.threshold_mm3)
