"""Estimate a prediction's Dice without a reference, from its probabilities and from the agreement of the folds.

Both use a strided sample of the logits on their device, and neither synchronizes with the host. An output that is
predicted nowhere does not count.
"""

import torch
from torch import Tensor

SAMPLE_STRIDE = 2
# Lower probabilities count as 0. Otherwise their sum over the background would depend on the size of the volume.
MIN_PROBABILITY = 0.05


def estimate_dice(logits: Tensor, has_regions: bool) -> Tensor:
    """Return the mean Dice between each output's mask and its probabilities, or 0 if all masks are empty."""
    sample = _sample_voxels(logits)
    probabilities = sample.sigmoid() if has_regions else sample.softmax(0)[1:]
    probabilities *= probabilities > MIN_PROBABILITY
    masks = _compute_masks(sample, has_regions)
    mask_sizes = masks.sum(1)
    return _average_ratios(2 * (probabilities * masks).sum(1), probabilities.sum(1) + mask_sizes, mask_sizes > 0)


class FoldAgreement:
    """The Dice between the masks of two folds, pooled over all pairs and tiles, and averaged over the outputs."""

    def __init__(self, fold_count: int, has_regions: bool) -> None:
        self._fold_count, self._has_regions = fold_count, has_regions
        self._pending_masks: list[Tensor] = []
        self._tile_counts: list[Tensor] = []

    def add_logits(self, logits: Tensor) -> None:
        """Add one fold's logits for one tile. Call it for each fold in turn before the next tile."""
        self._pending_masks.append(_compute_masks(_sample_voxels(logits), self._has_regions))
        if len(self._pending_masks) == self._fold_count:
            votes = torch.stack(self._pending_masks).sum(0, dtype=torch.float32)
            self._pending_masks.clear()
            counts = votes * (votes - 1), votes * (self._fold_count - 1), 2 * votes >= self._fold_count
            self._tile_counts.append(torch.stack([count.sum(1, dtype=torch.float32) for count in counts]))

    def compute_dice(self) -> Tensor:
        """Return the agreement, or 0 if fewer than half of the folds predict any output at any voxel."""
        intersections, sizes, majority_sizes = torch.stack(self._tile_counts).sum(0)
        return _average_ratios(intersections, sizes, majority_sizes > 0)


def _sample_voxels(logits: Tensor) -> Tensor:
    """Map (outputs, *shape) to (outputs, sample size)."""
    return logits[:, *[slice(None, None, SAMPLE_STRIDE)] * (logits.ndim - 1)].flatten(1)


def _compute_masks(logits: Tensor, has_regions: bool) -> Tensor:
    """Return a mask for each region, or for each class but the background."""
    return logits > 0 if has_regions else (logits[1:] == logits.amax(0)) & (logits[1:] > logits[0])


def _average_ratios(numerators: Tensor, denominators: Tensor, is_counted: Tensor) -> Tensor:
    return (numerators / denominators.clamp(min=1) * is_counted).sum() / is_counted.sum().clamp(min=1)
