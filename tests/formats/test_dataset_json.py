import itertools
import json

import numpy as np
import pytest

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import (
    find_dataset_json,
    get_channel_names,
    get_foreground_labels,
    get_predicted_labels,
)


def test_channel_order_counts_without_labels_and_from_a_subdirectory(tmp_path):
    names = [f"channel{index}" for index in range(12)]
    content = {"channel_names": {str(index): name for index, name in enumerate(names)}}
    (tmp_path / "dataset.json").write_text(json.dumps(content, sort_keys=True))
    for directory in (tmp_path, tmp_path / "imagesTs", tmp_path / "fold_0/validation"):
        assert get_channel_names(find_dataset_json(directory)) == tuple(names)
    assert find_dataset_json(tmp_path / "unrelated") is None


@pytest.mark.parametrize("content", [["a.nii"], {"training": []}, {"labels": ["a.nii"]}])
def test_file_lists_of_other_tools_are_ignored(tmp_path, content):
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert find_dataset_json(tmp_path) is None


@pytest.mark.parametrize(
    ("content", "key"),
    [
        *(({"labels": {"tumour": value}}, "tumour") for value in (np.inf, np.nan, 1.5, -1, True, None, [], [[1]], "a")),
        *(({"mambaformer": value}, "mambaformer") for value in (None, "2021", [], {"edition": []}, {"version": 2})),
        ({"mambaformer": {"grades": ["HGG"]}}, "mambaformer.grades"),
        ({"channel_names": {"1": "T1", "2": "T2"}}, "channel_names"),
        ({"channel_names": {"T1": 0}}, "channel_names"),
        ({"channel_names": ["T1"], "labels": ["tumour"]}, "labels"),
        ({"regions_class_order": [1, np.inf]}, "regions_class_order"),
        ({"labels": {}, "file_ending": 3}, "file_ending"),
    ],
)
def test_invalid_entries_are_named(tmp_path, content, key):
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f'"{key}" in dataset.json') as error:
        find_dataset_json(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_foreground_labels_of_nnunet_and_the_decathlon():
    assert get_foreground_labels({"labels": {"background": 0, "a": [1, 2.0], "ignore": 3}}) == {"a": (1, 2)}
    assert get_foreground_labels({"labels": {"0": "background", "1": "edema"}}) == {"edema": (1,)}


@pytest.mark.parametrize("regions", [[[1, 2, 3], [1, 3], [3]], [[1, 2, 3, 4], [1, 2, 3], [1]]])
def test_predicted_labels_recover_the_regions_that_nnunet_writes(regions):
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    labels = {"background": 0, **dict(zip(["WT", "TC", "ET"], regions, strict=True))}
    masks = np.array([[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]])
    for class_order in itertools.permutations(range(1, 5), 3):
        prediction = LabelManager(labels, class_order).convert_probabilities_to_segmentation(masks.astype(float))
        table = get_predicted_labels({"labels": labels, "regions_class_order": class_order})
        np.testing.assert_array_equal([np.isin(prediction, values) for values in table.values()], masks)


@pytest.mark.parametrize(
    ("labels", "class_order"),
    [({}, [2, 1]), ({"a": [1, 2], "b": 2}, [1]), ({"a": [1, 2], "b": 2}, [1, 1]), ({"b": 2, "a": [1, 2]}, [2, 1])],
)
def test_an_uninterpretable_class_order_is_refused(labels, class_order):
    with pytest.raises(InputError, match="regions_class_order"):
        get_predicted_labels({"labels": labels, "regions_class_order": class_order})
