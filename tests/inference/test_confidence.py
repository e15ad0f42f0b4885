import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import dice as compute_dice_distance

from nnunet_mambaformer import Segmenter
from nnunet_mambaformer.inference.confidence import FoldAgreement, estimate_dice
from tests.inference.helpers import add_to_output_bias


def repeat_voxels(logits):
    """Double each axis, so that the strided sample is exactly `logits`."""
    return torch.kron(logits, torch.ones(1, 2, 2, 2))


@pytest.mark.parametrize("has_regions", [True, False])
def test_estimated_dice_is_the_dice_against_a_reference_drawn_from_the_probabilities(has_regions):
    torch.manual_seed(0)
    logits = 4 * torch.randn(3, 40, 40, 40)
    if has_regions:
        masks, references = logits > 0, logits.sigmoid().bernoulli().bool()
    else:
        labels = torch.distributions.Categorical(logits=logits.movedim(0, -1)).sample()
        masks, references = ([values == label for label in (1, 2)] for values in (logits.argmax(0), labels))
    expected = 1 - np.mean(
        [compute_dice_distance(a.flatten(), b.flatten()) for a, b in zip(masks, references, strict=True)]
    )
    assert float(estimate_dice(repeat_voxels(logits), has_regions)) == pytest.approx(expected, abs=0.01)


def test_an_empty_output_does_not_count_and_an_empty_prediction_scores_zero():
    logits = torch.full((2, 8, 8, 8), -5.0)
    assert estimate_dice(logits, True) == 0
    logits[0, :4] = 30
    assert estimate_dice(logits, True) == 1


@pytest.mark.parametrize("fold_count", [2, 5])
def test_agreement_is_the_dice_of_all_pairs_of_folds(fold_count):
    torch.manual_seed(fold_count)
    logits = torch.randn(2, 8, 9, 10) + torch.randn(fold_count, 2, 8, 9, 10)
    agreement = FoldAgreement(fold_count, has_regions=True)
    for tile in logits.split(4, dim=2):
        for fold_logits in tile:
            agreement.add_logits(repeat_voxels(fold_logits))
    first, second = (
        torch.stack(folds, 1).flatten(1) for folds in zip(*itertools.combinations(logits > 0, 2), strict=True)
    )
    expected = 1 - np.mean(list(map(compute_dice_distance, first, second)))
    assert float(agreement.compute_dice()) == pytest.approx(expected)


def test_confidence_falls_when_the_folds_disagree(segmenter, results, cases):
    ensemble, single = segmenter.segment(cases[0]), Segmenter(results, 0).segment(cases[0])
    assert single.fold_agreement is None and 0 < single.confidence < 1
    assert segmenter.segment(cases[0], probabilities=True).confidence == ensemble.confidence
    add_to_output_bias(results, 1e4)
    conflicting = Segmenter(results).segment(cases[0])
    assert conflicting.fold_agreement < ensemble.fold_agreement and conflicting.confidence < ensemble.confidence
