"""List the cases in a directory or a manifest, for every command, without reading voxels.

A case that cannot be used is listed too, with its errors, so that the caller can report it and continue:

    for case in find_cases(directory).cases:
        try:
            case_images = read_case(case)
        except CaseError as error:
            ...
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.brats.grades import find_grades
from nnunet_mambaformer.datasets.case_files import CaseFiles, assign_channels
from nnunet_mambaformer.datasets.case_grouping import group_files
from nnunet_mambaformer.datasets.case_names import get_directory_path
from nnunet_mambaformer.datasets.dataset_json_lookup import DatasetJsonLookup
from nnunet_mambaformer.datasets.file_index import IndexedFile, index_files, parse_file_name
from nnunet_mambaformer.datasets.manifest import ManifestRow, read_manifest
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import read_header
from nnunet_mambaformer.utils.formatting import format_count, format_name_list

_MAX_LISTED_PATH_COUNT = 50


@dataclass(frozen=True)
class CaseListing:
    """The cases sorted by name, the reason for each unused path, and the dataset.json files that were read.

    With `accept_dicom`, `dicom_files` lists the DICOM files that belong to none of the cases.
    """

    cases: list[CaseFiles]
    unused_files: dict[Path, str] = field(default_factory=dict)
    dataset_json_files: list[Path] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)


def find_cases(
    source: Path | None,
    channels: Sequence[str] = CHANNELS,
    suffix: str | None = None,
    *,
    manifest: Path | None = None,
    exclude_directory: Path | None = None,
    allow_missing: bool = False,
    accept_dicom: bool = False,
) -> CaseListing:
    """List the cases, including those with errors. Raise `InputError` if no case has an image.

    Args:
        source: A directory with one case or many, or one file with all channels. Optional with `manifest`.
        channels: The required channels, in order. Modalities match under any known name, so "t1gd" finds `CASE-t1c`.
        suffix: A file extension to accept besides the usual ones.
        manifest: A CSV file that lists the cases. The other volumes in `source` are then unused.
        exclude_directory: A subdirectory to skip, such as the caller's output directory.
        allow_missing: List a case that has only some of the channels without an error.
        accept_dicom: Return DICOM files instead of reporting them as errors.
    """
    channels = tuple(channels)
    if manifest:
        manifest = Path(manifest).expanduser()
        rows, unused_columns = read_manifest(manifest, channels, source)
        files = index_files(source, suffix, exclude_directory, accept_dicom=accept_dicom).files if source else []
        listing = _list_manifest_cases(manifest, rows, source, channels, files, allow_missing)
        if unused_columns:
            listing.unused_files[manifest] = f"the columns {', '.join(unused_columns)}"
        return listing
    if source is None:
        raise InputError("No input was given. Pass the directory of the cases, or --manifest.")
    index = index_files(source, suffix, exclude_directory, accept_dicom=accept_dicom)
    if "ct" in map(str.lower, channels):  # For a CT model, ct1 is not HD-GLIO's name for T1ce.
        index.files = [
            replace(file, prefix=file.stem, role=None) if file.role == "T1ce" else file for file in index.files
        ]
    groups, unused_files = group_files(index, lambda file: _is_whole_case(file, len(channels)))
    dicom_files = [
        path for directory, paths in index.dicom_files.items() if directory not in unused_files for path in paths
    ]
    if not dicom_files and not any(group.images for group in groups):
        raise InputError("\n".join([f"Found no case in {source}.", *(group.errors[0] for group in groups[:3])]))
    lookup = DatasetJsonLookup(index.root)
    grades = find_grades({group.name: group.images[0].path for group in groups if group.images}, index.grade_tables)
    cases = []
    for group in groups:
        stored_channels = lookup.find_channel_names(group.directory)
        if not stored_channels and not any(isinstance(file.role, str) for file in group.images):
            stored_channels = lookup.find_channel_names_above_root(channels)
        case = assign_channels(group, channels, stored_channels, allow_missing)
        grade, patient = lookup.find_case_metadata(case.name, case.labels.parent if case.labels else case.directory)
        cases.append(replace(case, grade=grades.get(case.name, grade), patient=patient or group.patient))
        used_paths = {*case.images, case.labels}
        if not case.errors:
            unused_files |= {file.path: "not an input channel" for file in group.images if file.path not in used_paths}
    return CaseListing(cases, unused_files, sorted(lookup.contents), dicom_files)


def create_case(files: Sequence[Path | None], channels: Sequence[str] = CHANNELS, name: str | None = None) -> CaseFiles:
    """Return a case with one file or None per channel. By default the first file or its directory names it."""
    if len(files) != len(channels):
        raise InputError(f"Got {len(files)} files; expected {len(channels)}, for {', '.join(channels)}.")
    if (first_path := next(filter(None, files), None)) is None:
        raise InputError(f"Got no file; expected one for each of {', '.join(channels)}.")
    file = parse_file_name(first_path)
    default_name = (file.prefix or get_directory_path(file.directory.resolve(), Path())[0]) if file else first_path.stem
    return CaseFiles(name or default_name, tuple(channels), tuple(files), directory=first_path.parent)


def format_unused_files(unused_files: Mapping[Path, str]) -> list[str]:
    """Return one line per path or, for many paths, one per reason and kind of file name."""
    paths_by_kind: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path, reason in unused_files.items():
        kind = str(path) if len(unused_files) <= _MAX_LISTED_PATH_COUNT else re.sub(r"^.*\d{3}|\d+", "", path.name)
        paths_by_kind[reason, kind].append(path)
    lines = [f"  {format_name_list(paths)}: {reason}." for (reason, _), paths in sorted(paths_by_kind.items())]
    return [f"Not used ({format_count(len(unused_files), 'path')}):", *lines] if lines else []


def _list_manifest_cases(
    manifest: Path,
    rows: list[ManifestRow],
    source: Path | None,
    channels: tuple[str, ...],
    files: list[IndexedFile],
    allow_missing: bool,
) -> CaseListing:
    lookup, cases = DatasetJsonLookup(source), []
    for row in sorted(rows, key=lambda row: row.name):
        location = f"line {row.line_number} of {manifest}"
        errors = [
            f"{channel} is missing: {location} has an empty cell."
            if path is None
            else f"{path} ({channel}) is missing."
            for channel, path in zip(channels, row.images, strict=True)
            if (not path.exists() if path else not (allow_missing and any(row.images)))
        ]
        images = tuple(path if path and path.exists() else None for path in row.images)
        if row.labels:
            lookup.find_paths(row.labels.parent)
        cases.append(
            CaseFiles(row.name, channels, images, None, row.labels, row.grade, row.patient, manifest.parent, (*errors,))
        )
    listed_paths = {path.resolve() for row in rows for path in row.all_files}
    unused_files = {
        file.path: "not listed in the manifest" for file in files if file.path.resolve() not in listed_paths
    }
    return CaseListing(cases, unused_files, sorted(lookup.contents))


def _is_whole_case(file: IndexedFile, channel_count: int) -> bool:
    if file.directory.name.lower() in ("imagestr", "imagests"):
        return True
    try:
        return read_header(file.path)[1] == channel_count
    except InputError:
        return True  # `read_case` reports the error.
