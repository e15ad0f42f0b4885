"""The raw dataset that the first release's `convert` wrote."""

import csv
import json

import numpy as np
import pytest

from nnunet_mambaformer import convert, evaluate, run
from tests.released.helpers import CASES, assert_same_image, read_voxels, snapshot_files
from tests.released.test_study import OPTIONS

DATASET = "converted/Dataset019_BraTS2019"


def test_convert_writes_the_same_images_labels_and_splits(released, tmp_path):
    actual, expected = convert(released / "source", 19, raw=tmp_path / "raw").folder, released / DATASET
    paths = [path.relative_to(expected) for path in expected.glob("*/*.nii.gz")]
    assert len(paths) == 6 * 4 + 5
    for path in paths:
        assert_same_image(actual / path, expected / path)
    assert (actual / "splits_final.json").read_text() == (expected / "splits_final.json").read_text()


def test_a_study_trains_on_the_dataset_with_its_splits_and_numbering(released, tmp_path):
    dataset, study = released / DATASET, tmp_path / "study"
    before = snapshot_files(dataset)
    result = run(dataset, study, folds=[2], **OPTIONS | {"epochs": 1})

    splits = json.loads((dataset / "splits_final.json").read_text())
    with (study / "cases.csv").open(encoding="utf-8-sig") as file:
        assert {row["case"] for row in csv.DictReader(file)} == set(splits[2]["val"])
    assert set(np.unique(read_voxels(result.submission / f"{CASES[5]}.nii.gz"))) <= {0, 1, 2, 4}
    assert snapshot_files(dataset) == before


def test_evaluate_scores_released_predictions_against_the_dataset(released, tmp_path):
    """The dataset stores ET as 3 and the predictions as 4, so each directory's dataset.json must still be read."""
    (released / "segmented" / f"{CASES[5]}.nii.gz").unlink()  # This case has no reference.
    evaluate(released / DATASET / "labelsTr", released / "segmented", tmp_path / "report")

    with (tmp_path / "report/cases.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["region"] == "ET" and row["predictions"] == "segmented"]
    assert [row["case"] for row in rows] == CASES[:5]
    for row in rows:
        reference = read_voxels(released / DATASET / "labelsTr" / f"{row['case']}.nii.gz") == 3
        prediction = read_voxels(released / "segmented" / f"{row['case']}.nii.gz") == 4
        expected = 2 * (reference & prediction).sum() / (reference.sum() + prediction.sum())
        assert float(row["dice"]) == pytest.approx(expected, abs=1e-4)
