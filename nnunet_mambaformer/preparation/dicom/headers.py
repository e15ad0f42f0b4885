"""Read DICOM headers and group their frames into series, whatever the files are named and wherever they are."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mambaformer.preparation.dicom.redaction import Redactor
from nnunet_mambaformer.preparation.extra import import_extra

MIN_SLICE_COUNT = 5
_ORIENTATION_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Study:
    """One patient's visit. `patient_key` is confidential; `redactor` makes the other values safe to show."""

    uid: str
    patient_key: tuple[str, str] = field(repr=False)
    date: str = field(compare=False, repr=False)
    accession_number: str = field(compare=False, repr=False)
    redactor: Redactor = field(compare=False, repr=False)


@dataclass(frozen=True)
class Frame:
    """One slice: a single-frame file, or frame `index` of a multi-frame file. Coordinates are LPS millimetres.

    `orientation` is the direction of a row, then of a column. `pixel_spacing` and `shape` are (y, x). `position` is
    empty if the header has no valid geometry.
    """

    path: Path = field(repr=False)
    index: int | None
    instance_uid: str
    instance_number: int | None
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    shape: tuple[int, int]
    rescale: tuple[float, float]
    image_type: tuple[str, ...]
    echo_time: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """A series or, if it has several echoes or orientations, one of its stacks of parallel slices. Times are in ms.

    Attributes:
        description: The series description or, without one, the protocol name. It is not redacted.
        scanning_sequence: Codes such as SE, GR, IR and EP.
        instance_numbers: Those of the whole series.
        declared_image_count: The header's ImagesInAcquisition.
        orientation_count: The number of slice orientations in the whole series.
    """

    study: Study
    uid: str
    number: int | None
    description: str
    modality: str
    is_colour: bool
    scanning_sequence: frozenset[str]
    repetition_time: float | None
    inversion_time: float | None
    has_contrast_agent: bool
    acquisition_time: str
    slice_spacing: float | None
    declared_image_count: float | None
    frames: tuple[Frame, ...] = ()
    instance_numbers: tuple[int | None, ...] = ()
    orientation_count: int = 1

    @property
    def label(self) -> str:
        """The number and the redacted description: `series 7 "t1_mprage"`."""
        redact_text = self.study.redactor.redact_text
        description = f' "{redact_text(self.description)}"' if self.description else ""
        return f"series {redact_text(self.uid) if self.number is None else self.number}{description}"

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for frame in self.frames))

    @property
    def has_repeated_positions(self) -> bool:
        return _has_repeated_positions(self.frames)


def read_dataset(path: Path, *, stop_before_pixels: bool = False) -> Any:
    """Parse a DICOM file, also one without the preamble."""
    pydicom = import_extra("pydicom")
    # A stream that is opened by its descriptor has no path for pydicom to put into a warning.
    with open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        uids = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = (
            uids.ImplicitVRLittleEndian if is_implicit else uids.ExplicitVRLittleEndian
        )
    return dataset


def read_series(paths: Iterable[Path]) -> tuple[list[Series], list[Path]]:
    """Return the series in these files, ordered by number, and the files whose header cannot be read."""
    pydicom = import_extra("pydicom")
    frames_by_key: dict[tuple[object, ...], dict[object, Frame]] = defaultdict(dict)
    # The stacks of a series may differ in timing, so its attributes are parsed once per kind of frame.
    headers: dict[tuple[object, ...], Series] = {}
    frame_headers: dict[Frame, Series] = {}
    damaged_paths = []
    with pydicom.config.disable_value_validation():  # Its warnings quote the values.
        for path in paths:
            try:
                dataset = read_dataset(path, stop_before_pixels=True)
                class_uid = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
                if class_uid == pydicom.uid.MediaStorageDirectoryStorage:  # A DICOMDIR.
                    continue
                if "Image Storage" in class_uid.name and "Columns" not in dataset:
                    raise EOFError  # pydicom returns the elements before a truncation without an error.
                # De-identification may reuse UIDs, and scanners add objects without pixels to a series.
                keywords = ("PatientID", "PatientName", "StudyInstanceUID", "SeriesNumber")
                key = (dataset.SeriesInstanceUID, "Columns" in dataset, *(str(dataset.get(name)) for name in keywords))
                for index, attributes in _list_frame_attributes(dataset).items():
                    frame = _parse_frame(path, index, attributes)
                    if (kind := (key, frame.orientation, frame.image_type, frame.echo_time)) not in headers:
                        headers[kind] = _parse_series(attributes)
                    frame_headers[frame] = headers[kind]
                    frames_by_key[key].setdefault((frame.instance_uid, index, frame.position), frame)  # Skips copies.
            except Exception:  # A damaged file can make pydicom raise any type.
                damaged_paths.append(path)
    stacks = [stack for frames in frames_by_key.values() for stack in _split_series([*frames.values()], frame_headers)]
    return sorted(stacks, key=lambda series: (series.number or 0, series.uid)), damaged_paths


class _Attributes:
    """Looks up a keyword in several datasets, in order: a frame's functional groups, the shared ones, the file."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets

    def get_values(self, *keywords: str) -> list[Any]:
        """Return the values of the first of `keywords` that is not empty."""
        for keyword in keywords:
            for dataset in self.datasets:
                if keyword in dataset and not (element := dataset[keyword]).is_empty:
                    return list(element.value) if element.VM > 1 or element.VR == "SQ" else [element.value]
        return []

    def get_text(self, *keywords: str) -> str:
        return " ".join(map(str, self.get_values(*keywords))).strip()

    def get_numbers(self, *keywords: str) -> tuple[float, ...]:
        """Return no number if any is invalid."""
        try:
            numbers = tuple(map(float, self.get_values(*keywords)))
        except ValueError:
            return ()
        return numbers if np.isfinite(numbers).all() else ()

    def get_number(self, *keywords: str) -> float | None:
        return next(iter(self.get_numbers(*keywords)), None)

    def get_integer(self, keyword: str) -> int | None:
        return None if (number := self.get_number(keyword)) is None else int(number)


def _list_frame_attributes(dataset: Any) -> dict[int | None, _Attributes]:
    def list_items(groups: Iterable[Any]) -> list[Any]:
        elements = [group[tag] for group in groups for tag in sorted(group.keys()) if not tag.is_private]
        return [element.value[0] for element in elements if element.VR == "SQ" and element.value]

    shared_items = [*list_items(dataset.get("SharedFunctionalGroupsSequence") or ()), dataset]
    if frame_groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        return {index: _Attributes(list_items([group]) + shared_items) for index, group in enumerate(frame_groups)}
    return {None: _Attributes(shared_items)}


def _parse_frame(path: Path, index: int | None, attributes: _Attributes) -> Frame:
    position, orientation, pixel_spacing = map(
        attributes.get_numbers, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    shape = attributes.get_integer("Rows") or 0, attributes.get_integer("Columns") or 0
    has_geometry = (
        (len(position), len(orientation), len(pixel_spacing)) == (3, 6, 2)
        and min(*pixel_spacing, *shape) > 0
        and (index is not None or (attributes.get_integer("NumberOfFrames") or 1) == 1)
    )
    return Frame(
        path,
        index,
        attributes.get_text("SOPInstanceUID"),
        attributes.get_integer("InstanceNumber") if index is None else None,
        position if has_geometry else (),
        orientation,
        pixel_spacing,
        shape,
        (attributes.get_number("RescaleSlope") or 1.0, attributes.get_number("RescaleIntercept") or 0.0),
        tuple(attributes.get_text("FrameType", "ImageType").upper().split()),
        attributes.get_number("EffectiveEchoTime", "EchoTime"),
    )


def _parse_series(attributes: _Attributes) -> Series:
    get_text = attributes.get_text
    names = tuple(map(get_text, ("PatientName", "OtherPatientNames", "PatientBirthName")))
    study = Study(
        get_text("StudyInstanceUID", "StudyDate"),
        (get_text("PatientID"), " ".join(re.findall(r"[^\W_]+", names[0].casefold()))),
        get_text("StudyDate"),
        get_text("AccessionNumber"),
        Redactor(names, get_text("PatientBirthDate")),
    )
    scanning_sequence = set(get_text("ScanningSequence").upper().split())
    scanning_sequence |= {  # The equivalents in an enhanced file.
        code
        for code, keyword, value in (
            ("SE", "EchoPulseSequence", "SPIN"),
            ("GR", "EchoPulseSequence", "GRADIENT"),
            ("EP", "EchoPlanarPulseSequence", "YES"),
            ("IR", "InversionRecovery", "YES"),
        )
        if get_text(keyword) == value
    }
    has_agent = not re.fullmatch(
        r"|no(ne)?|n|n/?a|nativ?e?|(no|without) contrast|[-0. ]+(ml|cc)?", get_text("ContrastBolusAgent"), re.I
    ) or bool(attributes.get_values("ContrastBolusAgentSequence"))
    return Series(
        study,
        get_text("SeriesInstanceUID"),
        attributes.get_integer("SeriesNumber"),
        get_text("SeriesDescription", "ProtocolName"),
        get_text("Modality"),
        (attributes.get_integer("SamplesPerPixel") or 1) > 1 or "PALETTE" in get_text("PhotometricInterpretation"),
        frozenset(scanning_sequence),
        attributes.get_number("RepetitionTime"),
        attributes.get_number("InversionTimes", "InversionTime"),
        has_agent and get_text("ContrastBolusAgentAdministered") != "NO",
        get_text("AcquisitionDateTime") or get_text("AcquisitionDate") + get_text("AcquisitionTime"),
        attributes.get_number("SpacingBetweenSlices"),
        attributes.get_number("ImagesInAcquisition"),
    )


def _split_series(frames: list[Frame], frame_headers: Mapping[Frame, Series]) -> list[Series]:
    """Separate orientations and then, if positions repeat, echoes and image types. Drop embedded localizer images."""
    frames_by_orientation: dict[tuple[float, ...], list[Frame]] = defaultdict(list)
    for frame in (frame for frame in frames if frame.position):
        matches = (
            orientation
            for orientation in frames_by_orientation
            if np.abs(np.subtract(orientation, frame.orientation)).max() < _ORIENTATION_TOLERANCE
        )
        frames_by_orientation[next(matches, frame.orientation)].append(frame)
    stacks: dict[object, list[Frame]] = defaultdict(list)
    for orientation, parallel_frames in frames_by_orientation.items():
        is_repeated = _has_repeated_positions(parallel_frames)
        for frame in parallel_frames:
            stacks[(orientation, frame.echo_time, frame.image_type) if is_repeated else orientation].append(frame)
    volumes = [stack for stack in stacks.values() if len(stack) >= MIN_SLICE_COUNT]
    # Frames without geometry stay in each volume, so that they are an error instead of a missing end slice.
    invalid_frames = [frame for frame in frames if not frame.position and "SECONDARY" not in frame.image_type]
    volumes = [[*volume, *invalid_frames] for volume in volumes] or [max(stacks.values(), key=len, default=frames)]
    return [
        replace(
            frame_headers[volume[0]],
            frames=tuple(volume),
            instance_numbers=tuple(frame.instance_number for frame in frames),
            orientation_count=len(frames_by_orientation),
        )
        for volume in volumes
    ]


def _has_repeated_positions(frames: Sequence[Frame]) -> bool:
    positions = [tuple(round(value, 2) for value in frame.position) for frame in frames if frame.position]
    return len(set(positions)) < len(positions)
