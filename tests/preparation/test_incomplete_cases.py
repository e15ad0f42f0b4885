import pytest

from nnunet_mambaformer.preparation.input_cases import find_input_cases
from tests.datasets.helpers import touch_files


def list_errors(directory, *names):
    touch_files(directory, "a_t1.nii.gz", "a_t1ce.nii.gz", "a_flair.nii.gz", *names)
    return [" ".join(case.errors) for case in find_input_cases(directory, allow_missing=True).cases]


@pytest.mark.parametrize(
    ("name", "expected"), [("a_t2.nii.gz.part", "an incomplete download"), ("a_t2.mgz", "in an unsupported format")]
)
def test_an_unreadable_sequence_is_not_missing(tmp_path, name, expected):
    (error,) = list_errors(tmp_path, name)
    assert f"{name} is {expected}" in error


def test_one_patient_is_not_split_into_incomplete_cases(tmp_path):
    first, second = list_errors(tmp_path, "b_t2.nii.gz")
    assert first == second and "each sequence once, but under several case names" in first


@pytest.mark.parametrize("names", [["a_t1.mgz", "a_aseg.mgz", "a_t2.json"], ["b_t1.nii", "b_t2.nii", "b_t2.mgz"]])
def test_other_files_leave_an_incomplete_case_valid(tmp_path, names):
    assert set(list_errors(tmp_path, *names)) == {""}
