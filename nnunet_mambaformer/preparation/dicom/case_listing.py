"""List the DICOM cases in a directory, or those whose series the user has named one by one."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mambaformer.datasets.case_discovery import CaseListing
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.file_index import get_role, index_files
from nnunet_mambaformer.datasets.manifest import split_series_reference
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import is_dicom
from nnunet_mambaformer.preparation.dicom import studies
from nnunet_mambaformer.preparation.dicom.headers import Series, Study, read_series
from nnunet_mambaformer.preparation.dicom.redaction import mask_path, mask_paths_in_text
from nnunet_mambaformer.preparation.dicom.sequences import describe_exclusion, find_candidates
from nnunet_mambaformer.preparation.dicom.studies import DicomCase
from nnunet_mambaformer.utils.formatting import format_name_list

# Returns the series in a directory and the damaged files. A manifest's cells share one that caches.
DirectoryReader = Callable[[Path], tuple[list[Series], list[Path]]]
# A patient who has only these is a failed case. Reports, segmentations and screenshots are no case.
_SCAN_MODALITIES = ("CT", "PT", "NM", "OT", "")


@dataclass(frozen=True)
class SeriesOption:
    """One value of --series."""

    case_name: str | None
    channel: str
    selector: str


def parse_series_option(text: str, channels: Sequence[str]) -> SeriesOption:
    match = re.fullmatch(r"(?:([^:=]+):)?([^:=]+)=(.+)", text.strip())
    channels_by_role = {get_role(channel) or channel.casefold(): channel for channel in channels}
    if not match or not (channel := channels_by_role.get(get_role(match[2]) or match[2].casefold())):
        raise InputError(
            f"--series is {text!r}; expected [CASE:]SEQUENCE=SERIES, where SEQUENCE is one of "
            f"{', '.join(channels).lower()} and SERIES is a number, a UID or a description."
        )
    return SeriesOption(match[1], channel, match[3].strip())


def add_dicom_cases(
    listing: CaseListing, root: Path, channels: Sequence[str], options: Sequence[SeriesOption], allow_missing: bool
) -> CaseListing:
    """Return `listing` with one more case for each study in its `dicom_files`, and with its other paths masked."""
    all_series, damaged_paths = read_series(listing.dicom_files)
    series_by_study = studies.group_by_study(all_series)
    mri_studies = {series.study for series in all_series if series.modality == "MR"}
    mri_patients = {study.patient_key for study in mri_studies}
    names = _assign_names(list(series_by_study))
    unused_files = {Path(mask_path(path)): _mask_message(text, path) for path, text in listing.unused_files.items()}
    for study in series_by_study.keys() - mri_studies:
        has_scans = any(series.modality in _SCAN_MODALITIES for series in series_by_study[study])
        if study.patient_key in mri_patients or not has_scans:
            unused_files[Path(names.pop(study))] = "a study without MRI"
    selectors = _assign_selectors(options, {name: series_by_study[study] for study, name in names.items()})

    cases: list[DicomCase] = []
    for study, name in names.items():
        study_series = series_by_study[study]
        selected, errors = studies.select_series(name, study_series, channels, selectors[name], allow_missing)
        if not selected and not errors:
            errors.append(f"no series is {' or '.join(channels)}:{studies.format_series_list(study_series)}")
        errors += _find_damaged_file_errors(damaged_paths, list(selected.values()))
        first_name = min(other_name for other, other_name in names.items() if other.patient_key == study.patient_key)
        patient = studies.get_patient_id(study) or first_name
        case = CaseFiles(name, tuple(channels), (None,) * len(channels), patient=patient, errors=tuple(errors))
        cases.append(studies.create_dicom_case(case, selected, study_series))
        used_uids = {series.uid for series in selected.values()}
        for series in study_series if not errors else ():
            if series.uid not in used_uids:
                reason = describe_exclusion(series) or "not an input channel"
                unused_files[Path(name, series.label.replace("/", "-"))] = reason

    used_directories = {path.parent for case in cases for path in case.image_files}
    series_directories = {path.parent for series in all_series for path in series.files}
    for path in damaged_paths:
        if path.parent in series_directories - used_directories:
            unused_files[Path(mask_path(path))] = "a damaged DICOM file beside unused series"
    other_cases = _mask_volume_cases(listing.cases, cases, list(series_by_study), root, unused_files)
    if lost_paths := [path for path in damaged_paths if path.parent not in series_directories]:
        errors = [studies.format_damaged_files(lost_paths)]
        other_cases.append(CaseFiles("unreadable", tuple(channels), (None,) * len(channels), errors=tuple(errors)))
    if not (all_cases := sorted([*cases, *other_cases], key=lambda case: case.name)):
        raise InputError("The DICOM files in the input contain no scan. For a DICOMDIR, pass its directory.")
    return CaseListing(all_cases, unused_files, listing.dataset_json_files)


def is_dicom_reference(path: Path) -> bool:
    """Return whether a channel's `path` is a DICOM file, or a directory with DICOM and optionally #SERIES."""
    path = split_series_reference(path)[0]
    return any(map(is_dicom, path.rglob("[!.]*"))) if path.is_dir() else path.is_file() and is_dicom(path)


def read_directory(directory: Path) -> tuple[list[Series], list[Path]]:
    index = index_files(directory, accept_dicom=True)
    return read_series(path for paths in index.dicom_files.values() for path in paths)


def resolve_references(case: CaseFiles, references: Sequence[Path | None], read: DirectoryReader) -> CaseFiles:
    """Return `case` with the series that `references` name, one per channel. The study names an unnamed case."""
    selected, errors, study_series = {}, list(case.errors), []
    images = [path if path and path.is_file() and not is_dicom(path) else None for path in references]
    for channel, reference, image in zip(case.channels, references, images, strict=True):
        if reference is None or image:
            continue
        path, selector = split_series_reference(reference)
        if not is_dicom_reference(path):
            errors.append(f"{mask_path(path)} ({channel}) is missing, or contains no DICOM.")
            continue
        all_series, damaged_paths = read(path if path.is_dir() else path.parent)
        if path.is_file():
            all_series = [series for series in all_series if path in series.files]
        role = get_role(channel) or channel
        if (
            selector
            or len({(series.uid, series.number) for series in all_series if not describe_exclusion(series)}) < 2
        ):
            matches = studies.match_series(all_series, selector) if selector else all_series
            matches = studies.narrow_matches(matches, role)
        else:  # A study's directory names no series, so only the headers can identify one.
            matches = find_candidates(all_series).get(role, [])
        if len(matches) != 1 or (not selector and len(studies.group_by_study(all_series)) > 1):
            errors.append(
                f"{mask_path(path)} ({channel}) does not identify one series. Append #NUMBER or #UID of one of these:"
                f"{studies.format_series_list(all_series)}"
            )
            continue
        selected[channel] = matches[0]
        study_series.append(matches[0])
        errors += _find_damaged_file_errors(damaged_paths, matches)
        if not selector and (evidence := studies.describe_missing_end_slices(matches[0])):
            errors.append(
                f"{matches[0].label} appears to be missing a slice: {evidence}. If it is complete, append "
                f"#{matches[0].number} to its path."
            )
    case = replace(case, images=tuple(images), errors=tuple(dict.fromkeys(errors)))
    if not study_series:
        return replace(case, name=case.name or "study")
    study = study_series[0].study
    patient = case.patient or studies.get_patient_id(study) or None
    case = replace(case, name=case.name or studies.get_case_name(study), patient=patient)
    return studies.create_dicom_case(case, selected, study_series)


def _assign_names(all_studies: list[Study]) -> dict[Study, str]:
    """Number the names that are equal, which takes two patients with one study UID."""
    names: dict[Study, str] = {}
    name_counts: dict[str, int] = {}
    for study in sorted(all_studies, key=lambda study: study.patient_key):
        name = studies.get_case_name(study)
        count = name_counts[name.casefold()] = name_counts.get(name.casefold(), 0) + 1
        names[study] = name if count == 1 else f"{name}-{count}"
    return names


def _assign_selectors(
    options: Sequence[SeriesOption], series_by_case: dict[str, list[Series]]
) -> dict[str, dict[str, str]]:
    """Return each case's selector by channel. An option that names a case overrides one that names none."""
    selectors: dict[str, dict[str, str]] = {name: {} for name in series_by_case}
    if len({(option.case_name, option.channel) for option in options}) < len(set(options)):
        raise InputError("--series has two values for one sequence of one case; expected one.")
    for option in sorted(options, key=lambda option: option.case_name is not None):
        channel, selector = option.channel.lower(), option.selector
        if option.case_name:
            if option.case_name not in series_by_case:
                raise InputError(f"--series names an unknown case; expected {format_name_list(series_by_case, 10)}.")
            names = [option.case_name]
        elif selector.isdecimal() and len(series_by_case) > 1:
            raise InputError(
                f"--series {channel}={selector} gives a series number, but the input has {len(series_by_case)} "
                f"studies. Name the case, as in --series {min(series_by_case)}:{channel}={selector}."
            )
        else:
            applies_to_all = selector.casefold() == studies.NO_SERIES or len(series_by_case) == 1
            names = [
                name for name in selectors if applies_to_all or studies.match_series(series_by_case[name], selector)
            ]
            if not names:
                raise InputError(f"--series {channel}=… matches the UID or description of no series in the input.")
        for name in names:
            selectors[name][option.channel] = selector
    return selectors


def _find_damaged_file_errors(damaged_paths: list[Path], used_series: list[Series]) -> list[str]:
    """A damaged file in the directory of a series may be its first or last slice."""
    directories = {path.parent for series in used_series for path in series.files}
    paths = [path for path in damaged_paths if path.parent in directories]
    return [studies.format_damaged_files(paths)] if paths else []


def _mask_volume_cases(
    volume_cases: list[CaseFiles],
    dicom_cases: list[DicomCase],
    all_studies: list[Study],
    root: Path,
    unused_files: dict[Path, str],
) -> list[CaseFiles]:
    """Return the cases that are no by-product of a DICOM study. Add the others to `unused_files` or as label maps."""
    cases: list[CaseFiles] = []
    dicom_names = {case.name for case in dicom_cases}  # An earlier run's prepared images have these names.
    case_counts = Counter(case.directory for case in volume_cases)
    for case in volume_cases:
        directory, paths = case.directory.absolute(), [*case.image_files, *filter(None, [case.labels])]
        indices = [
            index
            for index, dicom_case in enumerate(dicom_cases)
            if dicom_case.directory.is_relative_to(directory)
            or (directory.is_relative_to(dicom_case.directory) and dicom_case.directory != root.absolute())
        ]
        is_attachment = (
            len(indices) == 1 and (case.directory != root or len(volume_cases) == 1) and not case.image_files
        )
        # Such as one converted sequence beside its study. It would be an incomplete case, named after the directory.
        is_partial_copy = (
            bool(case.image_files and case.missing_channels and indices)
            and (len(indices) == 1 or case.directory != root)
            and case_counts[case.directory] == 1
        )
        text = f"{case.name} {os.path.relpath(case.directory, root)}"
        if is_attachment and case.labels and len(case.errors) == 1 and not dicom_cases[indices[0]].labels:
            dicom_cases[indices[0]] = replace(dicom_cases[indices[0]], labels=case.labels)
        elif (
            is_attachment
            or is_partial_copy
            or case.name in dicom_names
            or any(study.redactor.is_named_in(text) for study in all_studies)
        ):
            for path in paths or [case.directory]:
                unused_files[Path(mask_path(path))] = "a further file of a patient whose DICOM is used"
        elif case.errors:
            errors = tuple(_mask_message(message, case.directory) for message in case.errors)
            name = f"{mask_path(case.name)} ({len(cases) + 1})"
            cases.append(CaseFiles(name, case.channels, (None,) * len(case.channels), errors=errors))
        else:
            cases.append(case)
    return cases


def _mask_message(message: str, path: Path) -> str:
    """Mask `path`, its siblings and its children in a message of the volume reader."""
    if os.sep not in message:
        return message
    return mask_paths_in_text(message, [path, path.absolute(), *path.parent.glob("*"), *path.glob("*")])
