"""`segment` on images as scanned, on DICOM and on incomplete cases."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from nnunet_mambaformer import InputError, Segmenter, segment
from nnunet_mambaformer.datasets.label_discovery import find_predictions
from tests.inference.helpers import edit_json, list_images, read_volumes, read_voxels, run_cli
from tests.preparation.dicom.helpers import PROTOCOLS, assert_same_volume, write_case_as_dicom, write_series
from tests.preparation.dicom.test_segmentation_writer import read_with_dcmqi
from tests.preparation.moved_cases import compute_dice, write_moved_case

PRIVATE_WORDS = ("mueller", "müller", "erika", "19640812", "1964-08-12")


@pytest.fixture
def study(cases, tmp_path):
    """The first case as DICOM, in directories that are named after the patient."""
    directory = tmp_path / "Mueller_export" / "Mueller_Erika_19640812"
    write_case_as_dicom(cases[0], directory)
    return directory


@pytest.fixture
def dropout_segmenter(results):
    edit_json(
        results / "plans.json",
        lambda plans: plans["configurations"]["trained"]["mambaformer"].update(modality_dropout=0.25),
    )
    return Segmenter(results, 0, device="cpu")


def assert_no_private_words(output, *messages):
    """Search every name and file. Only the content of a DICOM SEG identifies the patient, as its standard requires."""
    paths = list(output.rglob("*"))
    contents = [str(item).encode() for item in (*messages, *(path.relative_to(output) for path in paths))]
    for path in paths:
        if path.is_file() and path.suffix != ".dcm":
            contents.append(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    for word in PRIVATE_WORDS:
        for encoding in ("utf-8", "latin-1"):
            assert not any(word.encode(encoding) in content.lower() for content in contents), word


def test_prepared_results_are_on_the_grid_of_the_t1ce(model_file, segmenter, tmp_path):
    case = write_moved_case(tmp_path / "scans" / "patient")
    source, output = case.directory.parent, case.directory.parent / "output"
    assert "--prepare" in segment(source, segmenter, output).failed["patient"]
    result = run_cli("segment", source, "-m", model_file, "-o", output, "--prepare", "--probabilities", "--device=cpu")
    assert result.exit_code == 0, result.output
    t1ce, saved = nib.load(case.get_path("t1ce")), nib.load(output / "patient.nii.gz")
    labels, row = np.asarray(saved.dataobj), read_volumes(output)["patient"]
    assert saved.shape == t1ce.shape and np.array_equal(saved.affine, t1ce.affine)
    # SciPy maps the labels of the kept images to the same grid.
    prepared = segmenter.segment(output / "prepared/patient")
    index_map = np.linalg.inv(prepared.grid.affine) @ t1ce.affine
    expected = ndimage.affine_transform(prepared.labels.T, index_map, output_shape=t1ce.shape, order=0)
    assert compute_dice(labels > 0, expected > 0) > 0.9
    voxels = t1ce.get_fdata()  # Voxels that are labelled as enhancing are bright in the input file.
    assert np.median(voxels[labels == 4]) > 1.5 * np.median(voxels[voxels > 0])
    assert compute_dice(labels > 0, (read_voxels(output / "patient_probabilities.nii.gz") > 0.5).any(axis=-1)) > 0.9
    assert case.measure_error_mm(output / "prepared", "flair") < 1
    voxel_ml = np.prod(t1ce.header.get_zooms()) / 1000
    assert float(row["WT_ml"]) == pytest.approx(np.count_nonzero(labels) * voxel_ml, rel=1e-4)
    thickness_mm = max(max(nib.load(path).header.get_zooms()) for path in list_images(case.directory))
    assert float(row["slice_thickness_mm"]) == pytest.approx(thickness_mm, abs=1e-3)
    assert float(row["max_displacement_mm"]) > 3 and row["mask_source"] == "input"
    assert "another grid" not in (output / "index.html").read_text(encoding="utf-8")
    assert segment(source, segmenter, output, prepare=True).kept == ["patient"]
    assert list(find_predictions(output).files) == ["patient"]


def test_resuming_notices_preparation_and_the_brain_mask(segmenter, cases, tmp_path, output):
    t1ce, mask_path = nib.load(list_images(cases[0])[1]), tmp_path / "mask.nii.gz"
    mask = (t1ce.get_fdata() != 0).astype(np.uint8)

    def list_outcomes(**options):
        return [bool(segment(cases[0], segmenter, output, **options).segmented) for _ in range(2)]

    assert list_outcomes() == list_outcomes(prepare=True) == [True, False]
    for stop in (None, -6):
        mask[..., stop or mask.shape[-1] :] = 0
        nib.save(nib.Nifti1Image(mask, t1ce.affine), mask_path)
        assert list_outcomes(prepare=True, brain_mask=mask_path) == [True, False]
        assert read_volumes(output)[cases[0].name]["mask_source"] == "file"
    assert list_outcomes() == [True, False]
    assert "mask_source" not in read_volumes(output)[cases[0].name]


def test_options_that_do_not_apply_are_rejected_before_anything_is_written(segmenter, cases, study, output):
    for source, directory, options, message in [
        (cases[0], output, {"brain_mask": cases[0]}, "only with --prepare"),
        (cases[0].parent, output, {"brain_mask": list_images(cases[0])[0], "prepare": True}, "one file"),
        (cases[0], output, {"dicom_seg": True}, "requires a case"),
        (list_images(cases[0]), output, {"series": ["t1=2"]}, "--series applies"),
        (cases[0], cases[0], {"prepare": True}, "is the input"),
        (study.parent, study, {}, "contains DICOM"),
    ]:
        with pytest.raises(InputError, match=message):
            segment(source, segmenter, directory, **options)
        assert not (directory / ".mambaformer").exists() and not output.exists()


@pytest.mark.parametrize("prepare", [False, True])
def test_dicom_gives_the_labels_of_nifti_and_no_private_words(model_file, segmenter, cases, study, tmp_path, prepare):
    output = study.parent / "output"
    options = ["-m", model_file, "-o", output, "--dicom-seg", "--overlay", "--device=cpu", *["--prepare"] * prepare]
    result = run_cli("segment", study.parent, *options)
    assert result.exit_code == 0, result.output
    segment(cases[0], segmenter, tmp_path / "nifti", prepare=prepare)
    expected = nib.load(tmp_path / "nifti" / f"{cases[0].name}.nii.gz")
    ((name, row),) = read_volumes(output).items()
    assert len(np.unique(expected.dataobj)) == 4
    assert_same_volume(nib.load(output / f"{name}.nii.gz"), expected)
    assert_same_volume(read_with_dcmqi(shutil.copy(output / f"{name}_seg.dcm", tmp_path / "seg.dcm")), expected)
    assert row["patient_id"] == "P0042" and "P0042" in (output / "index.html").read_text(encoding="utf-8")
    assert_no_private_words(output, result.output.replace(str(output), ""))
    assert segment(study.parent, segmenter, output, prepare=prepare, dicom_seg=True).kept == [name]
    assert list(find_predictions(output).files) == [name]


def test_series_directories_and_the_segmenter_read_dicom(segmenter, cases, study, output):
    expected = segmenter.segment(cases[0]).labels
    directories = {name: study / f"SE{protocol['SeriesNumber']}" for name, protocol in PROTOCOLS.items()}
    (name,) = segment(directories, segmenter, output).segmented
    assert np.array_equal(read_voxels(output / f"{name}.nii.gz").T, expected)
    assert np.array_equal(segmenter.segment(study).labels, expected)
    assert_no_private_words(output)


def test_an_ambiguous_series_is_listed_and_another_choice_is_another_input(segmenter, cases, study, output):
    image = nib.load(list_images(cases[1])[2])
    voxels, affine = np.asarray(image.dataobj, np.int16).T, np.diag([-1, -1, 1, 1]) @ image.affine
    write_series(study / "SE9", voxels, affine, **PROTOCOLS["T2"] | {"SeriesNumber": 9})
    ((name, message),) = segment(study, segmenter, output).failed.items()
    assert "2 series could be T2" in (output / "index.html").read_text(encoding="utf-8")
    assert_no_private_words(output, message)
    for number in (3, 9):
        assert segment(study, segmenter, output, series=[f"t2={number}"]).segmented == [name]
        assert read_volumes(output)[name]["t2_series"].startswith(str(number))


@pytest.mark.parametrize("prepare", [False, True])
def test_errors_of_a_dicom_case_name_no_patient(segmenter, study, output, prepare, monkeypatch):
    def deny_access(path, *arguments, **options):
        raise PermissionError(13, "Permission denied", str(study))

    failures = []
    with monkeypatch.context() as patch:
        patch.setattr("nnunet_mambaformer.inference.output_directory._compute_input_checksum", deny_access)
        failures += segment(study, segmenter, output, prepare=prepare).failed.values()
    assert_no_private_words(output)
    path = next((study / "SE3").iterdir())
    path.write_bytes(path.read_bytes()[:-100])
    failures += segment(study, segmenter, output, prepare=prepare).failed.values()
    assert_no_private_words(output)
    shutil.rmtree(path.parent)
    failures += segment(study, segmenter, output, prepare=prepare).failed.values()
    assert len(failures) == 3 and "Permission denied" in failures[0] and "modality_dropout" in failures[2]
    assert_no_private_words(output, *failures)


@pytest.mark.parametrize("prepare", [False, True])
def test_errors_in_volumes_beside_dicom_name_no_patient(segmenter, study, output, prepare):
    files = {name: study / f"SE{protocol['SeriesNumber']}" for name, protocol in PROTOCOLS.items()}
    files["T2"] = study / "Erika_t2.nii"
    files["T2"].write_text("text")
    (message,) = segment(files, segmenter, output, prepare=prepare).failed.values()
    assert "M*_E*_*/E*_t2.nii is not a usable volume" in message
    assert_no_private_words(output, message)
    (message,) = segment(files, segmenter, output, prepare=True, brain_mask=study).failed.values()
    assert "the --brain-mask directory has no P0042_" in message
    assert_no_private_words(output, message)


@pytest.mark.parametrize(("code", "expected_marks"), [(1, set("RLAPSI")), (0, {"?"})])
def test_preparation_adds_no_direction_marks(segmenter, cases, output, monkeypatch, code, expected_marks):
    for path in list_images(cases[0]):
        image = nib.Nifti1Image(read_voxels(path), None)
        image.header.set_qform(np.diag([-1.1, -1.1, 1.1, 1]), code)
        nib.save(image, path)
    texts = []
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda _, position, text, *__, **___: texts.append(text))
    assert segment(cases[0], segmenter, output, prepare=True).segmented
    assert {text for text in texts if len(text) == 1} == expected_marks


@pytest.mark.parametrize("prepare", [False, True])
def test_missing_sequences_are_recorded(dropout_segmenter, cases, study, output, prepare):
    shutil.rmtree(study / "SE5")
    list_images(cases[0])[1].unlink()
    (name,) = segment(study, dropout_segmenter, output, prepare=prepare, dicom_seg=True).segmented
    assert segment(cases[0], dropout_segmenter, output, prepare=prepare).segmented
    assert [row["missing_sequences"] for row in read_volumes(output).values()] == ["T1ce", "T1ce"]
    assert (output / "index.html").read_text(encoding="utf-8").count("<dd>T1ce</dd>") == 2
    assert np.array_equal(*(read_voxels(output / f"{case}.nii.gz") for case in (name, cases[0].name)))


def test_the_same_files_as_other_sequences_are_another_input(dropout_segmenter, cases, output):
    t1, t1ce, _, flair = list_images(cases[0])
    for files in ([t1, t1ce, None, flair], [t1, t1ce, flair, None]):
        assert segment(files, dropout_segmenter, output, name="patient", skip_quality_checks=True).segmented
    assert read_volumes(output)["patient"]["missing_sequences"] == "FLAIR"
