import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.nnunet_dataset import copy_raw_dataset, is_raw_dataset, list_raw_dataset
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.errors import InputError
from tests.datasets.helpers import find_one, hash_files, read_voxels, rewrite_volume, set_voxel

FIRST_CASE, TEST_CASE = "BraTS-GLI-00001-000", "BraTS-GLI-00004-000"
SUFFIXES = {"0000": "t1n", "0001": "t1c", "0002": "t2w", "0003": "t2f", "": "seg"}


@pytest.fixture
def dataset(tmp_path):
    """A raw dataset with three training cases and a test case, converted from tmp_path / "download"."""
    write_phantom_dataset(tmp_path / "download", 3, 20, "2023", unlabelled_count=1)
    return convert(tmp_path / "download", 1, tmp_path / "raw", progress=False).folder


def copy_dataset(directory, **options):
    (output_directory := directory.parent / "copy").mkdir(exist_ok=True)
    return copy_raw_dataset(list_raw_dataset(directory), output_directory, progress=False, **options)


def update_dataset_json(directory, **entries):
    path = directory / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_a_valid_dataset_is_copied_unchanged(dataset, tmp_path):
    assert is_raw_dataset(dataset)
    assert not is_raw_dataset(tmp_path / "download")
    copy = copy_dataset(dataset).folder
    actual, expected = hash_files(copy), hash_files(dataset)
    del actual["dataset.json"], expected["dataset.json"]  # The order of its top-level keys differs.
    assert actual == expected
    assert json.loads((copy / "dataset.json").read_text()) == json.loads((dataset / "dataset.json").read_text())


@pytest.mark.parametrize(
    ("case", "channel", "change"),
    [
        (TEST_CASE, "0001", np.zeros_like),
        (FIRST_CASE, "0002", set_voxel(np.nan)),
        (FIRST_CASE, "0003", lambda array: array[1:]),
        (FIRST_CASE, "", lambda array: array[1:]),
        (FIRST_CASE, "", set_voxel(1.5)),
        (FIRST_CASE, "", lambda array: np.full_like(array, 2)),
    ],
)
def test_a_raw_dataset_and_a_download_report_the_same_error(dataset, tmp_path, case, channel, change):
    rewrite_volume(find_one(tmp_path / "download", f"{case}-{SUFFIXES[channel]}.nii.gz"), change)
    rewrite_volume(find_one(dataset, f"{case}{channel and '_'}{channel}.nii.gz"), change)
    expected = convert(tmp_path / "download", 2, tmp_path / "raw", skip_faulty=True, progress=False).excluded_cases
    with pytest.raises(InputError, match=f"Case {case}: "):
        copy_dataset(dataset)
    shutil.rmtree(dataset.parent / "copy")
    actual = copy_dataset(dataset, skip_faulty=True).excluded_cases
    assert list(actual) == list(expected) == [case]
    assert re.sub(r"\S+\.nii\.gz", "FILE", actual[case]) == re.sub(r"\S+\.nii\.gz", "FILE", expected[case])


@pytest.mark.parametrize("pattern", [f"{FIRST_CASE}_*", f"{FIRST_CASE}_0001*", f"{FIRST_CASE}.nii.gz"])
def test_a_case_with_missing_files_is_an_error(dataset, pattern):
    for path in list(dataset.rglob(pattern)):
        path.unlink()
    with pytest.raises(InputError, match=f"Case {FIRST_CASE}: .* is missing"):
        copy_dataset(dataset)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"numTraining": 4}, "numTraining"),
        ({"labels": {"background": 0, "organ": 2}}, "then 1, 2"),
        ({"regions_class_order": None}, "regions_class_order"),
        ({"regions_class_order": [1, 2]}, "regions_class_order"),
        ({"channel_names": ["T1"]}, 'the keys "0"'),
        ({"file_ending": ".png"}, "2D"),
        ({"dataset": {"a": {"images": ["a.nii.gz"], "label": "b.nii.gz"}}}, "found 1 images; expected 4"),
    ],
)
def test_an_invalid_dataset_json_is_refused(dataset, entries, message):
    update_dataset_json(dataset, **entries)
    with pytest.raises(InputError, match=message):
        list_raw_dataset(dataset)


@pytest.mark.parametrize("reader_name", [None, "SimpleITKIO", "NibabelIO"])
def test_nnunet_reads_mixed_orientations_alike_after_copying(dataset, reader_name):
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    update_dataset_json(dataset, overwrite_image_reader_writer=reader_name)
    original = shutil.copy(dataset / f"labelsTr/{FIRST_CASE}.nii.gz", dataset.parent)
    transform = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("LPS", "PSR")))
    for path in list(dataset.rglob(f"{FIRST_CASE}*")):
        nib.save(nib.load(path).as_reoriented(transform), path)
    copy = copy_dataset(dataset).folder
    reader = determine_reader_writer_from_dataset_json(json.loads((copy / "dataset.json").read_text()))()
    actual = reader.read_seg(str(copy / f"labelsTr/{FIRST_CASE}.nii.gz"))[0]
    np.testing.assert_array_equal(actual, reader.read_seg(original)[0])


def test_a_near_zero_margin_does_not_change_the_training_images(dataset, tmp_path):
    def add_margin(image):
        return np.where(binary_dilation(image != 0, iterations=2) & (image == 0), 1e-4, image).astype(np.float32)

    expected = {path.name: read_voxels(path) for path in dataset.glob(f"imagesTr/{FIRST_CASE}*")}
    for path in [*dataset.glob(f"imagesTr/{FIRST_CASE}*"), *tmp_path.glob(f"download/*/{FIRST_CASE}-t*")]:
        rewrite_volume(path, add_margin)
    for result in (copy_dataset(dataset), convert(tmp_path / "download", 2, tmp_path / "raw", progress=False)):
        for name, image in expected.items():
            np.testing.assert_array_equal(read_voxels(result.folder / "imagesTr" / name), image)
