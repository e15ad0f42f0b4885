"""Prepare one case in memory: find the brain, register the sequences, resample each once, and check the result."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from nnunet_mambaformer.brats.editions import REFERENCE_ORDER
from nnunet_mambaformer.datasets.assignment_check import find_assignment_errors
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.case_validation import read_case
from nnunet_mambaformer.datasets.file_index import get_role
from nnunet_mambaformer.datasets.quality_checks import MAX_OUTLINE_MISMATCH, find_quality_errors
from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid, reorient_array
from nnunet_mambaformer.imaging.image_io import read_header, read_labels
from nnunet_mambaformer.imaging.intensities import standardize_intensities
from nnunet_mambaformer.preparation import resampling
from nnunet_mambaformer.preparation.brain_mask import (
    MaskSource,
    find_brain_mask,
    find_mask_error,
    is_clearly_stripped,
    measure_volume_ml,
    read_brain_mask,
)
from nnunet_mambaformer.preparation.prepared_case import Measurements
from nnunet_mambaformer.preparation.registration import RigidRegistration
from nnunet_mambaformer.preparation.resampling import ORIENTATION
from nnunet_mambaformer.resources import get_cpu_count
from nnunet_mambaformer.utils.formatting import format_shape

MIN_AXIS_SIZE, MIN_EXTENT_MM, MAX_EXTENT_MM = 4, 10, 600
# On the reference's grid, a smaller displacement is within the registration's error and not worth an interpolation.
MIN_DISPLACEMENT_MM = 0.5
MIN_BRAIN_COVERAGE, MIN_LABEL_FRACTION_IN_BRAIN, MAX_LABEL_AMBIGUITY_MM = 0.8, 0.9, 2
_OVERRIDE_HINT = "To accept it, pass --skip-quality-checks."

Volume = tuple[np.ndarray, Grid]


@dataclass(frozen=True)
class PreparedImages:
    """The result of `prepare_images`. The dictionaries have one key per present sequence, such as "T1ce".

    Attributes:
        images: The skull-stripped float32 images on `grid`.
        labels: The label map on `grid`, if the case has one.
        grid: The axis-aligned 1 mm grid, in the reference's physical space.
        brain_mask: The boolean mask on `reference_grid`.
        reference_grid: The grid of the reference's file.
        transforms: The SimpleITK transform from the reference's points to each sequence's.
        measurements: What is recorded about the case.
    """

    images: dict[str, np.ndarray]
    labels: np.ndarray | None
    grid: Grid
    brain_mask: np.ndarray
    reference_grid: Grid
    transforms: dict[str, Any]
    measurements: Measurements


def prepare_images(case: CaseFiles, brain_mask_path: Path | None, skip_quality_checks: bool) -> PreparedImages:
    """Prepare a case whose files are volumes, not DICOM. Raise `InputError` if it is invalid or fails a check."""
    if not skip_quality_checks and (messages := find_assignment_errors(case)):
        raise CaseError(case.name, messages)
    volumes, reference_grid = _read_volumes(case)
    labels = _reorient_volume(*read_labels(case.labels)) if case.labels else None
    reference_name = next(iter(volumes))
    reference, grid = volumes[reference_name]

    mask_source: MaskSource = "input"
    mask = common_outline = _find_common_outline(volumes)
    if brain_mask_path:
        mask, mask_source = _import_brain_mask(brain_mask_path, volumes), "file"
    elif mask is None:
        mask, mask_source = find_brain_mask(reference, grid)
    if mask_source != "input" and (mask_error := find_mask_error(mask, reference, grid)):
        raise InputError(
            f"the brain mask from {brain_mask_path or mask_source} does not fit {reference_name}: it {mask_error}. "
            f"Check that {reference_name} shows the whole brain, and pass a mask of it with --brain-mask."
        )
    points = resampling.sample_mask_points(mask, grid)
    # None stands for the identity, with which an image on the output grid is not interpolated.
    registered = _register_volumes(volumes, mask, points) if common_outline is None else dict.fromkeys(volumes)
    transforms = {name: transform or sitk.Euler3DTransform() for name, transform in registered.items()}

    is_grid_kept = mask_source == "input" and np.allclose(grid.affine[:3, :3], LPS_TO_RAS[:3, :3], atol=1e-4)
    output_grid = grid if is_grid_kept else resampling.create_output_grid(mask, grid)
    output_mask = resampling.resample_mask(mask, grid, output_grid)
    images = {
        name: np.where(output_mask, resampling.resample_image(*volume, output_grid, registered[name]), np.float32(0))
        for name, volume in volumes.items()
    }
    output_labels = None
    if labels:
        label_source = _find_label_source(case.labels, labels[1], volumes, transforms, points)
        output_labels = resampling.resample_labels(*labels, output_grid, registered[label_source])

    measurements = Measurements(
        reference_channel=reference_name,
        mask_source=mask_source,
        brain_ml=round(measure_volume_ml(mask, grid), 1),
        slice_thickness_mm={name: round(max(volume[1].spacing), 3) for name, volume in volumes.items()},
        displacement_mm={
            name: round(resampling.measure_distance(transform, sitk.Euler3DTransform(), points), 2)
            for name, transform in transforms.items()
        },
        brain_coverage={
            name: round(
                resampling.measure_coverage(resampling.transform_points(transform, points), volumes[name][1]), 3
            )
            for name, transform in transforms.items()
        },
    )
    stored_mask = reorient_array(mask, grid, reference_grid.orientation)[0]
    prepared = PreparedImages(images, output_labels, output_grid, stored_mask, reference_grid, transforms, measurements)
    if not skip_quality_checks and (messages := _find_result_errors(prepared, output_mask)):
        raise CaseError(case.name, messages)
    return prepared


def _read_volumes(case: CaseFiles) -> tuple[dict[str, Volume], Grid]:
    """Return the sequences, the reference first, and the reference's stored grid.

    They get one orientation, dtype and precision, so that the result does not depend on how the files are stored.
    """
    paths = {str(get_role(channel)): path for channel, path in zip(case.channels, case.images, strict=True) if path}
    grids = {name: read_header(paths[name])[0] for name in REFERENCE_ORDER if name in paths}
    volumes: dict[str, Volume] = {}
    for name, grid in grids.items():
        if name in volumes:
            continue
        _check_extent(name, grid)
        # `read_case` validates the files of one grid together.
        names = [other for other in paths if other not in volumes and not grids[other].describe_mismatch(grid)]
        files = tuple(paths[other] for other in names)
        images = read_case(replace(case, channels=tuple(names), images=files)).images
        arrays, new_grids = zip(*(_reorient_volume(image, grid) for image in images), strict=True)
        for other, array in zip(names, standardize_intensities(arrays), strict=True):
            volumes[other] = array.astype(np.float32, copy=False), new_grids[0]
    return {name: volumes[name] for name in grids}, next(iter(grids.values()))


def _check_extent(name: str, grid: Grid) -> None:
    extents = np.multiply(grid.shape, grid.spacing)
    if min(grid.shape) < MIN_AXIS_SIZE or extents.min() < MIN_EXTENT_MM or extents.max() > MAX_EXTENT_MM:
        raise InputError(
            f"{name} has {format_shape(grid.shape[::-1])} voxels that span {format_shape(extents[::-1])} mm; expected "
            f"at least {MIN_AXIS_SIZE} voxels and {MIN_EXTENT_MM} to {MAX_EXTENT_MM} mm along each axis. Check that "
            "it is a 3D volume, and the spacing and its unit in the header."
        )


def _reorient_volume(array: np.ndarray, grid: Grid) -> Volume:
    view, new_grid = reorient_array(array, grid, ORIENTATION)
    return np.ascontiguousarray(view), resampling.quantize_grid(new_grid)


def _find_common_outline(volumes: Mapping[str, Volume]) -> np.ndarray | None:
    """Return the non-zero voxels of a case that is already co-registered and skull-stripped, or None for any other."""
    images, grids = zip(*volumes.values(), strict=True)
    if len(_list_sequences_on_grid(grids[0], volumes)) < len(volumes):
        return None
    outline = np.any([image != 0 for image in images], axis=0)
    is_prepared = (
        is_clearly_stripped(outline, grids[0])
        and min(map(np.count_nonzero, images)) >= (1 - MAX_OUTLINE_MISMATCH) * np.count_nonzero(outline)
        and not find_quality_errors(images, grids[0], list(volumes), list(volumes))
    )
    return outline if is_prepared else None


def _import_brain_mask(path: Path, volumes: Mapping[str, Volume]) -> np.ndarray:
    """Return the user's mask on the reference's grid. A mask on another sequence's grid moves with that sequence."""
    mask, mask_grid = _reorient_volume(*read_brain_mask(path))
    reference_name, (_, grid) = next(iter(volumes.items()))
    source_name = next(iter(_list_sequences_on_grid(mask_grid, volumes)), reference_name)
    transform = None
    if source_name != reference_name:
        registration = RigidRegistration(*volumes[source_name], mask)
        transform = _register_volume(registration, reference_name, volumes).GetInverse()
    return resampling.resample_mask(mask, mask_grid, grid, transform)


def _list_sequences_on_grid(grid: Grid, volumes: Mapping[str, Volume]) -> list[str]:
    return [name for name, volume in volumes.items() if not grid.describe_mismatch(volume[1])]


def _register_volumes(volumes: Mapping[str, Volume], brain_mask: np.ndarray, points: np.ndarray) -> dict[str, Any]:
    """Return each sequence's transform, or None if it is on the reference's grid and has not moved."""
    reference_name, *moving_names = volumes
    registration = RigidRegistration(*volumes[reference_name], brain_mask)
    names_on_grid = _list_sequences_on_grid(volumes[reference_name][1], volumes)

    def register_sequence(name: str) -> Any:
        transform = _register_volume(registration, name, volumes)
        displacement_mm = resampling.measure_distance(transform, sitk.Euler3DTransform(), points)
        return None if name in names_on_grid and displacement_mm < MIN_DISPLACEMENT_MM else transform

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return {reference_name: None} | dict(zip(moving_names, pool.map(register_sequence, moving_names), strict=True))


def _register_volume(registration: RigidRegistration, name: str, volumes: Mapping[str, Volume]) -> Any:
    if (transform := registration.register_image(*volumes[name])) is None:
        raise InputError(f"the registration of {name} failed: it does not overlap the brain. Check that it is a head.")
    return transform


def _find_label_source(
    path: Path | None, grid: Grid, volumes: Mapping[str, Volume], transforms: Mapping[str, Any], points: np.ndarray
) -> str:
    """Return the sequence on which a label map with `grid` was drawn. The reference wins if several have that grid."""
    reference_name, (_, reference_grid) = next(iter(volumes.items()))
    if not (names := _list_sequences_on_grid(grid, volumes)):
        raise InputError(
            f"{path} is not on the grid of any sequence: compared with {reference_name}, it "
            f"{grid.describe_mismatch(reference_grid)}. Save it on the grid of the sequence that it was drawn on."
        )
    distance_mm = max(resampling.measure_distance(transforms[names[0]], transforms[name], points) for name in names)
    if names[0] != reference_name and distance_mm > MAX_LABEL_AMBIGUITY_MM:
        raise InputError(
            f"{path} may have been drawn on {' or '.join(names)}, which share a grid but are {distance_mm:.0f} mm "
            "apart. Prepare the case without labels, and apply that sequence's .tfm file to them."
        )
    return names[0]


def _find_result_errors(prepared: PreparedImages, output_mask: np.ndarray) -> list[str]:
    names = list(prepared.images)
    messages = find_quality_errors(
        list(prepared.images.values()),
        prepared.grid,
        names,
        ["the prepared image"] * len(names),
        alignment_hint="Registration did not correct it: check that all files show one patient's head.",
    ) or [
        f"{name} covers {coverage:.0%} of the brain; expected at least {MIN_BRAIN_COVERAGE:.0%}. {_OVERRIDE_HINT}"
        for name, coverage in prepared.measurements.brain_coverage.items()
        if coverage < MIN_BRAIN_COVERAGE
    ]
    if prepared.labels is not None and prepared.labels.any():
        fraction = output_mask[prepared.labels != 0].mean()
        if fraction < MIN_LABEL_FRACTION_IN_BRAIN:
            messages.append(
                f"{1 - fraction:.0%} of the labelled voxels are outside the brain mask; expected at most "
                f"{1 - MIN_LABEL_FRACTION_IN_BRAIN:.0%}. Check the label map, or pass --brain-mask. {_OVERRIDE_HINT}"
            )
    return messages
