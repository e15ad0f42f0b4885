import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from scipy.spatial.transform import Rotation

from nnunet_mambaformer.brats.editions import EDITIONS, create_dataset_json
from nnunet_mambaformer.cli import main
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.label_discovery import find_references
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.datasets.submission import submission
from nnunet_mambaformer.errors import InputError
from tests.datasets.helpers import find_one, hash_files, read_voxels, rewrite_volume, set_voxel


def write_predictions(download):
    """Write perfect predictions through nnU-Net's writer, with the other files that nnUNetv2_predict writes."""
    dataset = convert(download, 1, download.parent / "raw", progress=False).folder
    directory = download.parent / "predictions"
    directory.mkdir()
    shutil.copy(dataset / "dataset.json", directory)
    arguments = {"list_of_lists_or_source_folder": str(dataset / "imagesTr")}
    (directory / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    for path in (dataset / "labelsTr").iterdir():
        labels, properties = SimpleITKIOWithReorient().read_seg(str(path))
        SimpleITKIOWithReorient().write_seg(labels[0], str(directory / path.name), properties)
    return directory


@pytest.mark.parametrize("edition", EDITIONS)
def test_perfect_predictions_give_back_the_editions_labels_on_the_exact_grid(tmp_path, edition):
    names = write_phantom_dataset(tmp_path / "download", 2, (16, 20, 18), edition)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [100, 7, 190], degrees=True).as_matrix() * (0.86, 0.9, 1.5)
    affine[:3, 3] = (-108.17, 120.33, -75.31)
    for path in (tmp_path / "download").rglob("*.gz"):
        rewrite_volume(path, affine=affine)
    predictions = write_predictions(tmp_path / "download")
    result = CliRunner().invoke(main, ["submission", str(predictions), "-o", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    assert sorted(hash_files(tmp_path / "out")) == [f"{name}.nii.gz" for name in names]
    for case, reference in find_references(tmp_path / "download").files.items():
        written = tmp_path / f"out/{case}.nii.gz"
        np.testing.assert_array_equal(read_voxels(written), read_voxels(reference))
        np.testing.assert_array_equal(nib.load(written).affine, nib.load(reference).affine)


def test_affixes_and_orientation_of_another_tool_are_undone(download, tmp_path):
    references = find_references(download).files
    (tmp_path / "external").mkdir()
    for case, path in references.items():
        nib.save(nib.as_closest_canonical(nib.load(path)), tmp_path / f"external/pred_{case}_final.nii")
    for case, path in submission(tmp_path / "external", tmp_path / "out", images=download).files.items():
        np.testing.assert_array_equal(read_voxels(path), read_voxels(references[case]))
    assert list(submission(tmp_path / "external", tmp_path / "unchecked").files) == list(references)


def test_a_prediction_with_no_affine_gets_its_inputs_and_is_not_reoriented(tmp_path):
    (case,) = write_phantom_dataset(tmp_path / "download", 1, (16, 20, 18))
    for path in (tmp_path / "download").rglob("*.gz"):
        rewrite_volume(path, affine=np.diag([1.0, 1, 2, 1]))
    labels = read_voxels(find_one(tmp_path / "download", "*seg*"))
    nib.save(nib.Nifti1Image(labels, None), tmp_path / f"{case}.nii.gz")
    written = submission(tmp_path / f"{case}.nii.gz", tmp_path / "out", images=tmp_path / "download").files[case]
    np.testing.assert_array_equal(read_voxels(written), labels)
    np.testing.assert_array_equal(nib.load(written).affine, np.diag([1, 1, 2, 1]))


def test_a_reference_beside_the_prediction_is_not_submitted_in_its_place(tmp_path):
    (case,) = write_phantom_dataset(tmp_path / "download", 1, 16)
    reference = find_one(tmp_path / "download", "*seg*")
    shutil.copy(reference, reference.with_name(f"{case}_pred.nii.gz"))
    with pytest.raises(InputError, match="their own directory"):
        submission(tmp_path / "download", tmp_path / "out")


def test_the_cases_edition_comes_before_the_models(tmp_path):
    write_phantom_dataset(tmp_path / "download", 1, 16, "2023")
    predictions = write_predictions(tmp_path / "download")
    (predictions / "dataset.json").write_text(json.dumps(create_dataset_json(EDITIONS["2019"], 0, {})))
    assert read_voxels(*submission(predictions, tmp_path / "a").files.values()).max() == 3
    assert read_voxels(*submission(predictions, tmp_path / "b", edition="2021").files.values()).max() == 4
    find_one(predictions, "*.gz").rename(predictions / "BraTS-PED-00001-000.nii.gz")
    with pytest.raises(InputError, match="--edition"):
        submission(predictions, tmp_path / "c")


def test_all_errors_are_listed_and_nothing_is_written(download, tmp_path):
    predictions = write_predictions(download)
    find_one(predictions, "*001*").unlink()
    rewrite_volume(find_one(predictions, "*002*"), lambda labels: labels[2:])
    rewrite_volume(find_one(predictions, "*003*"), set_voxel(4))
    with pytest.raises(InputError, match=r"001_1: .* no prediction.*\n.*002_1: .* has shape.*\n.*003_1: .*label 4"):
        submission(predictions, tmp_path / "out", images=download)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_and_no_numbering_is_guessed(download, tmp_path):
    predictions = write_predictions(download)
    with pytest.raises(InputError, match="not empty"):
        submission(predictions, predictions)
    (predictions / "dataset.json").unlink()
    with pytest.raises(InputError, match="--numbering 2023"):
        submission(predictions, tmp_path / "out")
    assert len(submission(predictions, tmp_path / "out", numbering="2023").files) == 6


def test_an_interrupted_prediction_gives_no_partial_submission(download, tmp_path):
    predictions = write_predictions(download)
    find_one(predictions, "*006*").unlink()
    with pytest.raises(InputError, match=r"006_1: .* no prediction"):
        submission(predictions, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_prediction_without_an_input_case_is_an_error(download, tmp_path):
    predictions = write_predictions(download)
    shutil.rmtree(download / "LGG")
    with pytest.raises(InputError, match=r"004_1: .* matches no input case"):
        submission(predictions, tmp_path / "out", images=download)


def test_case_names_of_editions_with_different_numberings_require_the_option(download, tmp_path):
    predictions = write_predictions(download)
    (predictions / "predict_from_raw_data_args.json").unlink()
    find_one(predictions, "*001*").rename(predictions / "BraTS-GLI-00001-000.nii.gz")
    with pytest.raises(InputError, match=r"2019 and 2023.*--edition"):
        submission(predictions, tmp_path / "out")
