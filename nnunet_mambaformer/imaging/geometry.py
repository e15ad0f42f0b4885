"""Voxel grids: comparison and reorientation. Arrays have nnU-Net's and SimpleITK's axis order, (z, y, x)."""

import itertools
from dataclasses import dataclass, field

import nibabel as nib
import numpy as np

# ITK's coordinates increase towards left, posterior and superior; NIfTI's towards right, anterior and superior.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Headers store float32 matrices or quaternions, so two programs save the same grid with rounding differences.
TOLERANCE_VOXELS = 0.1
_FIRST_TEMPLATE_CODE = 3  # NIfTI's codes 3 to 5 are the Talairach, MNI and other template spaces.


class ContradictoryHeaderError(ValueError):
    """The sform, qform and spacing of a NIfTI header describe different geometries."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape and position of a volume. Compare two grids with `describe_mismatch`.

    Attributes:
        shape: The array's shape, (z, y, x).
        affine: The 4 × 4 matrix from indices (x, y, z) to RAS millimetres.
        header: The NIfTI-1 header that it was read from, so that outputs can repeat its geometry bit for bit.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    header: nib.Nifti1Header | None = field(default=None, repr=False)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel spacing in mm along the array's axes, (z, y, x)."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0)[::-1].tolist())

    @property
    def orientation(self) -> str:
        """The anatomical directions of the axes x, y and z, such as "LPS"."""
        return "".join(("LR", "PA", "IS")[axis][not flipped] for axis, flipped in self._match_ras_axes())

    def describe_mismatch(self, expected: "Grid") -> str | None:
        """Return None if the grids are equal, else a phrase to follow a file name: "has shape …; expected …"."""
        if self.shape != expected.shape:
            return f"has shape {self.shape[::-1]}; expected {expected.shape[::-1]}"
        displacements = self._compute_corner_displacements(expected)
        if displacements.max() <= TOLERANCE_VOXELS * min(expected.spacing):
            return None
        if not np.allclose(self.spacing, expected.spacing, rtol=1e-4):
            return f"has spacing {_format_mm(self.spacing[::-1])}; expected {_format_mm(expected.spacing[::-1])}"
        if self.orientation != expected.orientation:
            return f"has orientation {self.orientation}; expected {expected.orientation}"
        if not np.allclose(self.affine[:3, :3], expected.affine[:3, :3], atol=1e-4):
            return f"has rotated axes, which put its voxels up to {displacements.max():.3g} mm off the expected grid"
        return f"has origin {_format_mm(self.affine[:3, 3])}; expected {_format_mm(expected.affine[:3, 3])}"

    def lacks_affine_but_matches(self, expected: "Grid") -> bool:
        """Return whether this grid has the expected shape and was saved without an affine, as TransBTS does.

        Its header has neither a qform nor an sform, and no spacing but the expected one or the default of 1.
        """
        return (
            self.header is not None
            and self.header["qform_code"] == self.header["sform_code"] == 0
            and self.shape == expected.shape
            and any(np.allclose(self.spacing, spacing, rtol=1e-4) for spacing in (expected.spacing, 1))
        )

    def _compute_corner_displacements(self, other: "Grid") -> np.ndarray:
        """Return the distance between each corner's positions in the two grids, starting with the origin."""
        corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size) for size in self.shape[::-1]))])
        return np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1)

    def _match_ras_axes(self) -> list[tuple[int, bool]]:
        """Return (nearest RAS axis, is flipped) for x, y and z. The closest pairs are matched first, as in ITK."""
        cosines = np.abs(self.affine[:3, :3]) / self.spacing[::-1]
        axes = {}
        for _ in range(3):
            row, column = divmod(int(cosines.argmax()), 3)
            axes[column] = (row, bool(self.affine[row, column] < 0))
            cosines[row, :] = cosines[:, column] = -1
        return [axes[column] for column in range(3)]


def reorient_array(array: np.ndarray, grid: Grid, orientation: str) -> tuple[np.ndarray, Grid]:
    """Flip and permute the last three axes into `orientation`, like `SimpleITK.DICOMOrient`, but return a view.

    nnU-Net's reorienting reader uses "RAS". The inverse is `reorient_array(result, new_grid, grid.orientation)`.
    """
    if orientation == grid.orientation:
        return array, grid
    axes = grid._match_ras_axes()
    new_to_old = np.diag([0.0, 0.0, 0.0, 1.0])
    source_axes = []
    for new_axis, letter in enumerate(orientation):
        axis, is_positive = divmod("LRPAIS".index(letter), 2)
        old_axis = [nearest for nearest, _ in axes].index(axis)
        source_axes.append(old_axis)
        new_to_old[old_axis, new_axis] = 1
        if axes[old_axis][1] == bool(is_positive):
            array = np.flip(array, -1 - old_axis)
            new_to_old[old_axis, new_axis], new_to_old[old_axis, 3] = -1, grid.shape[-1 - old_axis] - 1
    array = np.moveaxis(array, [-1 - old_axis for old_axis in source_axes], [-1, -2, -3])
    return array, Grid(array.shape[-3:], grid.affine @ new_to_old)


def find_bounding_box(volume: np.ndarray) -> tuple[slice, ...] | None:
    """Return the slices that enclose the non-zero voxels of a mask or label map, or None if there are none."""
    box: list[slice] = []
    for axis in range(volume.ndim):
        other_axes = tuple(other for other in range(volume.ndim) if other != axis)
        if not (indices := np.flatnonzero(volume[tuple(box)].max(axis=other_axes))).size:
            return None
        box.append(slice(int(indices[0]), int(indices[-1]) + 1))
    return tuple(box)


def get_nifti_affine(header: nib.Nifti1Header, shape: tuple[int, ...]) -> np.ndarray:
    """Return the affine that SimpleITK, and so nnU-Net, reads from a header. Raise `ValueError` if there is none.

    The spacing comes from `pixdim`. The sform gives the origin and direction if it has no shear and is either the only
    form or in scanner space. Otherwise the qform does.
    """
    sform, qform = header.get_sform(), header.get_qform() if header["qform_code"] > 0 else None
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    directions = sform[:3, :3] / np.where(lengths > 0, lengths, 1)
    is_orthogonal = np.allclose(directions @ directions.T, np.eye(3), atol=1e-4)
    has_sform = header["sform_code"] > 0
    if has_sform and lengths.all():
        _check_consistency(header, Grid(shape, sform), None if qform is None else Grid(shape, qform), is_orthogonal)
    if has_sform and is_orthogonal and (qform is None or header["sform_code"] == 1):
        affine = sform
    elif qform is not None:
        affine = qform
    elif has_sform:
        raise ValueError("its axes are not orthogonal")
    else:
        affine = LPS_TO_RAS.copy()
    affine[:3, :3] *= header["pixdim"][1:4] / np.linalg.norm(affine[:3, :3], axis=0)
    affine[:3] *= {1: 1e3, 3: 1e-3}.get(int(header["xyzt_units"]) & 7, 1)  # Metres and micrometres.
    if not np.isfinite(affine).all():
        raise ValueError("its origin or spacing is not finite")
    return affine


def _check_consistency(header: nib.Nifti1Header, sform: Grid, qform: Grid | None, is_orthogonal: bool) -> None:
    """Reject a header that different readers would give different geometries, such as mirror images."""
    spacing = header["pixdim"][3:0:-1]
    if qform is not None and sform.orientation != qform.orientation:
        raise ContradictoryHeaderError(f"its sform has orientation {sform.orientation}, its qform {qform.orientation}")
    if qform is not None and header["qform_code"] < _FIRST_TEMPLATE_CODE <= header["sform_code"]:
        return  # The sform is a registration to a template, which may also move and scale the volume.
    if not np.isclose(sform.spacing, spacing, rtol=0.01)[np.array(sform.shape) > 1].all():
        raise ContradictoryHeaderError(
            f"its sform has spacing {_format_mm(sform.spacing[::-1])}, its pixdim {_format_mm(spacing[::-1])}"
        )
    if qform is not None:
        # A qform cannot represent shear, so then only the origins must agree.
        displacements = sform._compute_corner_displacements(qform)[: None if is_orthogonal else 1]
        if displacements.max() > spacing.min() / 2:
            raise ContradictoryHeaderError(f"its sform and qform put voxels up to {displacements.max():.3g} mm apart")


def _format_mm(values: tuple[float, ...] | np.ndarray) -> str:
    return "(" + ", ".join(f"{value + 0:.5g}" for value in values) + ") mm"
