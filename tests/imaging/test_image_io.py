import gzip
import itertools
import json
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy.spatial.transform import Rotation

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import LPS_TO_RAS, Grid, reorient_array
from nnunet_mambaformer.imaging.image_io import find_label_values, read_header, read_image, read_labels, write_image

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


def create_random_affine(rng, spacing=(0.7, 1.1, 3.0)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * rng.choice([-1, 1], 3) * spacing
    affine[:3, 3] = rng.uniform(-100, 100, 3)
    return affine


def assert_same_as_itk(array, grid, image):
    np.testing.assert_array_equal(array, sitk.GetArrayFromImage(image))
    affine = LPS_TO_RAS @ grid.affine
    np.testing.assert_allclose(grid.spacing[::-1], image.GetSpacing(), rtol=1e-5)
    np.testing.assert_allclose(affine[:3, 3], image.GetOrigin(), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose((affine[:3, :3] / grid.spacing[::-1]).ravel(), image.GetDirection(), atol=1e-4)


def save_with_forms(path, qform, qform_code, sform, sform_code, units="mm"):
    image = nib.Nifti1Image(VOXELS, None)
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    image.header.set_xyzt_units(units)
    nib.save(image, path)
    return path


@pytest.mark.parametrize("units", ["mm", "unknown", "meter", "micron"])
def test_consistent_headers_match_simpleitk_and_are_written_unchanged(tmp_path, units):
    rng = np.random.default_rng(0)
    for qform_code, sform_code in itertools.product(range(3), range(5)):
        qform = create_random_affine(rng)
        sform = qform if qform_code else create_random_affine(rng)  # A form with code 0 has no meaning.
        path = save_with_forms(tmp_path / "in.nii.gz", qform, qform_code, sform, sform_code, units)
        array, grid = read_image(path)
        assert_same_as_itk(array, grid, sitk.ReadImage(path))
        write_image(tmp_path / "out.nii.gz", array, grid)
        assert_same_as_itk(array, grid, sitk.ReadImage(tmp_path / "out.nii.gz"))
        np.testing.assert_array_equal(nib.load(tmp_path / "out.nii.gz").affine, nib.load(path).affine)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.7, 1.1, 3.0)])
def test_forms_with_different_orientations_are_refused(tmp_path, spacing):
    rng = np.random.default_rng(3)
    qforms = [np.diag([*spacing, 1]), create_random_affine(rng, spacing)]
    flips = [np.diag([*signs, 1]) for signs in itertools.product([1, -1], repeat=3) if -1 in signs]
    changes = [*flips, np.eye(4)[[1, 0, 2, 3]]]
    for qform, change, qform_code, sform_code in itertools.product(qforms, changes, (1, 2), range(1, 5)):
        path = save_with_forms(tmp_path / "image.nii", qform, qform_code, qform @ change, sform_code)
        with pytest.raises(InputError, match=r"image\.nii has a contradictory header: its sform has orientation"):
            read_header(path)


@pytest.mark.parametrize(
    ("qform_code", "sform_code", "row", "column", "value", "message"),
    [
        (0, 2, 2, 2, 3, r"spacing \(1, 1, 3\) mm, its pixdim \(1, 1, 1\) mm"),
        (1, 1, 0, 0, 2, "spacing"),
        (1, 1, 0, 3, 13, "13 mm apart"),
        (1, 2, 1, 3, 13, "13 mm apart"),
        (4, 4, 1, 3, 13, "13 mm apart"),
    ],
)
def test_contradictory_spacing_or_origin_is_refused(tmp_path, qform_code, sform_code, row, column, value, message):
    sform = np.eye(4)
    sform[row, column] = value
    with pytest.raises(InputError, match=message):
        read_image(save_with_forms(tmp_path / "image.nii", np.eye(4), qform_code, sform, sform_code))


def test_valid_differences_between_the_forms_are_accepted(tmp_path):
    template, sheared, rounded = np.diag([1.1, 0.9, 1.05, 1]), np.eye(4), np.eye(4) + 1e-5
    template[:3, 3], sheared[1, 2] = (30, -20, 10), 0.1
    for sform, sform_code in ((template, 4), (sheared, 1), (rounded, 2), (np.zeros((4, 4)), 1)):
        path = save_with_forms(tmp_path / "image.nii", np.eye(4), 1, sform, sform_code)
        assert_same_as_itk(*read_image(path), sitk.ReadImage(path))


@pytest.mark.parametrize("extension", [".NII", ".NII.GZ", ".Nii.Gz", ".MHA", ".NRRD", ".GIPL"])
def test_extensions_are_case_insensitive(tmp_path, extension):
    grid = Grid(VOXELS.shape, LPS_TO_RAS @ np.diag([1, 2, 3, 1]))
    write_image(tmp_path / f"image{extension}", VOXELS, grid)
    assert [path.name for path in tmp_path.iterdir()] == [f"image{extension}"]
    array, actual_grid = read_image(tmp_path / f"image{extension}")
    lower_case_path = (tmp_path / f"image{extension}").rename(tmp_path / f"copy{extension.lower()}")
    assert_same_as_itk(array, actual_grid, sitk.ReadImage(lower_case_path))
    np.testing.assert_array_equal(array, VOXELS)
    assert actual_grid.describe_mismatch(grid) is None


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_reorientation_matches_simpleitk_and_is_invertible(tmp_path, extension):
    rng = np.random.default_rng(1)
    for _ in range(25):
        path = tmp_path / f"image{extension}"
        write_image(path, VOXELS, Grid(VOXELS.shape, create_random_affine(rng)))
        array, grid = read_image(path)
        reoriented, reoriented_grid = reorient_array(array, grid, "RAS")
        assert_same_as_itk(reoriented, reoriented_grid, sitk.DICOMOrient(sitk.ReadImage(path), "RAS"))
        restored, restored_grid = reorient_array(reoriented, reoriented_grid, grid.orientation)
        np.testing.assert_array_equal(restored, VOXELS)
        assert restored_grid.describe_mismatch(grid) is None


def test_unusual_but_valid_files(tmp_path):
    scaled = nib.Nifti1Image(VOXELS / 7 + 3, np.eye(4), dtype=np.int16)
    big_endian = nib.Nifti1Image(VOXELS, np.eye(4), nib.Nifti1Header(endianness=">"))
    extended = nib.Nifti1Image(VOXELS, np.eye(4))
    extended.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 1000))
    for image in (scaled, big_endian, extended, nib.Nifti2Image(VOXELS, np.eye(4))):
        nib.save(image, tmp_path / "image.nii")
        expected, content = nib.load(tmp_path / "image.nii").get_fdata().T, (tmp_path / "image.nii").read_bytes()
        two_members = gzip.compress(content[:500]) + gzip.compress(content[500:])
        for name, data in (
            ("unpacked.nii.gz", content),
            ("packed.NII", gzip.compress(content)),
            ("2.nii.gz", two_members),
        ):
            (tmp_path / name).write_bytes(data)
            np.testing.assert_allclose(read_image(tmp_path / name)[0], expected, rtol=1e-6)


def test_a_tiff_takes_its_spacing_from_the_json_sidecar(tmp_path):
    tifffile.imwrite(tmp_path / "cell_0000.tif", VOXELS, photometric="minisblack")
    (tmp_path / "cell.json").write_text(json.dumps({"spacing": [5, 0.5, 0.25]}))
    array, grid = read_image(tmp_path / "cell_0000.tif")
    np.testing.assert_array_equal(array, VOXELS)
    assert grid.spacing == (5, 0.5, 0.25)


@pytest.mark.parametrize("name", ["image.nii", "image.nii.gz"])
def test_a_file_truncated_at_any_length_is_refused(tmp_path, name):
    write_image(tmp_path / name, VOXELS, Grid(VOXELS.shape, np.eye(4)))
    content = (tmp_path / name).read_bytes()
    for length in range(len(content)):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(InputError, match=name):
            read_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_corruption_raises_only_input_errors_and_gzip_detects_it(tmp_path):
    rng = np.random.default_rng(2)
    for name in ("image.nii", "image.nii.gz"):
        write_image(tmp_path / name, VOXELS, Grid(VOXELS.shape, np.eye(4)))
        content, refusal_count = (tmp_path / name).read_bytes(), 0
        for _ in range(600):
            damaged = bytearray(content)
            for position in rng.integers(min(len(content), 352), size=3):
                damaged[position] = rng.choice([0, 127, 255, rng.integers(256)])
            (tmp_path / name).write_bytes(damaged)
            try:
                array = read_image(tmp_path / name)[0]
            except InputError:
                refusal_count += 1
            else:
                assert name == "image.nii" or np.array_equal(array, VOXELS)
        assert refusal_count > 30


@pytest.mark.parametrize(("shape", "message"), [((2048, 1024, 1025), r"2\^31"), ((2048, 1024, 1024), "truncated")])
def test_a_huge_header_is_refused_unread(tmp_path, shape, message):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "huge.nii.gz")


def test_dicom_gets_a_conversion_hint(tmp_path):
    for name in ("IM0001", "renamed.nii"):
        (tmp_path / name).write_bytes(bytes(128) + b"DICM" + bytes(400))
        with pytest.raises(InputError, match="dcm2niix"):
            read_header(tmp_path / name)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float32", "float64"])
def test_labels_of_any_type(tmp_path, dtype):
    nib.save(nib.Nifti1Image((VOXELS % 3 * 2).astype(dtype), np.eye(4)), tmp_path / "seg.nii")
    labels, _ = read_labels(tmp_path / "seg.nii")
    assert labels.dtype == np.uint8
    assert find_label_values(labels) == {2, 4}
    np.testing.assert_array_equal(labels.T, VOXELS % 3 * 2)


@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf, 65537])
def test_invalid_label_values_are_refused(tmp_path, value):
    nib.save(nib.Nifti1Image(np.full((2, 2, 2), value, np.float32), np.eye(4)), tmp_path / "seg.nii")
    with pytest.raises(InputError, match="whole-number"):
        read_labels(tmp_path / "seg.nii")


def test_grid_mismatches_are_described():
    grid, shifted = Grid((4, 5, 6), np.eye(4)), np.eye(4)
    shifted[0, 3] = 1e-4
    assert Grid((4, 5, 6), shifted).describe_mismatch(grid) is None
    shifted[0, 3] = 0.5
    assert "origin (0.5, 0, 0)" in Grid((4, 5, 6), shifted).describe_mismatch(grid)
    assert "shape (7, 5, 4)" in Grid((4, 5, 7), np.eye(4)).describe_mismatch(grid)
    assert "spacing (1, 1, 2)" in Grid((4, 5, 6), np.diag([1, 1, 2, 1])).describe_mismatch(grid)
    assert "orientation LPS" in Grid((4, 5, 6), LPS_TO_RAS).describe_mismatch(grid)


def test_real_files_read_as_in_simpleitk(real_data):
    for path in [
        *(real_data / "brats2023").rglob("*-[st][e1][gc].nii.gz"),
        *(real_data / "scoring/met_model").iterdir(),
    ]:
        assert_same_as_itk(*read_image(path), sitk.ReadImage(path))


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_a_latin_1_name_is_refused_before_it_aborts_simpleitk(tmp_path):
    path, grid = tmp_path / "Ren\udce9e.nrrd", Grid(VOXELS.shape, np.eye(4))
    with pytest.raises(InputError, match="not UTF-8"):
        write_image(path, VOXELS, grid)
    write_image(tmp_path / "plain.nrrd", VOXELS, grid)
    (tmp_path / "plain.nrrd").rename(path)
    with pytest.raises(InputError, match="not UTF-8"):
        read_image(path)
