"""Detect swapped, misaligned and non-MRI sequences from a sparse sample of a case's voxels.

Every statistic is independent of the intensity scale. `benchmarks/quality_checks.py` fits the constants and measures
the detection rates.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import PREPARE_COMMANDS

Images = Sequence[np.ndarray] | np.ndarray  # One (z, y, x) array per channel.

SEQUENCE_NAMES = ("T1", "T1ce", "T2", "FLAIR")
SAMPLE_SPACING_MM, NEIGHBOUR_DISTANCE_MM, PROBE_SHIFT_MM = 5, 3, 8
# The statistics describe whole brains. Less foreground, as in a crop or a small phantom, is not checked.
MIN_BRAIN_ML, MAX_BRAIN_ML = 500, 2400
MIN_DISTINCT_VALUES = 12
# Two channels are aligned if their edge agreement is high, or exceeds that of every probe shift by a prominence.
# Brain outlines that differ are evidence of misalignment, so they raise the required prominence.
CLEAR_AGREEMENT, MAX_OUTLINE_MISMATCH = 0.25, 0.02
MIN_PROMINENCE_SAME_OUTLINE, MIN_PROMINENCE_OTHER_OUTLINE = 0.02, 0.08
MIN_ORDER_MARGIN = 12  # The log-likelihood by which another channel order must exceed the given one.

# The mean of `compute_pair_features` for each pair of sequences, and each feature's pooled standard deviation.
PAIR_FEATURE_MEANS = np.array(
    [
        [-0.85, -1.51, -0.63, -0.51, 0.54],
        [-1.45, -0.98, -0.71, -0.42, -0.56],
        [-0.78, -0.65, -0.21, -0.11, 0.17],
        [-0.6, -0.34, -0.08, 0.0, -0.47],
        [0.07, 0.12, 0.42, 0.32, 0.01],
        [0.67, 1.15, 0.5, 0.36, 0.1],
    ]
)
PAIR_FEATURE_DEVIATIONS = np.array([0.47, 0.44, 0.17, 0.12, 0.16])

_PAIRS = np.triu_indices(4, 1)
_OVERRIDE_HINT = "If the case is correct, pass --skip-quality-checks."


class VoxelSample:
    """A lattice of foreground positions in a case, at which voxels and their six neighbours can be read."""

    def __init__(self, images: Images, grid: Grid) -> None:
        self._voxels, self._grid = [image.ravel() for image in images], grid
        steps = self.to_voxel_counts(SAMPLE_SPACING_MM)
        lattice = tuple(slice(step // 2, None, step) for step in steps)
        # The corner voxel is the background level, which is not 0 if the whole grid was normalized.
        magnitudes = [np.abs(np.subtract(image[lattice], image.flat[0], dtype=float)) for image in images]
        self._scales = [magnitude.mean() if magnitude.any() else 1.0 for magnitude in magnitudes]
        foreground = np.any([value > scale / 2 for value, scale in zip(magnitudes, self._scales, strict=True)], axis=0)
        self._positions = np.argwhere(foreground) * steps + steps // 2
        self.volume_ml = len(self._positions) * math.prod(steps * grid.spacing) / 1000

    def to_voxel_counts(self, distance_mm: float) -> np.ndarray:
        """Return `distance_mm` in voxels along each axis, at least 1."""
        return np.clip(np.rint(distance_mm / np.array(self._grid.spacing)), 1, self._grid.shape).astype(int)

    def read_values(self, shift: np.ndarray | int = 0) -> np.ndarray:
        """Return (channel, 7, position): the voxel, then its forward and backward neighbours. Background is 0."""
        _, height, width = shape = self._grid.shape
        radii, strides = self.to_voxel_counts(NEIGHBOUR_DISTANCE_MM), np.array([height * width, width, 1])
        indices = np.clip(self._positions + shift, radii, np.array(shape) - 1 - radii) @ strides
        indices = indices + np.r_[0, radii * strides, -radii * strides][:, None]
        values = np.empty((len(self._voxels), *indices.shape), np.float32)
        for channel, voxels, scale in zip(values, self._voxels, self._scales, strict=True):
            channel[:] = np.subtract(voxels.take(indices, mode="clip"), voxels[0], dtype=float) / scale
        return values


def find_quality_errors(
    images: Images,
    grid: Grid,
    channel_names: Sequence[str],
    file_names: Sequence[object],
    *,
    alignment_hint: str = f"Check the files, and co-register the sequences with {PREPARE_COMMANDS}.",
) -> list[str] | None:
    """Return a message for each sequence that is clearly not MRI, misaligned or swapped.

    Return None if the checks do not apply: they require a whole brain, and two or more of `SEQUENCE_NAMES` only.
    """
    sequences = [index for index, name in enumerate(SEQUENCE_NAMES) if name in channel_names]
    if not 1 < len(sequences) == len(channel_names):
        return None
    order = [channel_names.index(SEQUENCE_NAMES[index]) for index in sequences]
    names = [f"{file_names[index]} (given as {channel_names[index]})" for index in order]
    sample = VoxelSample([images[index] for index in order], grid)
    if sample.volume_ml < MIN_BRAIN_ML:
        return None
    values = sample.read_values()
    if errors := [
        f"{name} is not an MRI scan: it has {count} distinct values in the brain, like a mask or a label map. "
        f"Replace it with the scan. {_OVERRIDE_HINT}"
        for name, channel in zip(names, values, strict=True)
        if (count := len(np.unique(channel[0]))) < MIN_DISTINCT_VALUES
    ]:
        return errors
    if misaligned := find_misaligned_channels(sample, values):
        return [
            f"the edges in {' and '.join(names[index] for index in misaligned)} do not match the other sequences, "
            "which indicates misalignment, another patient, or an image that is not MRI. "
            f"{alignment_hint} {_OVERRIDE_HINT}"
        ]
    # A skull would dominate the intensity statistics, and a thin slab would not represent the brain.
    if sample.volume_ml > MAX_BRAIN_ML or sample.volume_ml * values.all(axis=(0, 1)).mean() < MIN_BRAIN_ML / 2:
        return []
    likeliest_sequences, margin = find_likeliest_sequences(compute_pair_features(values), sequences)
    if margin < MIN_ORDER_MARGIN:
        return []
    findings = [
        f"{name} looks like {SEQUENCE_NAMES[actual]}"
        for name, expected, actual in zip(names, sequences, likeliest_sequences, strict=True)
        if actual != expected
    ]
    return [
        f"sequences appear swapped: {'; '.join(findings)}. Correct the names or the order or, for DICOM, pass "
        f"--series. {_OVERRIDE_HINT}"
    ]


def find_misaligned_channels(sample: VoxelSample, values: np.ndarray) -> list[int]:
    """Return the channels outside the largest group of mutually aligned ones, or all if no two are aligned."""
    gradients = _normalize_gradients(values)
    agreement = _compute_edge_agreement(gradients, gradients)
    if not _find_unconnected(agreement >= CLEAR_AGREEMENT):
        return []
    shifts = np.diag(sample.to_voxel_counts(PROBE_SHIFT_MM))
    forward = [_compute_edge_agreement(gradients, _normalize_gradients(sample.read_values(row))) for row in shifts]
    shifted = np.array([*forward, *(scores.T for scores in forward)])  # The transpose is the opposite shift.
    masks = values[:, 0] != 0
    is_same_outline = (masks[:, None] != masks).mean(axis=2) <= MAX_OUTLINE_MISMATCH
    min_prominence = np.where(is_same_outline, MIN_PROMINENCE_SAME_OUTLINE, MIN_PROMINENCE_OTHER_OUTLINE)
    return _find_unconnected((agreement >= CLEAR_AGREEMENT) | (agreement - shifted.max(axis=0) >= min_prominence))


def compute_pair_features(values: np.ndarray) -> np.ndarray:
    """Return (channel, channel, 5) statistics of how two channels differ inside the brain.

    Contrast-filled vessels and fluid are small structures that are bright in one sequence only, so four features
    compare upper with lower tails. The fifth is the correlation of the gradients.
    """
    values = values.compress(values.all(axis=(0, 1)), axis=2)
    intensities, local_contrasts = values[:, 0], values[:, 0] - values[:, 1:].mean(axis=1)
    features, pairs = [], np.triu_indices(len(values), 1)
    for statistic in (intensities, local_contrasts):
        low, high = _compute_quantiles(statistic, [0.1, 0.9])
        scaled = statistic / (high - low + 1e-6)[:, None]
        asymmetries, difference_asymmetries = _compute_tail_asymmetry(scaled), np.zeros((len(values),) * 2)
        difference_asymmetries[pairs] = _compute_tail_asymmetry(scaled[pairs[0]] - scaled[pairs[1]])
        features += [asymmetries[:, None] - asymmetries, difference_asymmetries - difference_asymmetries.T]
    gradients = _normalize_gradients(values).reshape(len(values), -1)
    products = np.einsum("an,bn->ab", gradients, gradients)
    features.append(products / (np.sqrt(np.outer(products.diagonal(), products.diagonal())) + 1e-6))
    return np.stack(features, axis=-1)


def find_likeliest_sequences(features: np.ndarray, sequences: Sequence[int]) -> tuple[tuple[int, ...], float]:
    """Return each channel's likeliest index in `SEQUENCE_NAMES`, and the log-likelihood ratio to `sequences`."""
    means, costs = np.zeros((4, 4, PAIR_FEATURE_MEANS.shape[1])), {}
    means[_PAIRS] = PAIR_FEATURE_MEANS
    for candidate in itertools.permutations(range(4), len(sequences)):
        residuals = (features - means[np.ix_(candidate, candidate)])[np.less.outer(candidate, candidate)]
        # Pseudo-Huber loss, which limits outliers.
        costs[candidate] = float(np.sum(np.sqrt(4 + (residuals / PAIR_FEATURE_DEVIATIONS) ** 2)) * 2)
    likeliest = min(costs, key=costs.__getitem__)
    return likeliest, costs[tuple(sequences)] - costs[likeliest]


def _normalize_gradients(values: np.ndarray) -> np.ndarray:
    """Return (channel, 3, position) gradients, of length near 1 at edges and 0 where a neighbour is background."""
    gradients = (values[:, 1:4] - values[:, 4:]) * values.all(axis=1, keepdims=True)
    for gradient in gradients:
        squared_norms = np.square(gradient).sum(axis=0)
        if squared_norms.any():
            gradient /= np.sqrt(squared_norms + np.median(squared_norms[squared_norms > 0]))
    return gradients


def _compute_edge_agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the weighted squared cosine of each pair of channels' gradients: 0 by chance, and 1 if parallel."""
    first_weights, second_weights = np.square(first).sum(axis=1), np.square(second).sum(axis=1)
    total_weights = np.einsum("an,bn->ab", first_weights, second_weights) + 1e-6
    squared_cosines = np.square(np.einsum("ain,bin->abn", first, second)).sum(axis=2) / total_weights
    # Thick slices give gradients a preferred direction, so chance agreement follows from their second moments.
    first_moments, second_moments = (
        np.einsum("ain,ajn->aij", gradients, gradients) / (weights.sum(axis=1)[:, None, None] + 1e-6)
        for gradients, weights in ((first, first_weights), (second, second_weights))
    )
    chance = np.einsum("aij,bij->ab", first_moments, second_moments)
    return (squared_cosines - chance) / (1 - chance + 1e-6)


def _find_unconnected(adjacency: np.ndarray) -> list[int]:
    """Return the nodes outside the largest connected component, or all nodes if there is no edge."""
    reachable = np.linalg.matrix_power(adjacency | np.eye(len(adjacency), dtype=bool), 3)
    component = reachable[reachable.sum(axis=1).argmax()]
    return np.flatnonzero(~component | (component.sum() == 1)).tolist()


def _compute_quantiles(rows: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Return (fraction, row). A vectorised sort is several times as fast as `np.quantile`."""
    return np.sort(rows)[:, [int(fraction * rows.shape[1]) for fraction in fractions]].T


def _compute_tail_asymmetry(rows: np.ndarray) -> np.ndarray:
    """Return the log ratio of the upper to the lower tail length of each row."""
    low, median, high = _compute_quantiles(rows, [0.003, 0.5, 0.997])
    return np.log((high - median + 1e-6) / (median - low + 1e-6))
