"""A prepared case on disk, and the mapping of results back to the grid of its reference sequence."""

from dataclasses import dataclass

import numpy as np

from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.preparation.brain_mask import MaskSource
from nnunet_mambaformer.preparation.resampling import quantize_grid, resample_image, resample_labels


@dataclass(frozen=True)
class Measurements:
    """What preparation found. The dictionaries have one key per present sequence, such as "T1ce".

    Attributes:
        reference_channel: The sequence that the others were registered to.
        mask_source: "deepbet", "file" for --brain-mask, or "input" if the reference was already skull-stripped.
        brain_ml: The volume of the brain mask.
        slice_thickness_mm: The largest voxel spacing of each input.
        displacement_mm: The largest distance by which registration moved a point of the brain.
        brain_coverage: The fraction of the brain inside each input's field of view.
    """

    reference_channel: str
    mask_source: MaskSource
    brain_ml: float
    slice_thickness_mm: dict[str, float]
    displacement_mm: dict[str, float]
    brain_coverage: dict[str, float]


@dataclass(frozen=True)
class PreparedCase(Measurements):
    """A case's prepared files, with its measurements.

    Attributes:
        case: The prepared images and labels, in the channel order of the input.
        grid: Their grid.
        reference_grid: The grid of the reference's input file.
        is_reused: Whether an earlier run wrote the files.
    """

    case: CaseFiles
    grid: Grid
    reference_grid: Grid
    is_reused: bool

    def restore_labels(self, labels: np.ndarray) -> np.ndarray:
        """Resample a (z, y, x) label map from `grid` to `reference_grid`."""
        return resample_labels(labels, self.grid, quantize_grid(self.reference_grid))

    def restore_probabilities(self, maps: np.ndarray) -> np.ndarray:
        """Resample (class, z, y, x) maps from `grid` to `reference_grid`. Beyond `grid`, its background continues."""
        output_grid = quantize_grid(self.reference_grid)
        return np.stack([resample_image(array, self.grid, output_grid, extrapolate=True) for array in maps])
