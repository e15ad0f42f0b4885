import json
from collections import Counter

import numpy as np
import pytest

from nnunet_mambaformer.datasets.patients import assign_patients
from nnunet_mambaformer.datasets.splits import (
    PatientLeak,
    compute_image_checksums,
    create_splits,
    find_patient_leaks,
    find_unused_cases,
    read_splits,
    split_cases,
)
from nnunet_mambaformer.errors import InputError


def test_folds_are_balanced_and_depend_only_on_the_seed():
    grades = {f"BraTS19_SITE_{number}_1": "LGG" if number < 76 else "HGG" for number in range(335)}
    splits = create_splits(assign_patients(grades), grades, seed=1)
    assert [len(split["val"]) for split in splits] == [67] * 5
    assert sorted(Counter(map(grades.get, split["val"]))["LGG"] for split in splits) == [15, 15, 15, 15, 16]
    assert splits == create_splits(assign_patients(reversed(grades)), grades, seed=1)
    assert splits != create_splits(assign_patients(grades), grades, seed=2)


@pytest.mark.parametrize("pattern", ["BraTS-GLI-{:05d}-10{}", "BraTS19_CBICA_{}_{}", "sub-{}_ses-{}", "p{}_time{}"])
def test_no_patient_is_in_both_subsets(pattern):
    rng = np.random.default_rng(0)
    for count in range(2, 30):
        patients = {pattern.format(index, scan): index for index in range(count) for scan in range(rng.integers(1, 5))}
        grades = {case: rng.choice(["HGG", "LGG"]) for case in patients}
        result = split_cases({case: case for case in patients}, grades, seed=count)
        assert f"{len(patients)} training cases of {count} patients." in result.notes
        assert len(result.splits) == min(count, 5)
        assert sorted(case for split in result.splits for case in split["val"]) == sorted(patients)
        for split in result.splits:
            assert split["val"]
            assert sorted(split["train"] + split["val"]) == sorted(patients)
            assert not set(map(patients.get, split["train"])) & set(map(patients.get, split["val"]))


def test_a_copy_in_another_dtype_shares_its_fold():
    images = np.random.default_rng(0).integers(100, size=(3, 4, 8, 8, 8), dtype=np.int16)
    cases = {"a": images[0], "b": images[1], "c": images[2], "copy": images[0].astype(np.float64)}
    result = split_cases({case: compute_image_checksums(channels) for case, channels in cases.items()}, {})
    assert result.duplicate_cases == [["a", "copy"]]
    assert sorted(split["val"] for split in result.splits) == [["a", "copy"], ["b"], ["c"]]


def test_leaks_and_unused_cases_are_returned_as_data():
    splits = [{"train": ["a_visit1", "b"], "val": ["c"]}, {"train": ["a_visit1", "c"], "val": ["a_visit2", "b"]}]
    patients = assign_patients(["a_visit1", "a_visit2", "b", "c", "d"])
    assert find_patient_leaks(splits, patients) == [PatientLeak(1, "a", ["a_visit2"], ["a_visit1"])]
    assert find_unused_cases(splits, patients) == ["d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": ["a"], "val": ["b"]}, "not a list of folds"),
        ([], "not a list of folds"),
        ([{"train": "a", "val": ["b"]}], "not a list of folds"),
        ([{"train": ["a"], "val": []}], "not a list of folds"),
        ([{"train": ["a"], "val": [1]}], "not a list of folds"),
        ([{"train": ["a"], "val": ["x"]}], "names x"),
        ([{"train": ["a", "b"], "val": ["b"]}], "trains on: b"),
        ([{"train": ["a"], "val": ["b"]}] * 2, "More than one fold validates b"),
    ],
)
def test_invalid_user_splits_are_refused(tmp_path, content, message):
    (tmp_path / "splits.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_splits(tmp_path / "splits.json", ["a", "b"])
