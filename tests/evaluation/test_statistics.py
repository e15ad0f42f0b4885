from itertools import product

import numpy as np
import pytest
from scipy import stats

from nnunet_mambaformer.evaluation import statistics
from nnunet_mambaformer.evaluation.rules import RULES
from nnunet_mambaformer.evaluation.statistics import ModelScores


def test_the_interval_agrees_with_scipys_bootstrap():
    values = np.random.default_rng(0).beta(5, 1, (60, 2))
    expected = stats.bootstrap((values,), np.mean, method="percentile", random_state=1).confidence_interval
    np.testing.assert_allclose(statistics.compute_bootstrap_interval(values, np.arange(60)), expected, atol=0.002)


def test_repeated_scans_of_a_patient_do_not_narrow_the_interval():
    values, patients = np.random.default_rng(0).normal(0.3, 1, (12, 1)), np.arange(12)
    repeated, repeated_patients = values.repeat(4, axis=0), patients.repeat(4)
    interval = statistics.compute_bootstrap_interval(values, patients)
    np.testing.assert_allclose(statistics.compute_bootstrap_interval(repeated, repeated_patients), interval)
    assert statistics.run_signed_rank_test(repeated[:, 0], repeated_patients) == statistics.run_signed_rank_test(
        values[:, 0], patients
    )
    assert np.isnan(statistics.compute_bootstrap_interval(repeated[:4], repeated_patients[:4])).all()


def test_p_is_the_fraction_of_sign_patterns_at_least_as_extreme():
    differences = np.array([1.0, -2, 3, 4, 5, 6, -7, 8])  # The magnitudes equal the ranks.
    sums = np.array(list(product((1, -1), repeat=8))) @ np.abs(differences)
    expected = (differences.sum() / 36, np.mean(np.abs(sums) >= differences.sum()))
    assert statistics.run_signed_rank_test(np.append(differences, 0), np.arange(9)) == pytest.approx(expected)
    assert statistics.run_signed_rank_test(np.zeros(5), np.arange(5)) == (0, 1)


def test_holm_correction():
    assert statistics.apply_holm_correction([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx(
        [0.04, 0.09, 0.09, 0.025, 0.6]
    )
    assert statistics.apply_holm_correction([0.7, 0.6]).tolist() == [1, 1]


def test_models_are_compared_with_the_first_in_one_corrected_family():
    base = np.random.default_rng(0).random((10, 2))
    gain = np.arange(1, 11)[:, None] / 100
    first = ModelScores("first", {"dice": base, "hd95": base})
    rows = [
        first,
        ModelScores("better", {"dice": base + gain, "hd95": base}),
        ModelScores("rule", first.metrics, first),
    ]
    comparisons = statistics.compare_models(rows, ["WT", "ET"], RULES["2020"], np.arange(10))
    assert [(c.predictions, c.region) for c in comparisons if c.metric == "dice"] == [
        *product(["better", "rule"], ["WT", "ET", "mean"])
    ]
    best = comparisons[0]
    assert (best.baseline, best.difference, best.p, best.p_holm) == pytest.approx(("first", 0.055, 2 / 1024, 24 / 1024))
    assert 0.03 < best.ci_low < best.difference < best.ci_high < 0.08


def test_summaries_include_the_mean_without_penalties():
    metrics = {
        "hd95": [2, 4, 374, 0],
        "lesion_hd95": [(3 + 374) / 2, (2 + 4 + 2 * 374) / 4, 374, 0],
        "lesion_tp": [1, 2, 0, 0],
        "lesion_fp": [1, 1, 0, 0],
        "lesion_fn": [0, 1, 1, 0],
    }
    row = ModelScores("model", {name: np.array(values, float)[:, None] for name, values in metrics.items()})
    grade_masks = {"all": np.ones(4, bool), "LGG": np.array([False, False, True, False])}
    summaries = statistics.summarize_scores([row], ["ET"], RULES["2023"], np.arange(4), grade_masks)
    actual = {
        (s.grade, s.metric): (s.cases, s.mean, s.median, s.mean_without_penalties, s.penalties) for s in summaries
    }
    assert actual["all", "hd95"] == (4, 95, 3, 2, 1)
    assert actual["all", "lesion_hd95"][3:] == (2, 4)
    assert actual["all", "lesion_tp"][3:] == (None, None)
    np.testing.assert_equal(actual["LGG", "hd95"], (1, 374, 374, np.nan, 1))
