"""Planning and preprocessing in a study, against nnU-Net's own results."""

import json
import os
import shutil
from unittest import mock

import pytest

from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, PROPERTIES_SUFFIXES
from nnunet_mambaformer.study.study_directory import DATA_IDENTIFIER, StudyDirectory
from nnunet_mambaformer.study.tasks.preprocessing import plan_dataset, preprocess_dataset
from nnunet_mambaformer.utils.progress import ignore_progress
from tests.study.helpers import CASES, hash_files


@pytest.fixture
def study(study_path):
    with mock.patch.dict(os.environ):
        yield StudyDirectory(study_path)


def test_planning_starts_no_process_and_accepts_zero_loader_processes(study):
    expected_hashes, progress_calls = hash_files(study.plans_directory), []
    shutil.rmtree(study.plans_directory)
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    with mock.patch("multiprocessing.context.SpawnContext.Pool", side_effect=AssertionError):
        plan_dataset(lambda *arguments: progress_calls.append(arguments), str(study.path), None)
    assert hash_files(study.plans_directory) == expected_hashes
    assert sorted(progress_calls) == [("cases", count, 5) for count in range(1, 6)]


def test_a_case_without_properties_is_preprocessed_again(study):
    assert study.list_unprocessed_cases() == []
    expected_hashes = hash_files(study.preprocessed_directory)
    (study.preprocessed_directory / DATA_IDENTIFIER / f"{CASES[2]}{PROPERTIES_SUFFIXES[0]}").unlink()
    assert study.list_unprocessed_cases() == [CASES[2]]
    preprocess_dataset(ignore_progress, str(study.path), None)
    # The sampling locations are stored in the order in which threads finish.
    changes = hash_files(study.preprocessed_directory).items() ^ expected_hashes.items()
    assert {path.parent.name for path, _ in changes} <= {"fg_sampling"}


@pytest.mark.skipif(not IS_NNUNET_2_9, reason="nnU-Net 2.8.1 stores the locations in each case's properties")
def test_purged_sampling_locations_are_restored(study):
    from nnunetv2.training.dataloading.foreground_locations import get_foreground_locations

    directory = study.preprocessed_directory / DATA_IDENTIFIER
    (directory / "fg_sampling" / "locations.b2nd").unlink()
    preprocess_dataset(ignore_progress, str(study.path), None)
    locations = get_foreground_locations(str(directory))
    assert all((1, 2, 3) in locations.eligible_classes(case) for case in CASES)


def test_plans_that_were_edited_by_hand_are_archived(study):
    plans_path = study.preprocessed_directory / "nnUNetPlans.json"
    plans = json.loads(plans_path.read_text())
    plans_path.write_text(json.dumps(plans | {"edited": True}))
    preprocess_dataset(ignore_progress, str(study.path), None)
    assert json.loads(plans_path.read_text()) == plans
    (archived_path,) = study.preprocessed_directory.glob("earlier/*/*")
    assert json.loads(archived_path.read_text())["edited"]
