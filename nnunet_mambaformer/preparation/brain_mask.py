"""Find the brain in an image: with deepbet (Fisch et al., arXiv:2308.07003), or from the zeros of a stripped image."""

import math
import threading
import warnings
from pathlib import Path
from typing import Literal

import nibabel as nib
import numpy as np
from scipy import ndimage

from nnunet_mambaformer.datasets.quality_checks import MAX_BRAIN_ML, MIN_BRAIN_ML
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import read_image
from nnunet_mambaformer.preparation.extra import INSTALL_HINT, import_extra
from nnunet_mambaformer.resources import get_cpu_count

MaskSource = Literal["deepbet", "file", "input"]

# A head with a zero background is larger than this, or is cut by the field of view over a larger area.
MAX_STRIPPED_ML, MAX_STRIPPED_CUT_CM2 = 2000, 50
MAX_STRIPPED_GRID_FRACTION = 0.95
# The brain is about half of a head's volume. If it is this fraction of the non-zero voxels, there is no skull.
MIN_STRIPPED_BRAIN_FRACTION = 0.8
# A plausible mask lies on tissue, and has the volume of a brain or this fraction of a smaller image's tissue.
MIN_TISSUE_OVERLAP, MIN_TISSUE_FRACTION = 0.8, 0.3
TISSUE_THRESHOLD = 0.15  # Relative to the mean of the bright voxels: above the noise, and below cerebrospinal fluid.
# A voxel is faint below this ratio to its brightest neighbour: about 5% of a sharp edge, and 40% of a blurred one.
MAX_FAINT_RATIO, MIN_FAINT_EDGE_FRACTION = 0.4, 0.25

_DEEPBET_LOCK = threading.Lock()  # One call uses every core and 1 GB.


def find_brain_mask(image: np.ndarray, grid: Grid) -> tuple[np.ndarray, MaskSource]:
    """Return the boolean brain mask and its source. A skull-stripped image keeps its own outline."""
    nonzero = image != 0
    if not is_clearly_stripped(nonzero, grid):
        mask = _run_deepbet(image, grid)
        if np.count_nonzero(mask & nonzero) < MIN_STRIPPED_BRAIN_FRACTION * np.count_nonzero(nonzero):
            return mask, "deepbet"
    return ndimage.binary_fill_holes(_remove_interpolated_edge(nonzero, image)), "input"


def is_clearly_stripped(nonzero: np.ndarray, grid: Grid) -> bool:
    """Return whether the extent of the `nonzero` voxels rules out a head."""
    cut_mm2 = sum(
        np.count_nonzero(nonzero.take([0, -1], axis)) * math.prod(grid.spacing) / spacing
        for axis, spacing in enumerate(grid.spacing)
    )
    return bool(
        measure_volume_ml(nonzero, grid) <= MAX_STRIPPED_ML
        and cut_mm2 <= 100 * MAX_STRIPPED_CUT_CM2
        and np.count_nonzero(nonzero) <= MAX_STRIPPED_GRID_FRACTION * nonzero.size
    )


def read_brain_mask(path: Path) -> tuple[np.ndarray, Grid]:
    """Read a binary mask, a probability map, a tissue label map or a skull-stripped image as a boolean mask."""
    values, grid = read_image(path)
    if values.ndim != 3:
        raise InputError(f"--brain-mask {path} contains {len(values)} volumes; expected one.")
    mask = values > (0 if (values > 1.01).any() else 0.5)
    if not mask.any():
        raise InputError(f"--brain-mask {path} is empty; expected non-zero values in the brain.")
    return mask, grid


def find_mask_error(mask: np.ndarray, image: np.ndarray, grid: Grid) -> str | None:
    """Return why `mask` cannot be the brain in `image`, as a phrase to follow the mask's name, or None."""
    tissue = image > TISSUE_THRESHOLD * image.mean(where=image > image.mean())
    volume_ml = measure_volume_ml(mask, grid)
    min_volume_ml = min(MIN_BRAIN_ML, MIN_TISSUE_FRACTION * measure_volume_ml(tissue, grid))
    if not min_volume_ml < volume_ml <= MAX_BRAIN_ML:
        return f"covers {volume_ml:,.0f} ml of the image; expected {min_volume_ml:,.0f} to {MAX_BRAIN_ML:,} ml"
    if (overlap := tissue[mask].mean()) < MIN_TISSUE_OVERLAP:
        return f"has {1 - overlap:.0%} of its voxels on background; expected at most {1 - MIN_TISSUE_OVERLAP:.0%}"
    return None


def measure_volume_ml(mask: np.ndarray, grid: Grid) -> float:
    return int(np.count_nonzero(mask)) * math.prod(grid.spacing) / 1000


def _remove_interpolated_edge(nonzero: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Drop the edge voxels that are mostly background, if `image` was interpolated after it was stripped.

    That dark rim would raise the standard deviation by which the image is normalized.
    """
    edge = nonzero & ~ndimage.minimum_filter(nonzero, 3)
    is_faint = np.abs(image) < MAX_FAINT_RATIO * ndimage.maximum_filter(np.abs(image), 3)
    if np.count_nonzero(edge & is_faint) < MIN_FAINT_EDGE_FRACTION * np.count_nonzero(edge):
        return nonzero
    return nonzero & ~(edge & is_faint)


def _run_deepbet(image: np.ndarray, grid: Grid) -> np.ndarray:
    import torch

    if not hasattr(torch.jit, "load"):
        raise InputError(
            f"skull stripping with deepbet requires torch<2.16; found {torch.__version__}. {INSTALL_HINT} "
            "Or pass another tool's mask with --brain-mask."
        )
    deepbet = import_extra("deepbet")
    warnings.filterwarnings("ignore", "`torch.jit.load` is", FutureWarning)
    with _DEEPBET_LOCK:
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))  # torch counts the host's cores.
        extraction = deepbet.BrainExtraction(no_gpu=True)
        try:
            mask_image = extraction.run(nib.Nifti1Image(image.T, grid.affine))[1]
        except (AssertionError, ValueError):  # deepbet raises these when it finds no brain.
            return np.zeros(grid.shape, bool)
    return np.asarray(mask_image.dataobj).T != 0
