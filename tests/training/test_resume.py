"""Resuming, training from scratch, and processes that share a results directory."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nnunet_mambaformer.brats.postprocessing import PLANS_KEY
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, find_checkpoint, get_checkpoint_path
from nnunet_mambaformer.training import checkpoints
from nnunet_mambaformer.training.trainer import nnUNetTrainerMambaFormer3D
from nnunet_mambaformer.utils.filesystem import read_json
from tests.fixtures import TRAINER
from tests.training.helpers import (
    Interrupted,
    have_equal_weights,
    interrupt_at,
    read_checkpoint,
    read_log,
    requires_nnunet_2_9,
)

# nnUNetv2_train as if every step took five minutes, killed while the third of its checkpoints is half written.
KILLED_WHILE_SAVING = """
import itertools, os, pathlib, signal
from nnunetv2.run.run_training import run_training_entry
from nnunet_mambaformer.training import checkpoints

checkpoints.MAX_INTERVAL_SECONDS = 0
replace, count = pathlib.Path.replace, itertools.count(1)

def replace_or_kill(path, target):
    if target.stem == "checkpoint_latest" and next(count) == 3:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)

pathlib.Path.replace = replace_or_kill
run_training_entry()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_run_killed_twice_ends_with_the_weights_of_an_uninterrupted_one(workspace, tmp_path):
    settings = {"epochs": 5, "steps_per_epoch": 4}
    workspace.write_configuration(settings=settings)
    uninterrupted = replace(workspace, results=tmp_path / "uninterrupted").train_fold()
    model = workspace.get_model_directory()
    arguments = [workspace.dataset, "tiny", "0", "-tr", TRAINER, "-device", "cpu"]

    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *arguments], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    latest = read_checkpoint(model, "latest")
    assert (latest["current_epoch"], len(latest["epoch_losses"])) == (0, 2)
    assert list(model.glob("fold_0/.partial-*"))

    command = [sys.executable, "-u", str(Path(sys.executable).with_name("nnUNetv2_train")), *arguments, "--c"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.rstrip().endswith("Epoch 1") for line in process.stdout)
            process.send_signal(signal.SIGSTOP)
            for options in ({}, {"continue_training": True}):
                with pytest.raises(InputError, match="Another process is using"):
                    workspace.train_fold(**options)
            workspace.write_configuration(settings={"epochs": 1})
            workspace.train_fold(fold=1)
        finally:
            process.kill()
    assert not (model / "earlier").exists()
    interrupted = read_json(model / "fold_0" / "training.json")
    assert not interrupted["finished"]

    workspace.train_fold(continue_training=True)
    resumed, expected = read_checkpoint(model), read_checkpoint(uninterrupted)
    assert have_equal_weights(resumed, expected)
    assert have_equal_weights(read_checkpoint(model, "best"), read_checkpoint(uninterrupted, "best"))
    for key in ("train_losses", "val_losses", "lrs", "ema_fg_dice"):
        assert resumed["logging"][key] == expected["logging"][key]
    assert read_json(model / "fold_0" / "training.json")["seconds"] > interrupted["seconds"]
    assert not list(model.glob("fold_0/.partial-*"))


DROPOUT_AND_TRANSFORMS = """
from torch import nn
from nnunet_mambaformer.training.trainer import nnUNetTrainerMambaFormer3D as Base

class Halve:  # nnU-Net unloads this module after importing the trainer, so pickle cannot find the class.
    def __call__(self, **sample):
        return sample | {"image": sample["image"] / 2}

class nnUNetTrainerMine(Base):
    fixed_settings = {"optimizer": "sgd"}

    @staticmethod
    def build_block(width, settings):
        return nn.Sequential(nn.Conv3d(width, width, 1), nn.Dropout(0.5))

    @staticmethod
    def get_training_transforms(*args, **kwargs):
        composed = Base.get_training_transforms(*args, **kwargs)
        composed.transforms.append(Halve())
        return composed
"""


def test_resuming_is_exact_with_dropout_and_the_nnunet_loader(
    workspace, write_external_trainers, tmp_path, monkeypatch, capsys
):
    write_external_trainers(DROPOUT_AND_TRANSFORMS)
    monkeypatch.setattr(checkpoints, "MAX_INTERVAL_SECONDS", 0)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    uninterrupted = replace(workspace, results=tmp_path / "uninterrupted").train_fold(trainer="nnUNetTrainerMine")
    assert "with the nnU-Net loader" in capsys.readouterr().out
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    with interrupt_at(1, 1), pytest.raises(Interrupted):
        workspace.train_fold(trainer="nnUNetTrainerMine")
    resumed = workspace.train_fold(trainer="nnUNetTrainerMine", continue_training=True)
    assert have_equal_weights(read_checkpoint(resumed), read_checkpoint(uninterrupted))


def test_on_resuming_the_saved_settings_apply_but_other_data_is_refused(workspace):
    with interrupt_at(1, 0), pytest.raises(Interrupted):
        workspace.train_fold()
    workspace.write_configuration(spacing=[2.0, 2.0, 2.0])
    with pytest.raises(InputError, match=r"spacing: saved \[1.0, 1.0, 1.0\], now \[2.0, 2.0, 2.0\]"):
        workspace.train_fold(continue_training=True)
    workspace.write_configuration(settings={"epochs": 9, "stem_width": 4}, patch_size=[8, 8, 8])
    model = workspace.train_fold(continue_training=True)
    saved = read_json(model / "plans.json")["configurations"]["tiny"]
    assert (saved["patch_size"], saved["mambaformer"]["stem_width"]) == ([16, 16, 16], 8)
    assert read_checkpoint(model)["current_epoch"] == 2


def test_training_from_scratch_archives_previous_results(workspace):
    model = workspace.train_fold()
    first = read_checkpoint(model)
    workspace.write_configuration(settings={"stem_width": 4})
    with interrupt_at(1, 0), pytest.raises(Interrupted):
        workspace.train_fold()
    (archive,) = (model / "earlier").iterdir()
    assert have_equal_weights(read_checkpoint(archive), first)
    assert read_json(archive / "plans.json")["configurations"]["tiny"]["mambaformer"]["stem_width"] == 8
    assert (archive / "fold_0" / "validation" / "summary.json").exists()
    # nnU-Net's --c would prefer the old final checkpoint to the new latest one.
    workspace.train_fold(continue_training=True)
    assert read_checkpoint(model)["mambaformer"]["settings"]["stem_width"] == 4


def test_the_seed_changes_the_weights(workspace):
    first = read_checkpoint(workspace.train_fold())
    workspace.write_configuration(settings={"seed": 1})
    assert not have_equal_weights(read_checkpoint(workspace.train_fold()), first)


def test_a_fold_that_differs_from_its_siblings_is_refused(workspace):
    model = workspace.train_fold(0)
    plans = (model / "plans.json").read_text()
    workspace.write_configuration(settings={"state_size": 8})
    with pytest.raises(InputError, match=r"differs from fold_0 .*\n  state_size: saved 4, now 8"):
        workspace.train_fold(1)
    assert (model / "plans.json").read_text() == plans


def test_only_new_training_steps_clear_the_postprocessing(workspace):
    model = workspace.train_fold()
    final = find_checkpoint(model / "fold_0", "final").read_bytes()
    (model / "plans.json").write_text(json.dumps({**read_json(model / "plans.json"), PLANS_KEY: {"version": 1}}))
    workspace.train_fold(only_run_validation=True)
    workspace.train_fold(continue_training=True)
    assert PLANS_KEY in read_json(model / "plans.json")
    assert find_checkpoint(model / "fold_0", "final").read_bytes() == final
    workspace.train_fold(1)
    assert PLANS_KEY not in read_json(model / "plans.json")


def test_a_kill_just_before_the_final_checkpoint_still_finishes(workspace):
    fold = workspace.train_fold() / "fold_0"
    expected = read_checkpoint(fold.parent)
    shutil.move(get_checkpoint_path(fold, "final"), get_checkpoint_path(fold, "latest"))
    workspace.train_fold(continue_training=True)
    assert have_equal_weights(read_checkpoint(fold.parent), expected)
    assert not find_checkpoint(fold, "latest")


def test_a_task_is_due_within_its_time_fraction_or_after_four_minutes(monkeypatch):
    now = 0.0
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now)
    limiter = checkpoints.RateLimiter()
    assert limiter.is_due()
    for duration, wait in ((1, 20), (30, 240)):
        with limiter.measure_duration():
            now += duration
        now += wait - 1
        assert not limiter.is_due()
        now += 1
        assert limiter.is_due()


def test_a_fold_is_never_validated_on_cases_that_it_trained_on_under_an_earlier_split(workspace):
    path = workspace.preprocessed / "splits_final.json"
    first, second, third = (f"BraTS19_DRAWN_00{number}_1" for number in (1, 2, 3))
    path.write_text(json.dumps([{"train": [first, second], "val": [third]}]))
    workspace.write_configuration(settings={"epochs": 1, "steps_per_epoch": 1})
    summary = workspace.train_fold() / "fold_0" / "validation" / "summary.json"
    before = summary.read_bytes()
    path.write_text(json.dumps([{"train": [first, third], "val": [second]}]))
    for option in ("only_run_validation", "continue_training"):
        with pytest.raises(InputError, match=f"has trained on {second}, which"):
            workspace.train_fold(**{option: True})
    assert summary.read_bytes() == before


@requires_nnunet_2_9
def test_sigusr1_stops_after_the_step_and_resuming_is_exact(workspace, tmp_path, monkeypatch):
    workspace.write_configuration(settings={"steps_per_epoch": 3})
    uninterrupted = replace(workspace, results=tmp_path / "uninterrupted").train_fold()
    train_step = nnUNetTrainerMambaFormer3D.train_step

    def signal_and_step(self, batch):
        if (self.current_epoch, len(self.epoch_outputs)) == (1, 1):
            signal.raise_signal(signal.SIGUSR1)
        return train_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(nnUNetTrainerMambaFormer3D, "train_step", signal_and_step)
        workspace.train_fold()
    latest = read_checkpoint(workspace.get_model_directory(), "latest")
    assert (caught.value.code, latest["current_epoch"], len(latest["epoch_losses"])) == (0, 1, 2)
    assert have_equal_weights(
        read_checkpoint(workspace.train_fold(continue_training=True)), read_checkpoint(uninterrupted)
    )


@requires_nnunet_2_9
def test_a_fold_that_nnunet_converted_to_safetensors_validates_and_counts_as_in_use(workspace):
    from nnunetv2.utilities.convert_checkpoints import convert_checkpoint

    fold = workspace.train_fold() / "fold_0"
    expected = read_json(fold / "validation" / "summary.json")
    torch.save(read_checkpoint(fold.parent), fold / "checkpoint_final.pth")
    for path in fold.glob("*.safetensors"):
        path.unlink()
    convert_checkpoint(str(fold / "checkpoint_final.pth"))
    assert not list(fold.glob("*.pth")) and "optimizer_state" not in read_checkpoint(fold.parent)
    workspace.train_fold(continue_training=True)
    assert read_json(fold / "validation" / "summary.json") == expected
    workspace.write_configuration(settings={"state_size": 8})
    with pytest.raises(InputError, match="differs from fold_0"):
        workspace.train_fold(1)


@requires_nnunet_2_9
def test_the_newer_of_two_formats_is_resumed_and_both_are_replaced(workspace):
    workspace.write_configuration(settings={"epochs": 3})
    fold = workspace.get_model_directory() / "fold_0"
    with interrupt_at(1, 0), pytest.raises(Interrupted):
        workspace.train_fold()
    newer = read_checkpoint(fold.parent, "latest")
    newer["mambaformer"]["seconds"] = 1000.0
    torch.save(newer, fold / "checkpoint_latest.pth")
    os.utime(fold / "checkpoint_latest.safetensors", (0, 0))
    workspace.train_fold(continue_training=True)
    assert read_json(fold / "training.json")["seconds"] > 1000
    assert {path.name for path in fold.glob("checkpoint_*")} == {
        "checkpoint_best.safetensors",
        "checkpoint_final.safetensors",
    }


@pytest.mark.skipif(IS_NNUNET_2_9, reason="requires nnU-Net 2.8")
def test_a_safetensors_fold_is_not_trained_again_by_nnunet_2_8(workspace):
    path = workspace.get_model_directory() / "fold_0" / "checkpoint_latest.safetensors"
    path.parent.mkdir(parents=True)
    path.touch()
    with pytest.raises(InputError, match=r"requires nnU-Net 2\.9"):
        workspace.train_fold(continue_training=True)


def test_kernel_choices_are_saved_restored_and_logged(workspace, monkeypatch):
    choices, restored = {"GPU": {"scan": {"selected": "triton"}}}, []
    monkeypatch.setattr(checkpoints.ops, "get_kernel_choices", lambda: choices)
    monkeypatch.setattr(checkpoints.ops, "restore_kernel_choices", restored.append)
    monkeypatch.setattr("nnunet_mambaformer.training.loop.describe_kernel_choices", lambda _: ["scan: triton"])
    assert read_log(workspace.train_fold()).count("scan: triton") == 1
    workspace.train_fold(only_run_validation=True)
    assert restored == [choices]
