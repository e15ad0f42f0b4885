import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from nnunet_mambaformer.errors import CaseError
from nnunet_mambaformer.preparation.input_cases import convert_dicom_case, create_input_case, find_input_cases
from tests.preparation.dicom.helpers import (
    PROTOCOLS,
    assert_same_volume,
    create_affine,
    create_nifti,
    create_voxels,
    run_tool,
    write_series,
)


def convert_series(directory):
    case = convert_dicom_case(create_input_case([directory], ["T1"]), directory.with_name("converted"))
    return nib.load(case.images[0])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_geometry_is_read_as_written_and_as_dcm2niix_reads_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    voxels = create_voxels(rng.integers(5, 14, 3), seed)
    affine = create_affine(rng.uniform(0.4, 5, 3) * [1, 1, rng.choice([-1, 1])], rng.uniform(-180, 180, 3))
    write_series(tmp_path / "series", voxels, affine, is_enhanced=seed % 3 == 0, **PROTOCOLS["T1"])
    image = convert_series(tmp_path / "series")
    assert_same_volume(image, create_nifti(voxels, affine))
    assert image.get_data_dtype() == np.int16
    if seed % 3:
        run_tool("dcm2niix", "-f", "reference", "-o", tmp_path, tmp_path / "series")
        assert_same_volume(image, nib.load(tmp_path / "reference.nii"))


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_each_slice_has_its_own_rescale_slope(tmp_path, is_enhanced):
    slopes = [1, 2, 0.5, 1, 30, 1.25, 3]
    write_series(tmp_path / "series", slopes=slopes, is_enhanced=is_enhanced)
    expected = create_voxels() * np.reshape(slopes, (-1, 1, 1))
    assert_same_volume(convert_series(tmp_path / "series"), create_nifti(expected, create_affine()))


@pytest.mark.parametrize("option", ["--jpeg", "--jpegls", "--j2k", "--rle", "--deflated", "--implicit"])
def test_lossless_transfer_syntaxes_give_the_same_voxels(tmp_path, option):
    voxels = create_voxels((5, 40, 36)) // 16
    for path in write_series(tmp_path / "series", voxels):
        run_tool("gdcmconv", option, path, tmp_path / "encoded")
        assert pydicom.dcmread(tmp_path / "encoded").file_meta.TransferSyntaxUID != pydicom.uid.ExplicitVRLittleEndian
        (tmp_path / "encoded").replace(path)
    assert_same_volume(convert_series(tmp_path / "series"), create_nifti(voxels, create_affine()))


@pytest.mark.parametrize("name", ["MR_small_bigendian", "MR_small_jpeg_ls_lossless", "MR_small_jp2klossless"])
def test_files_of_other_encoders_are_decoded(tmp_path, name):
    dataset = pydicom.dcmread(get_testdata_file(f"{name}.dcm", download=False))
    (tmp_path / "series").mkdir()
    for index in range(5):
        dataset.ImagePositionPatient, dataset.InstanceNumber = [0, 0, index], index + 1
        dataset.save_as(tmp_path / f"series/{index}")
    expected = pydicom.dcmread(get_testdata_file("MR_small.dcm", download=False)).pixel_array
    np.testing.assert_array_equal(convert_series(tmp_path / "series").get_fdata().T, [expected] * 5)


def test_files_without_preamble_and_meta_information_are_read(tmp_path):
    for path in write_series(tmp_path / "series"):
        pydicom.dcmwrite(path, pydicom.Dataset(dict(pydicom.dcmread(path).items())), implicit_vr=True)
        assert b"DICM" not in path.read_bytes()
    assert_same_volume(convert_series(tmp_path / "series"), create_nifti(create_voxels(), create_affine()))


@pytest.mark.parametrize("shear", [(0, 0.7), (-0.4, 1.3), (0, -2)])
def test_a_tilted_series_keeps_each_slice_at_its_physical_position(tmp_path, shear):
    affine, voxels = create_affine((0.8, 1.1, 3), (12, -5, 30), shear), create_voxels()
    write_series(tmp_path / "series", voxels, affine)
    image = convert_series(tmp_path / "series")
    np.testing.assert_allclose(nib.affines.voxel_sizes(image.affine), [0.8, 1.1, 3], atol=1e-4)

    def compute_moments(nifti):
        """Linear interpolation preserves each slice's sum and centre of mass."""
        weights = nifti.get_fdata()
        positions = nib.affines.apply_affine(nifti.affine, np.moveaxis(np.indices(weights.shape), 0, -1))
        sums = weights.sum(axis=(0, 1))
        return np.c_[np.log(sums), np.einsum("xyz,xyzi->zi", weights, positions) / sums[:, None]]

    np.testing.assert_allclose(compute_moments(image), compute_moments(create_nifti(voxels, affine)), atol=2e-3)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([4], "missing 1 slice: after slice 4 there is a gap of 4 mm; expected 2 mm"),
        ([1, 2, 9], "missing 3 slices"),
        ([1, 3, 5, 7, 9], "missing slices: its 6 slices are 4 mm apart"),
        ([0], "instance numbers start at 2"),
        ([10], "10 of the 11 images"),
    ],
)
def test_a_missing_slice_is_an_error(tmp_path, indices, message):
    paths = write_series(tmp_path / "series", create_voxels((11, 4, 4)), ImagesInAcquisition=11, **PROTOCOLS["T1"])
    for index in indices:
        paths[index].unlink()
    assert message in "".join(find_input_cases(tmp_path, ["T1"]).cases[0].errors)
    with pytest.raises(CaseError, match=message):
        convert_series(tmp_path / "series")


@pytest.mark.parametrize("index", [0, 3, 6])
def test_a_file_truncated_at_any_byte_is_an_error(tmp_path, index):
    path = write_series(tmp_path / "series", **PROTOCOLS["T1"])[index]
    content = path.read_bytes()
    for size in range(132, len(content), 29):
        path.write_bytes(content[:size])
        with pytest.raises(CaseError):
            convert_dicom_case(find_input_cases(tmp_path / "series", ["T1"]).cases[0], tmp_path / "converted")


def test_uneven_spacing_and_an_unsupported_transfer_syntax_are_named(tmp_path):
    path = write_series(tmp_path / "series")[-1]
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML
    dataset.PixelData = pydicom.encaps.encapsulate([dataset.PixelData])
    dataset.save_as(path)
    with pytest.raises(CaseError, match="unsupported transfer syntax MPEG2"):
        convert_series(tmp_path / "series")
    dataset.ImagePositionPatient[2] += 0.5
    dataset.save_as(path)
    with pytest.raises(CaseError, match=r"2 to 2\.5 mm apart"):
        convert_series(tmp_path / "series")
