import json

import numpy as np
import pytest
from scipy import ndimage

from nnunet_mambaformer.brats.editions import NUMBERINGS, STORED_NUMBERING
from nnunet_mambaformer.brats.postprocessing import PLANS_KEY, Postprocessing, SmallETRule
from nnunet_mambaformer.errors import InputError
from tests.evaluation.helpers import create_tumour


@pytest.mark.parametrize(
    ("spacing", "expected_et_count"), [((1, 1, 1), 0), ((1, 1, 1.99), 0), ((1, 1, 2), 50), ((5, 1, 1), 50)]
)
def test_the_threshold_is_a_volume_and_small_et_becomes_core(spacing, expected_et_count):
    labels = create_tumour(50)
    relabelled = Postprocessing(SmallETRule(100)).apply(labels, spacing)
    np.testing.assert_array_equal(relabelled, create_tumour(expected_et_count))
    np.testing.assert_array_equal(labels, create_tumour(50))


def test_the_rule_keeps_its_models_numbering():
    rules = Postprocessing(SmallETRule(100, enhancing_label=3, necrotic_label=2))
    relabelled = rules.apply(create_tumour(5, ncr=2, ed=1), (1, 1, 1))
    np.testing.assert_array_equal(relabelled, create_tumour(0, ncr=2, ed=1))


def remove_components_with_scipy(labels, numbering, thresholds, voxel_mm3):
    labels = labels.copy()
    for region, replacement in (("WT", 0), ("TC", numbering.ed), ("ET", numbering.ncr)):
        ids, count = ndimage.label(np.isin(labels, numbering.regions[region]), np.ones((3, 3, 3)))
        sizes = [np.count_nonzero(ids == index) for index in range(1, count + 1)]
        for index, size in enumerate(sizes, start=1):
            if size * voxel_mm3 < thresholds[region] and size < max(sizes):
                labels[ids == index] = replacement
    return labels


@pytest.mark.parametrize("numbering", [value for value in NUMBERINGS.values() if value.ncr], ids=lambda x: x.name)
def test_component_removal_matches_scipy(numbering):
    generator = np.random.default_rng(0)
    for order in "CFCF":
        shape = generator.integers(8, 14, 3)
        labels = generator.choice(list(numbering.classes), shape) * (generator.random(shape) < 0.12)
        labels = np.asarray(np.pad(labels, [(2, 0), (0, 0), (1, 3)]), np.uint8, order=order)
        thresholds = dict(zip(("WT", "TC", "ET"), generator.permutation([4, 6, 10]).tolist(), strict=True))
        original = labels.copy()
        actual = Postprocessing.from_thresholds(numbering, thresholds).apply(labels, (2, 1, 1))
        np.testing.assert_array_equal(actual, remove_components_with_scipy(labels, numbering, thresholds, 2))
        np.testing.assert_array_equal(labels, original)
        assert (actual != labels).any()


def test_thin_volumes_match_scipy():
    generator, thresholds = np.random.default_rng(0), {"WT": 3, "TC": 5, "ET": 2}
    rules = Postprocessing.from_thresholds(STORED_NUMBERING, thresholds)
    for _ in range(300):
        labels = generator.choice(np.uint8([0, 0, 0, 1, 2, 3]), generator.integers(1, 6, 3))
        expected = remove_components_with_scipy(labels, STORED_NUMBERING, thresholds, 1)
        np.testing.assert_array_equal(rules.apply(labels, (1, 1, 1)), expected)


def test_the_largest_component_of_each_region_is_kept_however_small():
    rules = Postprocessing.from_thresholds(STORED_NUMBERING, {"WT": 1000, "TC": 1000, "ET": 1000})
    labels = np.array([[[3, 3, 1, 3, 2, 3, 2, 0, 3, 3]]], np.uint8)
    assert rules.apply(labels, (1, 1, 1)).tolist() == [[[3, 3, 1, 1, 2, 2, 2, 0, 0, 0]]]
    assert rules.apply(labels[..., :1], (1, 1, 1)).tolist() == [[[3]]]
    assert not rules.apply(np.zeros_like(labels), (1, 1, 1)).any()


def test_the_rules_survive_saving(tmp_path):
    rules = Postprocessing.from_thresholds(NUMBERINGS["2019"], {"WT": 500, "ET": 10}, 200)
    (tmp_path / "plans.json").write_text("{}")
    rules.save(tmp_path)
    assert Postprocessing.from_plans(json.loads((tmp_path / "plans.json").read_text())) == rules
    assert rules.describe() == "components under 500 mm³ (WT), 10 mm³ (ET) are removed; ET under 200 mm³ becomes NCR"
    assert Postprocessing.from_thresholds(STORED_NUMBERING, {}).describe() == "none"


def test_version_1_is_readable_and_other_entries_are_errors():
    block = {"version": 1, "threshold_mm3": 200.0, "enhancing_label": 3, "necrotic_label": 1}
    assert Postprocessing.from_plans({PLANS_KEY: block}) == Postprocessing(SmallETRule(200))
    assert Postprocessing.from_plans({}) is None
    with pytest.raises(InputError, match="Upgrade"):
        Postprocessing.from_plans({PLANS_KEY: block | {"version": 3}})
    for entry in (200, block | {"necrotic_label": 256}, block | {"component_rules": [{"region": "WT"}]}):
        with pytest.raises(InputError, match="damaged"):
            Postprocessing.from_plans({PLANS_KEY: entry})
