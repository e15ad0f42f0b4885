"""Detect swapped labels from the fraction of each class's surface that borders the background.

The organisers label the necrotic core 1 and oedema 2. The Decathlon and nnU-Net's converters swap them, with the same
file names and values. Oedema borders healthy tissue, whereas the core borders oedema and enhancing tumour.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from nnunet_mambaformer.brats.editions import Numbering
from nnunet_mambaformer.imaging.image_io import read_labels

# In 29 real references, the exposed fraction is 0.52 to 0.96 for oedema, and 0 to 0.44 for the core (mostly < 0.15).
ENCLOSED_FRACTION, EXPOSED_FRACTION = 0.25, 0.5
TIE_MARGIN = 0.03  # Fractions this close, as in noise, are no evidence of a swap.
SAMPLE_SIZE = 16
PARTITION_SAMPLE_SIZE = 64


class SwapEvidence(IntEnum):
    """How strongly the shapes contradict a numbering."""

    NONE = 0
    WEAK = 1  # The core is more exposed than oedema, or there is no oedema.
    STRONG = 2  # Oedema is less exposed than in any real reference, and another class is exposed as oedema is.


def measure_swap_evidence(values: Mapping[Path, Collection[int]], numbering: Numbering) -> SwapEvidence:
    """Pool a sample of the label maps until their shapes confirm `numbering`. `values` are each file's label values."""
    paths = [path for path, file_values in values.items() if {numbering.ncr, numbering.ed} & set(file_values)]
    face_counts = np.zeros((3, 2), np.int64)
    core = oedema = enhancing = EXPOSED_FRACTION  # An absent class is neither enclosed nor exposed.
    for path in paths[:: max(len(paths) // SAMPLE_SIZE, 1)]:
        face_counts += _count_faces(read_labels(path)[0], (numbering.ncr, numbering.ed, numbering.et))
        core, oedema, enhancing = (row[0] / row.sum() if row.any() else EXPOSED_FRACTION for row in face_counts)
        if core < ENCLOSED_FRACTION and oedema > EXPOSED_FRACTION:
            return SwapEvidence.NONE
    is_core_outside = core > EXPOSED_FRACTION > oedema and core > oedema + 2 * TIE_MARGIN
    if is_core_outside or (oedema < ENCLOSED_FRACTION and enhancing > EXPOSED_FRACTION):
        return SwapEvidence.STRONG
    return SwapEvidence.WEAK if core > oedema + TIE_MARGIN else SwapEvidence.NONE


def partition_by_outer_class(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the label maps of a sample in which 1 clearly surrounds 2, and those in which 2 clearly surrounds 1."""
    groups: tuple[list[Path], list[Path]] = ([], [])
    for path in paths[:: max(len(paths) // PARTITION_SAMPLE_SIZE, 1)]:
        face_counts = _count_faces(read_labels(path)[0], (1, 2))
        exposed_fractions = face_counts[:, 0] / np.maximum(face_counts.sum(axis=1), 1)
        if exposed_fractions.min() < ENCLOSED_FRACTION and exposed_fractions.max() > EXPOSED_FRACTION:
            groups[exposed_fractions.argmax()].append(path)
    return groups


def _count_faces(labels: np.ndarray, class_values: tuple[int, ...]) -> np.ndarray:
    """Return, for each class, the number of voxel faces that border the background and that border other classes."""
    flat_labels = labels.reshape(-1)
    indices = np.flatnonzero(flat_labels != 0)
    own_values = flat_labels[indices].astype(np.intp)
    bin_count = 2 * (max(*class_values, int(own_values.max(initial=0))) + 1)
    face_counts = np.zeros(bin_count, np.int64)
    for stride in (1, labels.shape[2], labels.shape[1] * labels.shape[2]):
        for offset in (-stride, stride):
            neighbours = flat_labels.take(indices + offset, mode="clip")
            is_border = neighbours != own_values
            face_counts += np.bincount(2 * own_values[is_border] + (neighbours[is_border] != 0), minlength=bin_count)
    return face_counts.reshape(-1, 2)[list(class_values)]
