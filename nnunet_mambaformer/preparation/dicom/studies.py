"""Turn DICOM studies into cases: select each channel's series, and derive a name that identifies no person."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mambaformer.brats.editions import REFERENCE_ORDER
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.file_index import get_role
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.preparation.dicom.headers import Series, Study
from nnunet_mambaformer.preparation.dicom.redaction import MASK, mask_path
from nnunet_mambaformer.preparation.dicom.sequences import describe_exclusion, find_candidates, is_unidentified
from nnunet_mambaformer.preparation.dicom.volumes import EXPORT_HINT, compute_slice_stack, describe_missing_end_slices
from nnunet_mambaformer.utils.formatting import format_count, format_name_list

NO_SERIES = "none"


@dataclass(frozen=True, repr=False)
class DicomCase(CaseFiles):
    """A case with DICOM channels. `images` has each series' first file. Never show its paths: they may hold names.

    Attributes:
        series: Each channel's series, or None if the channel is missing or is a volume file.
        source_columns: Redacted header values that identify the study and its series, for tables.
    """

    series: tuple[Series | None, ...] = ()
    source_columns: dict[str, str] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return f"DicomCase({self.name!r})"

    @property
    def image_files(self) -> list[Path]:
        """Every file of every channel."""
        paths = [path for series in self.series if series for path in series.files]
        return list(dict.fromkeys([*filter(None, self.images), *paths]))

    @property
    def reference_series(self) -> Series | None:
        """The series that the labels are computed on: the T1ce or, if it is missing, the T1, FLAIR or T2."""
        roles = [get_role(channel) for channel in self.channels]
        indices = [*(roles.index(role) for role in REFERENCE_ORDER if role in roles), *range(len(roles))]
        return next((self.series[index] for index in indices if self.images[index]), None)


def group_by_study(all_series: Sequence[Series]) -> dict[Study, list[Series]]:
    studies = defaultdict(list)
    for series in all_series:
        studies[series.study].append(series)
    return studies


def get_patient_id(study: Study) -> str:
    """Return the redacted patient ID as a part of a file name. It is empty if nothing remains."""
    return re.sub(r"[^A-Za-z0-9-]+", "-", study.redactor.redact_text(study.patient_key[0])).strip("-")[:64]


def get_case_name(study: Study) -> str:
    """Return PATIENTID_DATE_HASH. It depends on no other study, so it is the same in every run."""
    date = re.sub(r"\D", "", study.redactor.redact_text(study.date))[:8]
    uid_hash = hashlib.sha256(study.uid.encode(errors="replace")).hexdigest()[:6]
    return "_".join(filter(None, [re.sub("-+", "-", get_patient_id(study)) or "study", date, uid_hash]))


def match_series(all_series: Sequence[Series], selector: str) -> list[Series]:
    """Return the series whose number, UID or description, as stored or as shown, is `selector`."""
    return [
        series
        for series in all_series
        if (selector.isdecimal() and int(selector) == series.number)
        or selector.casefold()
        in (series.uid, series.description.casefold(), series.study.redactor.redact_text(series.description).casefold())
    ]


def select_series(
    name: str, all_series: Sequence[Series], channels: Sequence[str], selectors: Mapping[str, str], allow_missing: bool
) -> tuple[dict[str, Series], list[str]]:
    """Return the series of each channel that has exactly one, and the errors of the others.

    Args:
        name: The case name, for the messages.
        all_series: The series of one study.
        channels: The required channels.
        selectors: The user's choice by channel: a number, a UID, a description or `NO_SERIES`.
        allow_missing: A channel without a series is no error, unless an unidentified series could be that channel.
    """
    candidates = find_candidates(all_series)
    selected: dict[str, Series] = {}
    errors = []
    for channel in sorted(channels, key=lambda channel: channel not in selectors):
        role, selector = get_role(channel) or channel, selectors.get(channel)
        hint = f"--series {name}:{channel.lower()}=NUMBER"
        if selector and selector.casefold() == NO_SERIES:
            errors += [] if allow_missing else [f"{channel} is set to {NO_SERIES}, but the model requires it."]
            continue
        chosen_series = [selected[other] for other in selectors if other in selected]
        matches = [series for series in candidates.get(role, []) if series not in chosen_series]
        if selector:
            matches = narrow_matches(match_series(all_series, selector), role)
        elif not matches and allow_missing:
            matches = [series for series in all_series if is_unidentified(series) and series not in chosen_series]
            if not matches:
                continue
            errors.append(
                f"no series is identified as {channel}, but these could be it:{format_series_list(matches)}\n"
                f"Select one with {hint}, or omit it with --series {name}:{channel.lower()}={NO_SERIES}."
            )
            continue
        if len(matches) == 1:
            selected[channel] = matches[0]
        elif matches:
            errors.append(
                f"{len(matches)} series could be {channel}:{format_series_list(matches)}\nSelect one with {hint}."
            )
        else:
            cause = "matches its --series" if selector else "is identified as that sequence"
            errors.append(f"{channel} is missing: no series {cause}. If the study has one, select it with {hint}.")
    if any(not candidates.get(get_role(channel) or channel) or channel in selectors for channel in channels) and errors:
        errors.append(f"the study has these series:{format_series_list(all_series)}")
    for channel, series in selected.items():
        if channel not in selectors and (evidence := describe_missing_end_slices(series)):
            errors.append(
                f"{series.label} appears to be missing a slice: {evidence}. {EXPORT_HINT} If it is complete, select "
                f"it with --series {name}:{channel.lower()}={series.number}."
            )
    return selected, errors


def narrow_matches(matches: list[Series], role: str) -> list[Series]:
    """Reduce several series that the user's choice covers, such as two echoes, to those that could be `role`."""
    if len(matches) < 2:
        return matches
    return find_candidates(matches).get(role) or list(filter(is_unidentified, matches)) or matches


def create_dicom_case(case: CaseFiles, selected: Mapping[str, Series], study_series: Sequence[Series]) -> DicomCase:
    """Return `case` with the `selected` series as channels, and with the errors that their headers show."""
    errors = list(case.errors)
    for series in dict.fromkeys(selected.values()):
        if len(channels := [channel for channel in selected if selected[channel] is series]) > 1:
            errors.append(f"{series.label} is both {' and '.join(channels)}. Select another series with --series.")
        try:
            compute_slice_stack(series)
        except InputError as error:
            errors.append(str(error))
    if len({series.study.patient_key for series in selected.values()}) > 1:
        errors.append("its series have different patient IDs or names; expected one patient. Check their directories.")
    study = study_series[0].study
    directory = Path(os.path.commonpath([series.files[0].absolute().parent for series in study_series]))
    columns = {
        "patient_id": study.patient_key[0],
        "study_date": study.date,
        "accession_number": study.accession_number,
        "study_uid": study.uid,
    }
    columns = {column: study.redactor.redact_text(value) for column, value in columns.items()}
    columns["source_directory"] = study.redactor.redact_text(mask_path("/".join(directory.parts[1:][-3:])))
    for channel in case.channels:
        label = selected[channel].label if channel in selected else ""
        columns[f"{channel.lower()}_series"] = label.removeprefix("series ").replace('"', "")
    images = tuple(
        selected[channel].files[0] if channel in selected else path
        for channel, path in zip(case.channels, case.images, strict=True)
    )
    return DicomCase(
        **vars(replace(case, images=images, directory=directory, errors=tuple(errors))),
        series=tuple(map(selected.get, case.channels)),
        source_columns={column: "" if value == MASK else value for column, value in columns.items()},
    )


def format_series_list(all_series: Sequence[Series]) -> str:
    """Return one indented line per series, each starting with a line break."""
    lines = []
    for series in all_series:
        frame = series.frames[0]
        times = {"TR": series.repetition_time, "TE": frame.echo_time, "TI": series.inversion_time}
        is_number_shared = any(other.number == series.number and other.uid != series.uid for other in all_series)
        details = [
            format_count(len(series.frames), "image"),
            _get_plane_name(frame.orientation) if frame.position else None,
            *(f"{name} {time:g} ms" for name, time in times.items() if time),
            "contrast agent" if series.has_contrast_agent else None,
            f"UID {series.study.redactor.redact_text(series.uid)}" if is_number_shared else None,
            describe_exclusion(series),
        ]
        lines.append(f"\n  {series.label}: {', '.join(filter(None, details))}")
    return "".join(lines)


def format_damaged_files(paths: Sequence[Path]) -> str:
    names = format_name_list(mask_path(Path(*path.parts[-3:])) for path in paths)
    return f"the DICOM header of {names} is damaged or cannot be opened. Export the files again, or remove them."


def _get_plane_name(orientation: Sequence[float]) -> str:
    # The normal is closest to the patient axis on which the two in-plane directions have the least weight.
    weights = [orientation[axis] ** 2 + orientation[axis + 3] ** 2 for axis in range(3)]
    return ("sagittal", "coronal", "axial")[weights.index(min(weights))]
