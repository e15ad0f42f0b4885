import json

import pytest

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.results_directory import get_fold, list_folds


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_fold_order_and_status_in_both_checkpoint_formats(tmp_path, suffix):
    for name in (
        *(f"fold_10/checkpoint_{kind}{suffix}" for kind in ("final", "best")),
        *(f"fold_2/checkpoint_{kind}{suffix}" for kind in ("latest", "best")),
        f"fold_0/checkpoint_final{suffix}.tmp",
        f"fold_0_old/checkpoint_final{suffix}",
        "fold_all/validation/summary.json",
        "fold_3",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [(fold.index, fold.has_results, fold.is_trained, fold.is_validated) for fold in list_folds(tmp_path)] == [
        (0, False, False, False),
        (2, True, False, False),
        (10, True, True, False),
        (None, True, False, True),
    ]
    assert get_fold(tmp_path, 2).find_checkpoint().name == f"checkpoint_latest{suffix}"


def test_summary_is_parsed_and_an_invalid_one_is_an_input_error(tmp_path):
    fold = get_fold(tmp_path, 0)
    fold.validation_directory.mkdir(parents=True)
    means = {"(1, 2, 3)": {"Dice": 0.9}, "(3,)": {"Dice": 0.7}, "1": {"Dice": 0.5}, "2": {"Dice": float("nan")}}
    cases = [{"prediction_file": path} for path in ("/a/b.nii.gz", "C:\\a\\c.nii.gz")]
    fold.summary_path.write_text(json.dumps({"mean": means, "metric_per_case": cases}))
    assert fold.read_summary().prediction_names == ["b.nii.gz", "c.nii.gz"]
    assert fold.read_summary().mean_dice == {(1, 2, 3): 0.9, (3,): 0.7, (1,): 0.5}
    for text in ("", "[]", '{"metric_per_case": [1]}'):
        fold.summary_path.write_text(text)
        with pytest.raises(InputError, match="--val"):
            fold.read_summary()
