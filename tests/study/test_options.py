"""Invalid options are rejected before anything is written, and the command line is parsed."""

import json
import re

import pytest
from click.testing import CliRunner

from nnunet_mambaformer.cli import main
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.model.settings import Settings
from nnunet_mambaformer.study.options import create_variant
from tests.study.helpers import CASES, NETWORK, hash_files, run_study_in_process, write_splits


def test_a_dry_run_prints_the_plan_and_writes_nothing(study_path, source, tmp_path, capsys):
    hashes = hash_files(study_path)
    assert (
        run_study_in_process(
            source, study_path, folds=[1, 2], trainers=["MambaFormer3D", "nnUNetTrainer"], dry_run=True
        )
        == []
    )
    expected_stages = "Stages:\n  train MambaFormer3D, fold 2\n  train nnUNetTrainer, folds 1, 2\n  evaluate and export"
    assert expected_stages in capsys.readouterr().out
    assert hash_files(study_path) == hashes

    flair_path = next(source.glob("HGG/*/*_flair.nii.gz"))
    flair_path.with_name(flair_path.name.replace("flair", "adc")).write_bytes(flair_path.read_bytes())
    run_study_in_process(source, tmp_path / "new", dry_run=True)
    assert "_adc.nii.gz" in capsys.readouterr().out
    assert not (tmp_path / "new").exists()
    flair_path.unlink()
    with pytest.raises(InputError, match=r"(?i)Case BraTS19.*flair"):
        run_study_in_process(source, tmp_path / "new", dry_run=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 5}, "no fold 5"),
        ({"trainers": "nnUNetTrainerMamba"}, "no trainer named"),
        ({"trainers": "nnUNetTrainer_5epochs"}, "trains for 5 epochs"),
        ({"trainers": "nnUNetTrainer_1epoch"}, "trains for 1 epoch"),
        ({"trainers": "nnUNetTrainer"}, "widths has no effect on nnUNetTrainer"),
        ({"trainers": ["NoMamba", "nnUNetTrainer"]}, "state_size has no effect"),
        ({"trainers": "NoMamba", "settings": {"mamba": True}}, "mamba has no effect .* sets mamba=False"),
        ({"settings": NETWORK | {"mamba": False}}, "state_size has no effect .* mamba=false"),
        ({"settings": {"learningrate": 1.0}}, 'Did you mean "learning_rate"'),
        ({"settings": {"epochs": 3}}, "Pass only one of them"),
        ({"name": "../up"}, "--name is"),
        ({"name": "3d_fullres"}, "--name is"),
        ({"patch": [64, 64]}, "one size or three"),
        ({"device": "cuda:99"}, "torch finds"),
        ({"device": "meta"}, "expected cpu, cuda"),
        ({"edition": "1999", "dry_run": True}, "--edition is '1999'"),
        ({"sbatch": {"mem": "1G"}}, "without --slurm"),
        ({"settings": {}, "patch": 2048}, "Not enough memory"),
    ],
)
def test_invalid_options_are_rejected_before_any_stage(download, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_study_in_process(download, tmp_path, **options)
    assert hash_files(tmp_path) == {}


@pytest.mark.parametrize("value", ["", "-1", "many"])
def test_an_invalid_loader_process_count_is_rejected(download, tmp_path, monkeypatch, value):
    monkeypatch.setenv("nnUNet_n_proc_DA", value)
    with pytest.raises(InputError, match="nnUNet_n_proc_DA"):
        run_study_in_process(download, tmp_path)


def test_an_invalid_split_is_rejected_before_any_stage(download, tmp_path):
    splits = write_splits(tmp_path, [{"train": CASES, "val": CASES[:1]}])
    with pytest.raises(InputError, match="cases that it trains on"):
        run_study_in_process(download, tmp_path / "study", folds=0, splits=splits)
    assert hash_files(tmp_path / "study") == {}


def test_a_patch_size_that_the_unet_cannot_downsample_is_rejected(study_path, download):
    with pytest.raises(InputError, match="Pass --patch 20,20,20"):
        run_study_in_process(download, study_path, name="odd", patch=18, settings={}, trainers="nnUNetTrainer")


def test_a_directory_that_is_not_a_study_is_not_modified(study_path, source, tmp_path):
    with pytest.raises(InputError, match="inside the source"):
        run_study_in_process(source, source / "study")
    with pytest.raises(InputError, match="would be replaced by the study's own nnUNet_raw"):
        run_study_in_process(study_path / "nnUNet_raw" / "Dataset001_Study", study_path)
    (tmp_path / "report.html").write_text("user data")
    with pytest.raises(InputError, match="is not a study"):
        run_study_in_process(source, tmp_path)
    for content, message in [({"version": 2}, "Upgrade"), ([], "damaged"), ({"version": 1, "contents": 3}, "damaged")]:
        (study_path / "study.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            run_study_in_process(source, study_path)


@pytest.fixture
def parse_arguments(download, monkeypatch):
    """A function that returns the keyword arguments with which the command calls `run`."""

    def parse(flags):
        arguments = {}

        def record_arguments(**keywords):
            arguments.update(keywords)
            raise SystemExit(0)

        monkeypatch.setattr("nnunet_mambaformer.study.run.run", record_arguments)
        assert CliRunner().invoke(main, ["run", "-o", "study", *flags.split(), str(download)]).exit_code == 0
        return arguments

    return parse


def test_lists_and_key_value_pairs_are_parsed(parse_arguments):
    arguments = parse_arguments(
        "-f 0 2 --folds 3-4 --patch 16 32 48 --set mamba=False --set depths=1,2,3,4 --set optimizer=sgd "
        "--set learning_rate=1e-3 --sbatch time=1:00:00 --trainers VNet,UNETR nnUNetTrainer"
    )
    assert (arguments["folds"], arguments["patch"]) == ([0, 2, 3, 4], [16, 32, 48])
    assert arguments["sbatch"] == {"time": "1:00:00"}
    assert arguments["trainers"] == ["VNet", "UNETR", "nnUNetTrainer"]
    assert arguments["settings"] == {"mamba": False, "depths": [1, 2, 3, 4], "optimizer": "sgd", "learning_rate": 1e-3}
    assert parse_arguments("--folds all")["folds"] == []


@pytest.mark.parametrize(("text", "value"), [(".001", 0.001), ("1.", 1.0), ("3.e-4", 3e-4), ("None", None), (".", ".")])
def test_a_setting_may_be_a_python_literal(parse_arguments, text, value):
    assert parse_arguments(f"--set key={text}")["settings"] == {"key": value}


@pytest.mark.parametrize(
    ("text", "expected"), [("0.5,.75,1", (0.5, 0.75, 1)), ("[0.5,1]", (0.5, 1)), ("1", (1,)), ("[1]", (1,))]
)
def test_patch_scales_is_a_list_of_any_length(parse_arguments, text, expected):
    settings = parse_arguments(f"--set patch_scales={text}")["settings"]
    assert create_variant(settings, None, None, None, None).resolve_settings().patch_scales == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--folds first",
        "--epochs 1 --epochs 2",
        "--set seed=1 --set seed=2",
        "--sbatch mem=1G --sbatch mem=2G",
        "--device meta",
    ],
)
def test_invalid_or_repeated_options_are_usage_errors(download, tmp_path, flags):
    assert CliRunner().invoke(main, ["run", str(download), "-o", str(tmp_path), *flags.split()]).exit_code == 2


def test_the_help_lists_every_key_of_set():
    listing = CliRunner().invoke(main, ["run", "--help"]).output.partition("Keys of --set:")[2]
    assert set(re.findall(r"^  (\w+)  ", listing, re.MULTILINE)) == Settings.__dataclass_fields__.keys() - {
        "architecture"
    }
