import os
import sys
import tempfile
from importlib import metadata
from importlib.machinery import PathFinder

import pytest
import torch
from click.testing import CliRunner

from nnunet_mambaformer import diagnostics, plugin
from nnunet_mambaformer.cli import main

CHECKS = [name for name in vars(diagnostics) if name.startswith("_check_")]


def run_checks(monkeypatch, *names, device="cpu"):
    """Run `doctor` with only the named checks, and return the findings' text by level."""
    for name in set(CHECKS) - set(names):
        monkeypatch.setattr(diagnostics, name, lambda *_: ())
    messages = {"ok": "", "note": "", "error": ""}
    for finding in diagnostics.doctor(device):
        messages[finding.level] += finding.text + "\n"
    return messages


@pytest.fixture
def temporary_root(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_a_working_installation_trains_predicts_and_leaves_no_files(monkeypatch, tmp_path, temporary_root):
    for variable in diagnostics.DIRECTORY_VARIABLES:
        monkeypatch.setenv(variable, str(tmp_path))
    result = CliRunner().invoke(main, ["doctor", "--device", "cpu"])
    assert result.exit_code == 0, result.output
    for expected in ("numba passed its self-check", f"nnUNet_results is {tmp_path}", "Inference on cpu passed"):
        assert expected in result.output
    line = next(line for line in result.output.splitlines() if "nnUNetTrainerMambaFormer3D:" in line)
    assert line.endswith(os.path.join("training", "trainer.py"))
    assert not [*tmp_path.iterdir(), *temporary_root.glob("mambaformer-*")]


def test_a_shadowing_trainer_that_exits_with_status_0_fails_both_checks(monkeypatch, tmp_path, temporary_root):
    (tmp_path / "old_copy.py").write_text(
        "import os\n"
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer\n"
        "class nnUNetTrainerMambaFormer3D(nnUNetTrainer):\n"
        "    def run_training(self):\n"
        "        os._exit(0)\n"
    )
    monkeypatch.setenv(plugin.SEARCH_PATH_VARIABLE, str(tmp_path), prepend=os.pathsep)
    messages = run_checks(monkeypatch, "_check_trainers", "_check_end_to_end")
    assert f"nnUNetTrainerMambaFormer3D is shadowed by {tmp_path / 'old_copy.py'}" in messages["error"]
    assert "Preprocessing passed" in messages["ok"]
    assert "Training and validation on cpu failed" in messages["error"]
    assert "Inference" not in messages["ok"]
    (directory,) = temporary_root.glob("mambaformer-*")
    assert str(directory) in messages["error"]
    assert list(directory.rglob("train_fold.log"))


def test_requesting_cuda_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "torch finds no CUDA GPU" in run_checks(monkeypatch, "_check_end_to_end", device="cuda")["error"]


def test_a_missing_hook_and_a_check_that_raises_fail_the_command(monkeypatch):
    monkeypatch.delenv(plugin.SEARCH_PATH_VARIABLE)
    monkeypatch.setitem(sys.modules, "nnunet_mambaformer.ops", None)
    monkeypatch.delattr("nnunet_mambaformer.ops", raising=False)
    monkeypatch.setenv("nnUNet_results", __file__)
    monkeypatch.setattr(diagnostics, "_check_end_to_end", lambda device: ())
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1
    for expected in ("hook has not run", "ModuleNotFoundError", "not a writable directory", "Found 3 errors"):
        assert expected in result.output


def test_an_unmet_requirement_is_an_error_unless_it_belongs_to_an_extra(monkeypatch):
    requirements = ["nnunetv2>=2.8.1,<2.10", "isal", 'torch<2.16; extra == "baselines"', 'submitit; extra == "slurm"']
    versions = {"nnunetv2": "2.10.0", "torch": "2.16.0", "monai": "1.6.2"}
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    monkeypatch.setattr(diagnostics, "_get_version", versions.get)
    messages = run_checks(monkeypatch, "_check_versions")
    assert messages["error"].splitlines() == [
        'nnunetv2 is 2.10.0. Run: pip install "nnunetv2<2.10,>=2.8.1"',
        'isal is not installed. Run: pip install "isal"',
    ]
    (note,) = messages["note"].splitlines()
    assert "baselines" in note
    assert note.endswith('pip install "torch<2.16"')


def test_a_fork_installed_as_nnunet_is_an_error(monkeypatch, tmp_path):
    files = {
        "nnunetv2/__init__.py": "",
        "nnunetv2/paths.py": "nnUNet_raw = None",
        "umamba-1.0.dist-info/METADATA": "Name: umamba\nVersion: 1.0",
        "umamba-1.0.dist-info/top_level.txt": "nnunetv2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(diagnostics, "find_spec", PathFinder.find_spec)
    errors = run_checks(monkeypatch, "_check_nnunet_origin")["error"]
    assert "pip uninstall umamba" in errors
    assert f"{tmp_path / 'nnunetv2'} is a fork or an old release" in errors


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
@pytest.mark.parametrize(("cuda_version", "expected"), [(None, "for the CPU only"), ("13.0", "Update the driver")])
def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch, tmp_path, cuda_version, expected):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    assert expected in run_checks(monkeypatch, "_check_devices")["error"]


def test_an_external_module_that_breaks_the_trainer_search_is_named(monkeypatch, tmp_path):
    (tmp_path / "broken.py").write_text("import a_package_that_is_missing\n")
    monkeypatch.setenv(plugin.SEARCH_PATH_VARIABLE, str(tmp_path), prepend=os.pathsep)
    errors = run_checks(monkeypatch, "_check_trainers")["error"]
    assert errors.endswith(f"'a_package_that_is_missing'\nIn {tmp_path / 'broken.py'}, line 1.\n")
