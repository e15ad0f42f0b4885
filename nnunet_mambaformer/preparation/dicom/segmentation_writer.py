"""Write a label map as a binary DICOM Segmentation object (PS3.3, A.51) that refers to its source series."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid
from nnunet_mambaformer.imaging.overlay import PALETTE
from nnunet_mambaformer.preparation.dicom.headers import Frame, read_dataset
from nnunet_mambaformer.preparation.dicom.studies import DicomCase
from nnunet_mambaformer.preparation.dicom.volumes import compute_slice_stack
from nnunet_mambaformer.preparation.extra import import_extra
from nnunet_mambaformer.utils.filesystem import atomic_path

SOFTWARE_NAME = "nnunet-mambaformer"
_SERIES_NUMBER_OFFSET = 1000
# The patient and study attributes, by which an archive files the object with its images. They may be empty.
_COPIED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
_ABNORMAL_STRUCTURE = ("49755003", "SCT", "Morphologically Abnormal Structure")
_TISSUE = ("85756007", "SCT", "Tissue")
_SEGMENT_TYPES = {
    "NCR": ("6574001", "SCT", "Necrosis"),
    "ED": ("79654002", "SCT", "Edema"),
    "ET": ("C113842", "NCIt", "Enhancing Lesion"),
}


def write_dicom_seg(
    path: Path, case: DicomCase, labels: np.ndarray, grid: Grid, label_names: Mapping[int, str]
) -> None:
    """Write one segment per entry of `label_names`, numbered from 1 in the order of the label values.

    Args:
        path: The file, which is written atomically. Like the source images, it contains the patient's name.
        case: Its `reference_series` is the source.
        labels: The (z, y, x) label map.
        grid: The grid of `labels`, which must be that of the converted source series.
        label_names: The name of each label value except the background.
    """
    pydicom = import_extra("pydicom")
    if (series := case.reference_series) is None:
        raise InputError("--dicom-seg requires the T1ce as a DICOM series, but it is a volume file.")
    stack = compute_slice_stack(series)
    if mismatch := Grid(labels.shape, grid.affine).describe_mismatch(stack.grid):
        raise ValueError(f"The label map {mismatch}, the grid of {series.label}.")
    source = read_dataset(stack.frames[0].path, stop_before_pixels=True)
    affine, spacing, values = LPS_TO_RAS @ stack.grid.affine, stack.grid.spacing, sorted(label_names)

    # Empty frames are omitted, except two from which readers derive the extent of the volume.
    frame_keys = [
        (segment_number, index)
        for segment_number, value in enumerate(values, 1)
        for index, is_present in enumerate((labels == value).any(axis=(1, 2)))
        if is_present or (segment_number == 1 and index in (0, len(labels) - 1))
    ]
    frame_groups = [
        _create_dataset(
            DerivationImageSequence=[_create_derivation(stack.frames[index], source, stack.offsets is None)],
            FrameContentSequence=[_create_dataset(DimensionIndexValues=[segment_number, index + 1])],
            PlanePositionSequence=[
                _create_dataset(ImagePositionPatient=_format_decimals(affine[:3] @ [0, 0, index, 1]))
            ],
            SegmentIdentificationSequence=[_create_dataset(ReferencedSegmentNumber=segment_number)],
        )
        for segment_number, index in frame_keys
    ]
    directions = (affine[:3, :2] / spacing[:0:-1]).T.ravel()
    slice_spacing, *pixel_spacing = _format_decimals(spacing)
    shared_group = _create_dataset(
        PlaneOrientationSequence=[_create_dataset(ImageOrientationPatient=_format_decimals(directions))],
        PixelMeasuresSequence=[
            _create_dataset(
                PixelSpacing=pixel_spacing, SliceThickness=slice_spacing, SpacingBetweenSlices=slice_spacing
            )
        ],
    )
    instances = [
        _create_dataset(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=uid)
        for uid in dict.fromkeys(frame.instance_uid for frame in stack.frames)
    ]
    dataset = _create_header(source, series.number or 0)
    dataset.update(
        _create_dataset(
            Rows=labels.shape[1],
            Columns=labels.shape[2],
            NumberOfFrames=len(frame_keys),
            SegmentSequence=[_create_segment(number, label_names[value]) for number, value in enumerate(values, 1)],
            ReferencedSeriesSequence=[
                _create_dataset(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=instances)
            ],
            SharedFunctionalGroupsSequence=[shared_group],
            PerFrameFunctionalGroupsSequence=frame_groups,
        )
    )
    # Frames are not padded to whole bytes.
    bits = np.packbits([labels[index] == values[number - 1] for number, index in frame_keys], bitorder="little")
    dataset.add_new("PixelData", "OB", bits.tobytes() + bytes(bits.size % 2))
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    with atomic_path(path) as partial_path:
        dataset.save_as(partial_path, enforce_file_format=True)


def _create_header(source: Any, source_series_number: int) -> Any:
    """Return the attributes that do not depend on the labels or their grid."""
    pydicom, now = import_extra("pydicom"), datetime.now()
    generate_uid = pydicom.uid.generate_uid
    organization = {"DimensionOrganizationUID": generate_uid(None)}
    dimensions = [
        _create_dataset(**organization, DimensionIndexPointer=keyword, FunctionalGroupPointer=group_keyword)
        for keyword, group_keyword in (
            ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
            ("ImagePositionPatient", "PlanePositionSequence"),
        )
    ]
    dataset = _create_dataset(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=pydicom.uid.SegmentationStorage,
        SOPInstanceUID=generate_uid(None),
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=source_series_number + _SERIES_NUMBER_OFFSET,
        SeriesDescription="MambaFormer3D segmentation (research use)",
        InstanceNumber=1,
        Modality="SEG",
        ImageType=["DERIVED", "PRIMARY"],
        **dict.fromkeys(("SeriesDate", "ContentDate"), f"{now:%Y%m%d}"),
        **dict.fromkeys(("SeriesTime", "ContentTime"), f"{now:%H%M%S}"),
        **dict.fromkeys(("Manufacturer", "ManufacturerModelName"), SOFTWARE_NAME),
        DeviceSerialNumber="0",
        SoftwareVersions=version(SOFTWARE_NAME),
        ContentLabel="SEGMENTATION",
        ContentDescription="",
        ContentCreatorName="",
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
        LossyImageCompression=source.get("LossyImageCompression") or "00",
        DimensionOrganizationSequence=[_create_dataset(**organization)],
        DimensionIndexSequence=dimensions,
    )
    for keyword in (*_COPIED_KEYWORDS, *filter(source.get, _OPTIONAL_KEYWORDS)):
        representation, value = pydicom.datadict.dictionary_VR(keyword), source.get(keyword) or ""
        # A name is converted to text so that it is encoded anew. Validation warnings would quote the values.
        value = str(value) if representation == "PN" else value
        dataset.add(pydicom.DataElement(keyword, representation, value, validation_mode=pydicom.config.IGNORE))
    dataset.FrameOfReferenceUID = dataset.FrameOfReferenceUID or generate_uid(None)
    return dataset


def _create_segment(number: int, name: str) -> Any:
    colour = PALETTE[(number - 1) % len(PALETTE)]
    cielab = np.array(Image.new("RGB", (1, 1), colour).convert("LAB").getpixel((0, 0))) * 257  # From 8 to 16 bits.
    return _create_dataset(
        SegmentNumber=number,
        SegmentLabel=name.replace("\\", "/")[:64],
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=SOFTWARE_NAME,
        SegmentedPropertyCategoryCodeSequence=_create_code(*_ABNORMAL_STRUCTURE if name in _SEGMENT_TYPES else _TISSUE),
        SegmentedPropertyTypeCodeSequence=_create_code(*_SEGMENT_TYPES.get(name, _TISSUE)),
        RecommendedDisplayCIELabValue=cielab.tolist(),
    )


def _create_derivation(frame: Frame, source: Any, has_source_pixels: bool) -> Any:
    image = _create_dataset(
        ReferencedSOPClassUID=source.SOPClassUID,
        ReferencedSOPInstanceUID=frame.instance_uid,
        **({} if frame.index is None else {"ReferencedFrameNumber": frame.index + 1}),
        SpatialLocationsPreserved="YES" if has_source_pixels else "NO",
        PurposeOfReferenceCodeSequence=_create_code("121322", "DCM", "Source image for image processing operation"),
    )
    return _create_dataset(
        SourceImageSequence=[image], DerivationCodeSequence=_create_code("113076", "DCM", "Segmentation")
    )


def _create_code(value: str, scheme: str, meaning: str) -> list[Any]:
    return [_create_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _create_dataset(**attributes: object) -> Any:
    dataset = import_extra("pydicom").Dataset()
    dataset.update(attributes)
    return dataset


def _format_decimals(values: Sequence[float] | np.ndarray) -> list[str]:
    return [f"{value:.9g}" for value in values]  # A decimal string has at most 16 characters.
