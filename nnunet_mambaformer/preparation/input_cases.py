"""List cases whose channels are volume files or DICOM series, and convert the series to NIfTI files."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.datasets.case_discovery import CaseListing, create_case, find_cases
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.manifest import read_manifest
from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.imaging.image_io import write_image
from nnunet_mambaformer.preparation.dicom import case_listing
from nnunet_mambaformer.preparation.dicom.case_listing import is_dicom_reference
from nnunet_mambaformer.preparation.dicom.redaction import mask_path
from nnunet_mambaformer.preparation.dicom.studies import DicomCase
from nnunet_mambaformer.preparation.dicom.volumes import read_volume
from nnunet_mambaformer.preparation.incomplete_cases import reject_ambiguous_cases

__all__ = ["DicomCase", "convert_dicom_case", "create_input_case", "find_input_cases", "is_dicom_reference"]


def find_input_cases(
    source: Path | None,
    channels: Sequence[str] = CHANNELS,
    suffix: str | None = None,
    *,
    manifest: Path | None = None,
    exclude_directory: Path | None = None,
    allow_missing: bool = False,
    series: Sequence[str] = (),
) -> CaseListing:
    """Like `find_cases`, but each DICOM study is a `DicomCase`. Only headers are read.

    `series` has the values of --series, each `[CASE:]SEQUENCE=SERIES`. If there is DICOM, all paths in the errors and
    in `unused_files` are masked.
    """
    options = [case_listing.parse_series_option(text, channels) for text in series]
    listing = find_cases(
        source,
        channels,
        suffix,
        manifest=manifest,
        exclude_directory=exclude_directory,
        allow_missing=allow_missing,
        accept_dicom=True,
    )
    if allow_missing and not manifest:
        listing = reject_ambiguous_cases(listing)
    if source and listing.dicom_files:
        return case_listing.add_dicom_cases(listing, source, channels, options, allow_missing)
    if options:
        raise InputError(
            "--series applies only to an INPUT directory with DICOM. In a manifest, write DIRECTORY#SERIES."
        )
    return _resolve_manifest(listing, Path(manifest).expanduser(), source, allow_missing) if manifest else listing


def create_input_case(
    files: Sequence[Path | None], channels: Sequence[str] = CHANNELS, name: str | None = None
) -> CaseFiles:
    """Like `create_case`, but an entry of `files` may be a DICOM file, a directory or `DIRECTORY#SERIES`."""
    case = create_case(files, channels, name)
    if not any(is_dicom_reference(path) for path in files if path):
        return case
    return case_listing.resolve_references(replace(case, name=name or ""), files, cache(case_listing.read_directory))


def convert_dicom_case(case: CaseFiles, directory: Path) -> CaseFiles:
    """Write each series of a `DicomCase` to a NIfTI file in `directory`, and return the case of those files.

    Any other case is returned as is. The files hold only voxels and geometry. Raises `CaseError`. Thread-safe.
    """
    if not isinstance(case, DicomCase):
        return case
    if case.errors:
        raise CaseError(case.name, case.errors)
    directory.mkdir(parents=True, exist_ok=True)
    images, errors = list(case.images), []
    for index, series in enumerate(case.series):
        if series and images[index]:
            # Later errors show this name, so it has the series number.
            images[index] = path = directory / f"series{series.number or 0}_{case.channels[index].lower()}.nii"
            try:
                write_image(path, *read_volume(series))
            except InputError as error:
                errors.append(str(error))
    if errors:
        raise CaseError(case.name, errors)
    values = {field.name: getattr(case, field.name) for field in fields(CaseFiles)}
    return replace(CaseFiles(**values), images=tuple(images), directory=directory)


def _resolve_manifest(listing: CaseListing, manifest: Path, source: Path | None, allow_missing: bool) -> CaseListing:
    rows = {row.name: row for row in read_manifest(manifest, listing.cases[0].channels, source)[0]}
    dicom_names = {name for name, row in rows.items() if any(is_dicom_reference(path) for path in row.images if path)}
    if not dicom_names:
        return listing
    cases, read_directory = [], cache(case_listing.read_directory)
    for case in listing.cases:
        row = rows[case.name]
        if case.name in dicom_names or case.errors:
            errors = tuple(
                f"{channel} is missing: line {row.line_number} of the manifest has an empty cell."
                for channel, path in zip(case.channels, row.images, strict=True)
                if not path and not (allow_missing and any(row.images))
            )
            case = case_listing.resolve_references(replace(case, errors=errors), row.images, read_directory)
        cases.append(case)
    unused_files = {Path(mask_path(path)): reason for path, reason in listing.unused_files.items()}
    return replace(listing, cases=cases, unused_files=unused_files)
