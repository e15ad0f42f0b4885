"""The Dice without each sequence, for a model that was trained with modality dropout."""

import shutil
from unittest import mock

import numpy as np
import pytest

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import read_labels
from nnunet_mambaformer.inference.segmenter import Segmenter
from nnunet_mambaformer.study.study_directory import StudyDirectory
from tests.study.helpers import (
    DEFAULT_EXPERIMENT,
    NETWORK,
    read_csv,
    read_report,
    read_validation_cases,
    run_study_in_process,
)

SETTINGS = NETWORK | {"modality_dropout": 0.3}
MISSING_NAMES = ["none", "T1", "T1ce", "T2", "FLAIR"]


@pytest.fixture(scope="module")
def dropout_study(download, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dropout")
    run_study_in_process(download, directory, settings=SETTINGS)
    return directory


def read_dice(study_path):
    rows = read_csv(study_path / "missing_sequences.csv")
    return {(row["case"], row["missing"], row["region"]): float(row["dice"]) for row in rows}


def test_the_complete_input_scores_as_in_the_validation(dropout_study):
    rows = [row for row in read_csv(dropout_study / "cases.csv") if row["predictions"] == "MambaFormer3D"]
    expected = {(row["case"], "none", row["region"]): float(row["dice"]) for row in rows}
    actual = {key: dice for key, dice in read_dice(dropout_study).items() if key[1] == "none"}
    assert actual == pytest.approx(expected, abs=1e-3)


def test_each_score_is_that_of_the_held_out_case_without_the_file(dropout_study, download):
    dice, (case,) = read_dice(dropout_study), read_validation_cases(dropout_study, 1)
    model_directory = StudyDirectory(dropout_study).get_model_directory(DEFAULT_EXPERIMENT)
    segmenter = Segmenter(model_directory, 1, device="cpu", route="tiles", postprocess=False)
    reference = read_labels(next(download.rglob(f"{case}_seg.nii.gz")))[0] > 0
    paths = {name: next(download.rglob(f"{case}_{name.lower()}.nii.gz")) for name in MISSING_NAMES[1:]}
    for missing in MISSING_NAMES:
        prediction = segmenter.segment({name: path for name, path in paths.items() if name != missing}).labels > 0
        expected = 2 * (reference & prediction).sum() / (reference.sum() + prediction.sum())
        assert dice[case, missing, "WT"] == pytest.approx(expected)
    assert len({dice[case, missing, "WT"] for missing in MISSING_NAMES}) > 1


def test_the_report_shows_the_means(dropout_study, finished_study):
    section = read_report(dropout_study).partition('<section id="missing">')[2].partition("</section>")[0]
    for missing, row in zip(MISSING_NAMES, section.split('<th scope="row">')[1:], strict=True):
        mean = np.mean([dice for key, dice in read_dice(dropout_study).items() if key[1] == missing])
        assert row.startswith("Complete<" if missing == "none" else f"Without {missing}<")
        assert row.split('class="value">')[-1].startswith(f"{mean:.3f}")
    assert "Missing sequences" not in read_report(finished_study)
    assert not (finished_study / "missing_sequences.csv").exists()


def test_scores_are_reused_and_a_failure_leaves_the_other_outputs(dropout_study, download, tmp_path):
    study_path = shutil.copytree(dropout_study, tmp_path / "study")
    with mock.patch.object(Segmenter, "segment", side_effect=InputError("Invalid case.")):
        (study_path / "missing_sequences.csv").unlink()
        assert run_study_in_process(download, study_path, settings=SETTINGS) == ["finish"]
        assert read_dice(study_path) == read_dice(dropout_study)

        for path in (*study_path.rglob("missing_sequences.json"), study_path / "missing_sequences.csv"):
            path.unlink()
        run_study_in_process(download, study_path, settings=SETTINGS)
    assert "could not be scored without each sequence" in read_report(study_path)
