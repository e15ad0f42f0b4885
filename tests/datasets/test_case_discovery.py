import json
import shutil

import numpy as np
import pytest

from nnunet_mambaformer.datasets import file_index
from nnunet_mambaformer.datasets.case_discovery import create_case, find_cases
from nnunet_mambaformer.datasets.case_validation import read_case
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.label_discovery import find_predictions, find_references
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import write_image
from tests.datasets.helpers import find_one, read_voxels, touch_files

FIRST_CASE = "BraTS19_DRAWN_001_1"


def test_every_layout_gives_the_same_channels(download, tmp_path):
    files = [find_one(download, f"{FIRST_CASE}_{suffix}.nii.gz") for suffix in ("t1", "t1ce", "t2", "flair")]
    expected = np.stack([read_voxels(path).T for path in files])
    write_phantom_dataset(tmp_path / "decathlon", 1, (16, 20, 18), "decathlon")
    write_phantom_dataset(tmp_path / "2023", 1, (16, 20, 18), "2023")
    raw = convert(download, 1, tmp_path / "raw", progress=False).folder
    (tmp_path / "Jane").mkdir()
    for path, name in zip(files, ("T1", "t1gd", "T2w", "T2_FLAIR"), strict=True):
        shutil.copy(path, tmp_path / "Jane" / f"{name}.nii.gz")
    sources = (files[0].parent, download, raw, raw / "imagesTr", find_one(tmp_path / "decathlon/imagesTr", "*"))
    for source in (*sources, *(tmp_path / name for name in ("decathlon", "2023", "Jane"))):
        np.testing.assert_array_equal(read_case(find_cases(source).cases[0]).images, expected)
        # A model from nnU-Net's own conversion of the Decathlon requires another order.
        if source != raw / "imagesTr":
            other = read_case(find_cases(source, ("FLAIR", "T1w", "t1gd", "T2w")).cases[0])
            np.testing.assert_array_equal(other.images, expected[[3, 0, 1, 2]])
    assert find_cases(tmp_path / "Jane").cases[0].name == "Jane"
    assert create_case(files).name == FIRST_CASE
    with pytest.raises(InputError, match="given twice"):
        read_case(create_case([files[0], *files[:3]]))


def test_numbered_channels_of_another_dataset_with_its_results_inside(tmp_path):
    array = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    (tmp_path / "out").mkdir()
    for name in ("liver_1_0000", "liver_2_0000", "liver_2_0001", "out/liver_1"):
        write_image(tmp_path / f"{name}.nrrd", array, Grid(array.shape, np.eye(4)))
    good, extra = find_cases(tmp_path, ["CT"], ".nrrd").cases
    np.testing.assert_array_equal(read_case(good).images, [array])
    with pytest.raises(InputError, match=r"liver_2_0001\.nrrd; expected only 1"):
        read_case(extra)
    with pytest.raises(InputError, match=r"PET \(liver_1_0001\) is missing"):
        read_case(find_cases(tmp_path, ["CT", "PET"]).cases[0])


def test_a_patient_directory_without_usable_images_is_an_invalid_case(download):
    touch_files(download, "scanner/1.dcm", f"results/{FIRST_CASE}.nii.gz", f"HGG/{FIRST_CASE}/dicom/1.dcm")
    (download / "HGG/BraTS19_LOST_A_1").mkdir()
    (download / "odd").mkdir()
    shutil.copy(find_one(download, f"{FIRST_CASE}_t2*"), download / "odd/series 5.nii.gz")
    errors = {case.name: case.errors[0] for case in find_cases(download).cases if case.errors}
    assert list(errors) == ["HGG/BraTS19_LOST_A_1", "odd", "scanner"]
    assert "dcm2niix" in errors["scanner"]
    assert "odd" not in [case.name for case in find_cases(download, exclude_directory=download / "odd").cases]
    assert len(find_cases(download, exclude_directory=download).cases) == 9


@pytest.mark.parametrize(
    ("name", "message"), [("a/1.dcm", "dcm2niix"), ("BraTS.zip", "Unpack"), ("notes.txt", "Found no volume")]
)
def test_a_directory_without_cases(tmp_path, name, message):
    touch_files(tmp_path, name)
    with pytest.raises(InputError, match=message):
        find_cases(tmp_path)


def test_links_are_followed_once_and_a_huge_tree_is_refused(download, tmp_path, monkeypatch):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/cases").symlink_to(download)
    (download / "loop").symlink_to(download)
    assert [case.errors for case in find_cases(tmp_path / "links").cases] == [()] * 6
    monkeypatch.setattr(file_index, "MAX_FILE_COUNT", 20)
    with pytest.raises(InputError, match="over 20 files"):
        find_cases(download)


@pytest.mark.parametrize(
    "pattern", ["{}.nii.gz", "{}_seg.nii.gz", "{}-seg.NII", "pred_{}.nii.gz", "unet-{}_fold0.nii", "{}/pred.nii.gz"]
)
def test_predictions_are_matched_through_prefixes_and_suffixes(tmp_path, pattern):
    cases = ["case_1", "case_10", "case_1_b", "liver_0001", FIRST_CASE]
    touch_files(tmp_path, *map(pattern.format, [*cases, "unrequested"]), "case_1_probabilities.nii.gz")
    assert find_predictions(tmp_path, [*cases, "absent"]).files == {
        case: tmp_path / pattern.format(case) for case in cases
    }


def test_ambiguous_predictions_are_refused(tmp_path):
    touch_files(tmp_path, "a/case.nii.gz", "a/case_seg.nii.gz", "b/model2_1.nii.gz")
    with pytest.raises(InputError, match="twice"):
        find_predictions(tmp_path / "a", ["case"])
    with pytest.raises(InputError, match="may be case 1 or 2"):
        find_predictions(tmp_path / "b", ["1", "2"])


def test_references_and_grades_in_a_download_a_dataset_and_a_validation_directory(download, tmp_path):
    raw = convert(download, 1, tmp_path / "raw", progress=False).folder
    shutil.copytree(raw / "labelsTr", tmp_path / "model/fold_0/validation")
    shutil.copy(raw / "dataset.json", tmp_path / "model")
    (download / "dataset.json").write_text(json.dumps({"training": []}))
    grades = {f"BraTS19_DRAWN_00{number}_1": "LGG" if number == 4 else "HGG" for number in range(1, 7)}
    for source in (download, raw, raw.parent, raw / "labelsTr", tmp_path / "model/fold_0/validation"):
        maps = find_references(source)
        assert list(maps.files) == list(grades)
        assert maps.grades == grades
        assert (maps.dataset_json is None) == (source == download)


@pytest.mark.parametrize(
    ("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16"), ('","', "cp1252")]
)
def test_grades_from_name_mapping_as_spreadsheets_save_it(tmp_path, separator, encoding):
    names = write_phantom_dataset(tmp_path, 3, 16, "2020")
    rows = [["Données"], ["Grade", "2019", "2020"], ["HGG", "NA", names[0]], [], ["LGG", "NA", names[1]]]
    (tmp_path / "name_mapping.csv").write_bytes("\r\n".join(map(separator.join, rows)).encode(encoding))
    assert [case.grade for case in find_cases(tmp_path).cases] == ["HGG", "LGG", None]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["FLAIR", "T1", "T1gd", "T2"], [1, 2, 3, 0]),
        ({"0003": "T2", "0000": "FLAIR", "0001": "T1", "0002": "T1gd"}, [1, 2, 3, 0]),
        ({"0": "T1", "1": "T1 post", "2": "T2", "3": "FLAIR"}, [0, 1, 2, 3]),
        ({"0": "FLAIR", "1": "T1", "2": "T1 post", "3": "T2"}, [1, 2, 3, 0]),
        ({"0": "FLAIR", "1": "T1", "2": "T1 other", "3": "T2"}, None),
    ],
)
def test_no_channel_is_taken_against_its_name_in_dataset_json(tmp_path, names, order):
    touch_files(tmp_path, *(f"case_{index:04d}.nii.gz" for index in range(4)))
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {}, "channel_names": names}))
    (case,) = find_cases(tmp_path).cases
    if order:
        assert not case.errors
        assert [path.name for path in case.images] == [f"case_{index:04d}.nii.gz" for index in order]
    else:
        assert "names channel 0 FLAIR; expected T1" in case.errors[0]


@pytest.mark.parametrize("suffixes", [("t1", "t1ce", "t2", "flair"), ("0000", "0001", "0002", "0003")])
def test_the_result_of_a_numbered_case_is_no_channel_of_another(tmp_path, suffixes):
    touch_files(
        tmp_path, "pat_0001.nii.gz", "earlier/pat_0001.nii.gz", *(f"pat_0001_{suffix}.nii.gz" for suffix in suffixes)
    )
    assert [(case.name, case.errors) for case in find_cases(tmp_path).cases] == [("pat_0001", ())]


def test_a_case_named_by_a_hidden_directory_is_not_hidden(tmp_path):
    touch_files(tmp_path / ".upload", "t1.nii", "t1ce.nii", "t2.nii", "flair.nii")
    assert [case.name for case in find_cases(tmp_path / ".upload").cases] == ["upload"]


def test_a_dataset_json_without_labels_gives_the_channel_order_of_nested_cases(tmp_path):
    paths = touch_files(tmp_path, *(f"a/a_{index:04d}.nii.gz" for index in range(4)))
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": ["FLAIR", "T1", "T1ce", "T2"]}))
    listing = find_cases(tmp_path)
    assert listing.cases[0].images == (*paths[1:], paths[0])
    assert listing.dataset_json_files == [tmp_path / "dataset.json"]


def test_channels_of_other_datasets_are_matched_by_name(tmp_path):
    paths = touch_files(tmp_path, "a_0000.nii.gz", "a_0001.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "PET", "1": "ct"}}))
    assert find_cases(tmp_path, ["CT", "PET"]).cases[0].images == (paths[1], paths[0])


def test_numbered_decathlon_cases_require_a_channel_order(tmp_path):
    touch_files(tmp_path, *(f"BRATS_001_{index:04d}.nii.gz" for index in range(4)))
    assert "channel order" in find_cases(tmp_path).cases[0].errors[0]
    assert not find_cases(tmp_path, ["FLAIR", "T1w", "t1gd", "T2w"]).cases[0].errors


@pytest.mark.parametrize("source", ["", "batch", "batch/x"])
@pytest.mark.parametrize(
    "names",
    [
        ["Flair MRI", "T1 MRI", "T1 Gd MRI", "T2 MRI"],
        ["T2 FLAIR", "T1 pre-contrast", "T1 post-contrast", "T2 weighted"],
        ["MR_FLAIR", "T1-weighted non-enhanced", "T1+C", "MR_T2"],
    ],
)
def test_descriptive_channel_names_apply_to_subdirectories(tmp_path, names, source):
    paths = touch_files(tmp_path, *(f"batch/x/x_000{index}.nii.gz" for index in range(4)))
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": names}))
    (case,) = find_cases(tmp_path / source).cases
    assert (case.images, case.errors) == ((*paths[1:], paths[0]), ())


def test_directory_given_as_an_image_is_an_error(tmp_path, capfd):
    with pytest.raises(InputError, match="is a directory"):
        read_case(create_case([tmp_path], ["T1"]))
    assert not capfd.readouterr().err


def test_channels_of_one_modality_are_matched_by_their_full_names(tmp_path):
    paths = touch_files(tmp_path, "x_0000.nii.gz", "x_0001.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": ["T2 coronal", "T2 axial"]}))
    assert find_cases(tmp_path, ["T2 axial", "T2 coronal"]).cases[0].images == (paths[1], paths[0])
