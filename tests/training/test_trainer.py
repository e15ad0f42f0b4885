"""The trainer's hooks against the installed nnU-Net: loss, compilation, splits, best checkpoint and validation."""

import json
import shutil

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.training.optimizer import load_optimizer_state
from nnunet_mambaformer.training.validation import validate_fold
from nnunet_mambaformer.utils.filesystem import read_json
from tests.training.helpers import create_trainer, read_checkpoint, read_log, requires_nnunet_2_9


def test_the_loss_stays_uncompiled_where_nnunet_would_compile_it(workspace, monkeypatch):
    monkeypatch.delenv("nnUNet_compile", raising=False)
    monkeypatch.setattr(
        "nnunetv2.training.nnUNetTrainer.nnUNetTrainer.compile_available", lambda _: (True, ""), raising=False
    )
    trainer = create_trainer(workspace)
    network = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 4, 3)
    monkeypatch.setattr(network, "to", lambda _: network)
    monkeypatch.setattr(trainer, "build_network_architecture", lambda *_: network)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("the loss was compiled"))
    trainer.device = torch.device("cuda")
    trainer.initialize()
    assert trainer._do_i_compile()


@requires_nnunet_2_9
def test_the_log_gives_the_reason_for_not_compiling(workspace, monkeypatch):
    monkeypatch.delenv("nnUNet_compile", raising=False)
    unavailable = False, "Triton is not installed"
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.compile_available", lambda _: unavailable)
    trainer = create_trainer(workspace)
    trainer.initialize()
    trainer.device = torch.device("cuda")
    monkeypatch.setattr(trainer, "_save_debug_information", lambda: None)
    monkeypatch.setattr(trainer, "get_dataloaders", lambda: (None, None))
    monkeypatch.setattr("nnunet_mambaformer.training.trainer.get_training_dtype", lambda _: torch.bfloat16)
    trainer.on_train_start()
    log = read_log(workspace.get_model_directory())
    assert "Triton is not installed" in log and "Training eagerly" in log


def test_the_loss_with_regions_and_an_ignore_label_is_the_installed_nnunets(workspace):
    labels = {"background": 0, "whole": (1, 2, 3), "core": (2, 3), "enhancing": 3, "ignore": 4}
    workspace.write_configuration(batch_dice=True)  # The plugin's default, for nnUNetTrainer too.
    trainers = create_trainer(workspace), create_trainer(workspace, "nnUNetTrainer")
    for trainer in trainers:
        trainer.label_manager, trainer.enable_deep_supervision = LabelManager(labels, [1, 2, 3]), False
    generator = torch.Generator().manual_seed(0)
    logits, target = (
        torch.randn(2, 3, 4, 4, 4, generator=generator),
        torch.rand(2, 4, 4, 4, 4, generator=generator) < 0.3,
    )
    trainers[0].initialize()
    assert trainers[0].loss(logits, target) == trainers[1]._build_loss()(logits, target)


def test_optimizer_state_is_loaded_in_the_parameters_layout():
    def create_optimizer():
        weight = torch.arange(48.0).view(2, 3, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d)
        weight.requires_grad_().grad = weight.detach().sin()
        return weight, torch.optim.AdamW([weight], 0.1, fused=True)

    (expected, reference), (actual, optimizer) = create_optimizer(), create_optimizer()
    reference.step()
    optimizer.step()
    state = reference.state_dict()
    state["state"] = {
        0: {key: value.clone(memory_format=torch.contiguous_format) for key, value in state["state"][0].items()}
    }
    load_optimizer_state(optimizer, state)
    reference.step()
    optimizer.step()
    assert torch.equal(actual, expected)


PROGRESSIVE_TRAINER = """
from nnunetv2.training.nnUNetTrainer.variants.patch_size.nnUNetTrainer_PGPS import PGPSEfficiencyMixin
from nnunet_mambaformer.training.trainer import nnUNetTrainerMambaFormer3D

class nnUNetTrainerProgressive(PGPSEfficiencyMixin, nnUNetTrainerMambaFormer3D):
    patch_size_divisor = (8, 16, 16)

    def on_validation_epoch_end(self, outputs):
        for output in outputs:  # The first stage gets the highest pseudo Dice.
            output["tp_hard"], output["fp_hard"] = output["tp_hard"] * 0 + 1, output["fp_hard"] * 0 + self.current_epoch
            output["fn_hard"] *= 0
        super().on_validation_epoch_end(outputs)
"""


@requires_nnunet_2_9
def test_a_mixin_decides_which_epochs_compete_for_the_best_checkpoint(workspace, write_external_trainers):
    write_external_trainers(PROGRESSIVE_TRAINER)
    workspace.write_configuration(settings={"epochs": 4, "steps_per_epoch": 1})
    model = workspace.train_fold(trainer="nnUNetTrainerProgressive")
    best = read_checkpoint(model, "best")
    assert (best["current_epoch"], len(best["logging"]["ema_fg_dice"]), best["epoch_losses"]) == (3, 3, [])
    assert read_json(model / "plans.json")["configurations"]["tiny"]["patch_size"] == [16, 16, 16]


def rename_cases(workspace, names):
    """Replace the preprocessed cases by empty files, which is enough to create a split."""
    directory = workspace.preprocessed / "nnUNetPlans_3d_fullres"
    shutil.rmtree(directory)
    directory.mkdir()
    (workspace.preprocessed / "splits_final.json").unlink(missing_ok=True)
    for name in names:
        (directory / f"{name}.b2nd").touch()


def test_the_default_split_is_nnunets(workspace):
    rename_cases(workspace, [f"liver_{index}" for index in range(12)])
    create_trainer(workspace, "nnUNetTrainer").do_split()
    expected = read_json(path := workspace.preprocessed / "splits_final.json")
    path.unlink()
    create_trainer(workspace).do_split()
    assert read_json(path) == expected


@pytest.mark.parametrize("case_count", [2, 3, 4])
def test_fewer_than_five_cases_get_one_fold_each(workspace, case_count):
    rename_cases(workspace, cases := [f"liver_{index}" for index in range(case_count)])
    splits = [create_trainer(workspace, fold=fold).do_split() for fold in range(case_count)]
    assert sorted(case for _, (case,) in splits) == cases
    assert all(sorted(training + validation) == cases for training, validation in splits)


def test_one_case_needs_the_fold_all(workspace):
    rename_cases(workspace, ["liver_0"])
    with pytest.raises(InputError, match='Train the fold "all"'):
        create_trainer(workspace).do_split()
    assert create_trainer(workspace, fold="all").do_split() == (["liver_0"], ["liver_0"])


def test_repeat_scans_share_a_fold(workspace):
    rename_cases(workspace, cases := [f"P{patient}_visit{visit}" for patient in range(6) for visit in (1, 2, 3)])
    for fold in range(5):
        training, validation = create_trainer(workspace, fold=fold).do_split()
        assert not {case[:2] for case in training} & {case[:2] for case in validation}
    with pytest.raises(InputError, match=r"Fold 5 leaks validation data.*defines 5 folds"):
        create_trainer(workspace, fold=5).do_split()

    (workspace.preprocessed / "splits_final.json").write_text(json.dumps([{"train": cases[1:], "val": cases[:1]}]))
    assert create_trainer(workspace).do_split() == (cases[1:], cases[:1])
    assert "Fold 0 leaks validation data: it validates on P0_visit1" in read_log(workspace.get_model_directory())


def test_validation_reports_progress_for_any_trainer(workspace):
    workspace.write_configuration(settings={"epochs": 1})
    trainer, calls = create_trainer(workspace, fold="all"), []
    trainer.validation_progress = lambda *arguments: calls.append(arguments)
    trainer.run_training()
    trainer.perform_actual_validation()
    assert calls == [("validation cases", count, 5) for count in range(6)]

    trainer, calls = create_trainer(workspace, nnUNetTrainer.__name__), []
    trainer.initialize()
    validate_fold(trainer, mirror=False, progress=lambda *arguments: calls.append(arguments))
    assert calls == [("validation cases", 0, 1), ("validation cases", 1, 1)]
    assert (workspace.get_model_directory("nnUNetTrainer") / "fold_0" / "validation" / "summary.json").exists()
