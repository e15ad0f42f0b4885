"""Every volume in a directory of label maps is listed, named as unused, or reported as an error."""

import numpy as np
import pytest

from nnunet_mambaformer.datasets.label_discovery import find_predictions, find_references
from tests.datasets.helpers import touch_files
from tests.evaluation.helpers import create_tumour, write_label_maps


@pytest.mark.parametrize("names", [("p1_t0", "p1_t1", "p1_t2"), ("a", "a_0001"), ("a", "b_flair")])
def test_label_maps_that_are_named_like_images_are_listed(tmp_path, names):
    write_label_maps(tmp_path, dict.fromkeys(names, create_tumour()))
    assert tuple(find_references(tmp_path).files) == tuple(find_predictions(tmp_path, names).files) == names


def test_image_beside_a_prediction_is_not_a_prediction(tmp_path):
    image = np.arange(4096, dtype=np.int16).reshape(16, 16, 16)
    write_label_maps(tmp_path, {"a_pred": create_tumour(), "a_flair": image})
    assert find_predictions(tmp_path, ["a"]).files == {"a": tmp_path / "a_pred.nii.gz"}


@pytest.mark.parametrize("name", ["a2.mgz", "a2.nii.gz.part", "a2/notes.txt"])
def test_case_without_a_readable_label_map_is_an_error(tmp_path, name):
    touch_files(tmp_path, "a1/seg.nii.gz", "a1/seg.mgz", "plots/dice.png", name)
    assert list(find_references(tmp_path).errors) == list(find_predictions(tmp_path, ["a1"]).errors) == ["a2"]


def test_images_without_a_reference_are_an_unlabelled_case(tmp_path):
    touch_files(tmp_path, "a1.nii.gz", *(f"a{i}_{name}.nii.gz" for i in (1, 2) for name in ("t1", "t2", "flair")))
    references = find_references(tmp_path)
    assert (list(references.files), references.unlabelled_cases) == (["a1"], ["a2"])
