import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from skimage.color import rgb2lab

from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import read_header
from nnunet_mambaformer.imaging.overlay import PALETTE
from nnunet_mambaformer.preparation.dicom.segmentation_writer import write_dicom_seg
from nnunet_mambaformer.preparation.input_cases import convert_dicom_case, find_input_cases
from tests.preparation.dicom.helpers import (
    PATIENT,
    PROTOCOLS,
    assert_same_volume,
    create_affine,
    create_voxels,
    run_tool,
    write_series,
    write_study,
)

LABEL_NAMES = {1: "NCR", 2: "ED", 4: "ET"}
GEOMETRIES = {
    "axial": create_affine(),
    "non-square": create_affine((0.5, 0.9, 4)),
    "reversed": create_affine((1, 1, -2)),
    "sagittal": create_affine((1, 1.2, -1.5), (-90, 0, 90)),
    "oblique": create_affine((0.7, 0.9, 3), (17, -24, 8)),
    "tilted": create_affine((0.7, 0.9, 3), (15, 0, 0), (0.2, 0.9)),
}


def compute_labels(voxels):
    """Derive labels from the intensities, so that any flip or shift between the image and the SEG shows."""
    return np.array([0, 0, 1, 2, 4], np.uint8)[np.asarray(voxels).astype(int) % 5]


def write_segmentation(tmp_path, affine, voxels, **options):
    """Return the source files, the label map as a NIfTI image, and the SEG's path."""
    write_study(tmp_path / "study", ["T1", "T2", "FLAIR"])
    paths = write_series(tmp_path / "study", voxels, affine, **PROTOCOLS["T1ce"], **options)
    (case,) = find_input_cases(tmp_path / "study").cases
    t1ce_path = convert_dicom_case(case, tmp_path / "converted").images[1]
    t1ce = nib.load(t1ce_path)
    labels = compute_labels(t1ce.dataobj)
    write_dicom_seg(tmp_path / "seg.dcm", case, labels.T, read_header(t1ce_path)[0], LABEL_NAMES)
    return paths, nib.Nifti1Image(labels, t1ce.affine), tmp_path / "seg.dcm"


def read_with_dcmqi(path):
    run_tool(
        "segimage2itkimage", "--inputDICOM", path, "--outputDirectory", path.parent, "-t", "nii", "--mergeSegments"
    )
    image = nib.load(path.with_name("1.nii.gz"))
    return nib.Nifti1Image(np.array([0, *LABEL_NAMES], np.uint8)[np.asarray(image.dataobj)], image.affine)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_dcmqi_reads_the_same_voxels_at_the_same_positions(tmp_path, name):
    voxels = create_voxels()
    voxels[[0, 3, 6]] = 5  # Slices without a label.
    _, expected, path = write_segmentation(tmp_path, GEOMETRIES[name], voxels)
    assert_same_volume(read_with_dcmqi(path), expected)


@pytest.mark.parametrize("value", [5, 8])
def test_an_empty_mask_and_empty_segments_are_valid(tmp_path, value):
    voxels = np.full((7, 9, 11), 10, np.int16)
    voxels[2, 3, 4] = value
    _, expected, path = write_segmentation(tmp_path, GEOMETRIES["oblique"], voxels)
    assert_same_volume(read_with_dcmqi(path), expected)
    assert [segment.SegmentLabel for segment in pydicom.dcmread(path).SegmentSequence] == ["NCR", "ED", "ET"]


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("name", ["reversed", "oblique"])
def test_each_frame_overlays_the_source_image_that_it_refers_to(tmp_path, name, is_enhanced):
    paths, _, path = write_segmentation(tmp_path, GEOMETRIES[name], create_voxels(), is_enhanced=is_enhanced)
    seg, sources = pydicom.dcmread(path), {source.SOPInstanceUID: source for source in map(pydicom.dcmread, paths)}
    assert seg.NumberOfFrames == 21
    for pixels, group in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        reference = group.DerivationImageSequence[0].SourceImageSequence[0]
        source = sources[reference.ReferencedSOPInstanceUID]
        image = source.pixel_array[reference.ReferencedFrameNumber - 1] if is_enhanced else source.pixel_array
        value = list(LABEL_NAMES)[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        np.testing.assert_array_equal(pixels, compute_labels(image) == value)
    (series,) = seg.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == source.SeriesInstanceUID != seg.SeriesInstanceUID
    assert {item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence} == set(sources)
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", *PATIENT):
        assert seg[keyword].value == source[keyword].value
    types = [segment.SegmentedPropertyTypeCodeSequence[0].CodeValue for segment in seg.SegmentSequence]
    assert types[:2] == [codes.SCT.Necrosis.value, codes.SCT.Edema.value]
    colours = np.array([segment.RecommendedDisplayCIELabValue for segment in seg.SegmentSequence])
    np.testing.assert_allclose(colours / [655.35, 257, 257] - [0, 128, 128], rgb2lab(np.uint8(PALETTE[:3])), atol=8)


def test_labels_on_another_grid_are_refused(tmp_path):
    write_study(tmp_path)
    (case,) = find_input_cases(tmp_path).cases
    with pytest.raises(ValueError, match="the grid of series 5"):
        write_dicom_seg(tmp_path / "seg", case, np.zeros((7, 9, 11)), Grid((7, 9, 11), np.eye(4)), LABEL_NAMES)
