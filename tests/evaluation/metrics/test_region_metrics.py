"""The metrics against MedPy, surface-distance and a dense reference implementation of the lesion-wise rules."""

import numpy as np
import pytest
import surface_distance
from medpy.metric import binary
from scipy import ndimage
from surface_distance import lookup_tables

from nnunet_mambaformer.evaluation.metrics.distances import PointSet
from nnunet_mambaformer.evaluation.metrics.region_metrics import RegionMask, compute_metrics
from nnunet_mambaformer.evaluation.metrics.run_length import PADDING, PaddedGrid, RunLengthLabelMap
from nnunet_mambaformer.evaluation.metrics.surfaces import compute_element_areas
from nnunet_mambaformer.evaluation.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")


def score_masks(reference, prediction, rules, spacing=(1.0, 1.0, 1.0)):
    grid = PaddedGrid(reference.shape, spacing)
    masks = (
        RegionMask(RunLengthLabelMap(m.astype(np.uint8)).extract_mask([1]), grid, RULES[rules])
        for m in (reference, prediction)
    )
    return compute_metrics(*masks)


def generate_mask_pair(seed):
    """Return two masks with blobs, holes and isolated voxels that touch the border, on grids as thin as one voxel."""
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([1, 2, 9, 20]), rng.integers(8, 30), rng.integers(20, 50)])
    shared = rng.normal(size=shape)

    def generate_mask():
        field = ndimage.gaussian_filter(shared + rng.normal(size=shape) * rng.uniform(0, 2), rng.uniform(0.5, 3))
        return (field >= np.quantile(field, rng.choice([0.3, 0.9, 0.97, 0.995]))) | (rng.random(shape) < 0.001)

    return generate_mask(), generate_mask(), tuple(rng.uniform(0.3, 4, 3).tolist())


def compute_reference_hd95(reference, prediction, spacing):
    distances = surface_distance.compute_surface_distances(reference, prediction, spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


def compute_reference_lesion_metrics(reference, prediction, spacing, dilations, small_mm3):
    dilated = ndimage.binary_dilation(reference, ndimage.generate_binary_structure(3, 2), dilations)
    lesions, lesion_count = ndimage.label(dilated, np.ones((3, 3, 3)))
    components, component_count = ndimage.label(prediction, np.ones((3, 3, 3)))
    matches, fn_count = [], 0
    for lesion_id in range(1, lesion_count + 1):
        lesion = reference & (lesions == lesion_id)
        match = prediction & np.isin(components, components[lesions == lesion_id])
        if lesion.sum() * np.prod(spacing) > small_mm3:
            fn_count += not match.any()
            matches += (
                [(binary.dc(match, lesion), compute_reference_hd95(lesion, match, spacing))] if match.any() else []
            )
    fp_count = component_count - len(set(components[dilated]) - {0})
    dice, hd95 = np.mean(matches + [(0, 374)] * (fn_count + fp_count) or [(1, 0)], axis=0)
    return {
        "lesion_dice": dice,
        "lesion_hd95": hd95,
        "lesion_tp": len(matches),
        "lesion_fp": fp_count,
        "lesion_fn": fn_count,
    }


@pytest.mark.parametrize("seed", range(40))
def test_rules_2020_agree_with_medpy(seed):
    reference, prediction, spacing = generate_mask_pair(seed)
    assert score_masks(reference, prediction, "2020", spacing) == pytest.approx(
        {
            "dice": binary.dc(prediction, reference),
            "sensitivity": binary.sensitivity(prediction, reference),
            "specificity": binary.specificity(prediction, reference),
            "hd95": binary.hd95(prediction, reference, spacing),
        },
        abs=1e-8,
    )


@pytest.mark.parametrize(
    ("rules", "dilations", "small_mm3"), [("2023", 3, 50), ("2023-men", 1, 50), ("2023-met", 1, 2)]
)
@pytest.mark.parametrize("seed", range(15))
def test_rules_2023_agree_with_surface_distance(seed, rules, dilations, small_mm3):
    reference, prediction, spacing = generate_mask_pair(100 * dilations + small_mm3 + seed)
    expected = compute_reference_lesion_metrics(reference, prediction, spacing, dilations, small_mm3)
    expected["hd95"] = compute_reference_hd95(reference, prediction, spacing)
    actual = score_masks(reference, prediction, rules, spacing)
    assert {metric: actual[metric] for metric in expected} == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (0.7, 1.3, 2.9), (5.0, 0.4, 0.4)])
def test_element_areas_match_the_surface_distance_lookup_table(spacing):
    expected = lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    bits_reversed = [int(f"{code:08b}"[::-1], 2) for code in range(256)]
    np.testing.assert_allclose(compute_element_areas(spacing)[bits_reversed], expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_distances_match_brute_force_within_and_beyond_the_search_radius(seed):
    rng = np.random.default_rng(seed)
    grid = PaddedGrid((70, 60, 50), tuple(rng.uniform(0.4, 3, 3)))

    def generate_points():
        corner = rng.integers(0, 40, 3)
        coordinates = np.unique(rng.integers(corner, rng.integers(corner + 1, grid.shape), (150, 3)), axis=0)
        return coordinates * grid.spacing, PointSet(
            np.ravel_multi_index((coordinates + PADDING).T, grid.padded_shape), grid
        )

    (first_mm, first), (second_mm, second) = generate_points(), generate_points()
    expected = np.linalg.norm(first_mm[:, None] - second_mm, axis=2).min(axis=1)
    np.testing.assert_allclose(first.compute_distances(second), expected, atol=1e-8)


def test_hd95_definitions_differ_on_a_false_positive_component():
    reference = np.zeros((80, 40, 40), bool)
    reference[5:25, 10:30, 10:30] = True
    prediction = reference.copy()
    prediction[60:66, 17:23, 17:23] = True
    assert score_masks(reference, prediction, "2020")["hd95"] == 0
    assert score_masks(reference, prediction, "2023")["hd95"] == 37


@pytest.mark.parametrize(("rules", "penalty"), [("2020", 373.12866), ("2023", 374), ("2023-met", 374)])
def test_empty_masks(rules, penalty):
    empty, cube = np.zeros((10, 10, 10), bool), np.pad(np.ones((4, 4, 4), bool), 3)
    length = len(RULES[rules].metrics)
    assert list(score_masks(empty, empty, rules).values()) == [1, 1, 1, 0, 1, 0, 0, 0, 0][:length]
    assert list(score_masks(cube, empty, rules).values()) == [0, 0, 1, penalty, 0, penalty, 0, 0, 1][:length]
    assert list(score_masks(empty, cube, rules).values()) == [0, 0, 1 - 0.064, penalty, 0, penalty, 0, 1, 0][:length]


@pytest.mark.parametrize(("voxel_count", "fn_count"), [(50, 0), (51, 1)])
def test_small_lesion_threshold_tolerates_spacing_rounding_error(voxel_count, fn_count):
    lesion = (np.arange(60) < voxel_count).reshape(3, 4, 5)
    assert score_masks(lesion, np.zeros_like(lesion), "2023", (1.0, 1.0, 1 + 2e-16))["lesion_fn"] == fn_count


def test_each_isolated_voxel_is_a_false_positive_lesion():
    reference = np.zeros((60, 100, 100), bool)
    reference[:8, :8, :8] = True
    prediction = reference.copy()
    prediction[20:28:2, ::2, ::2] = True
    actual = score_masks(reference, prediction, "2023")
    assert (actual["lesion_tp"], actual["lesion_fp"]) == (1, 10_000)
    assert actual["lesion_dice"] == pytest.approx(1 / 10_001)


@pytest.mark.parametrize("seed", range(5))
def test_confusion_matrix_matches_a_dense_count(seed):
    first, second = np.random.default_rng(seed).integers(0, 5, (2, 4, 6, 5), dtype=np.uint8).repeat(seed + 1, axis=3)
    expected = [[np.count_nonzero((first == i) & (second == j)) for j in (1, 2, 3)] for i in (4, 1)]
    assert RunLengthLabelMap(first).count_overlaps(RunLengthLabelMap(second), [4, 1], [1, 2, 3]).tolist() == expected
