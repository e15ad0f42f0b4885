"""nnU-Net's own trainer in a study."""

import pytest
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, load_checkpoint
from nnunet_mambaformer.study.options import Experiment
from nnunet_mambaformer.study.study_directory import StudyDirectory
from nnunet_mambaformer.study.tasks import external_trainer
from tests.study.helpers import (
    DEFAULT_EXPERIMENT,
    install_trainer,
    read_report,
    read_scored_cases,
    read_validation_cases,
    run_study_in_process,
)

EXTERNAL_EXPERIMENT = Experiment("nnUNetTrainer", "main")


@pytest.fixture
def fold(study_path):
    return StudyDirectory(study_path).get_fold_directory(EXTERNAL_EXPERIMENT, 0)


def test_it_is_reported_on_the_studys_schedule_and_is_not_trained_twice(study_path, download, fold, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    trainers = ["MambaFormer3D", "nnUNetTrainer"]
    assert run_study_in_process(download, study_path, folds=0, trainers=trainers) == ["nnUNetTrainer-fold_0", "finish"]
    assert read_scored_cases(study_path) == dict.fromkeys(trainers, read_validation_cases(study_path, 0))
    assert "2 epochs of 2 steps, batch size 2, SGD at 0.01" in read_report(study_path)
    checkpoint = load_checkpoint(fold.find_checkpoint("final"))
    assert (checkpoint["trainer_name"], len(checkpoint["logging"]["train_losses"])) == ("nnUNetTrainer", 2)
    assert ("optimizer_state" not in checkpoint) == IS_NNUNET_2_9

    # An interrupted validation is repeated without training, and does not block the other models' evaluation.
    StudyDirectory(study_path).get_fold_directory(DEFAULT_EXPERIMENT, 1).summary_path.unlink()
    fold.summary_path.unlink()
    monkeypatch.setattr(nnUNetTrainer, "run_training", lambda self: pytest.fail("The fold is already trained."))
    assert run_study_in_process(download, study_path, folds=0, trainers=trainers) == ["nnUNetTrainer-fold_0", "finish"]
    assert fold.is_validated


def test_the_latest_checkpoint_is_rate_limited(study_path, download, monkeypatch):
    is_due_results, saved_epochs = iter([False, True, False, False]), []
    save_checkpoint = nnUNetTrainer.save_checkpoint

    def record_save(self, filename):
        if "checkpoint_latest" in filename:
            saved_epochs.append(self.current_epoch)
        save_checkpoint(self, filename)

    monkeypatch.setattr(external_trainer.RateLimiter, "is_due", lambda self: next(is_due_results))
    monkeypatch.setattr(nnUNetTrainer, "save_checkpoint", record_save)
    options = {"name": "longer", "epochs": 4, "steps": 1, "settings": {}}
    run_study_in_process(download, study_path, folds=0, trainers="nnUNetTrainer", **options)
    assert saved_epochs == [1]


def test_a_failure_while_saving_keeps_the_last_complete_checkpoint(study_path, download, fold, monkeypatch):
    save_checkpoint = nnUNetTrainer.save_checkpoint

    def fail_in_second_epoch(self, filename):
        if self.current_epoch == 1:
            with open(filename, "wb") as file:
                file.write(b"truncated")
            raise OSError(28, "No space left on device")
        save_checkpoint(self, filename)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="disk is full"):
        patch.setattr(nnUNetTrainer, "save_checkpoint", fail_in_second_epoch)
        run_study_in_process(download, study_path, folds=0, trainers="nnUNetTrainer")
    first_timestamps = load_checkpoint(fold.find_checkpoint("latest"))["logging"]["epoch_start_timestamps"]
    run_study_in_process(download, study_path, folds=0, trainers="nnUNetTrainer")
    timestamps = load_checkpoint(fold.find_checkpoint("final"))["logging"]["epoch_start_timestamps"]
    assert (len(timestamps), timestamps[:1]) == (2, first_timestamps)


def test_a_trainer_that_writes_no_final_checkpoint_fails_the_run(study_path, download, tmp_path, monkeypatch):
    source_code = (
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer\n"
        "class nnUNetTrainerNoCheckpoint(nnUNetTrainer):\n"
        "    def save_checkpoint(self, filename): pass\n"
    )
    install_trainer(tmp_path, monkeypatch, "no_checkpoint", source_code)
    with pytest.raises(InputError, match=r"nnUNetTrainerNoCheckpoint, fold 0: .* without a final checkpoint"):
        run_study_in_process(download, study_path, folds=0, trainers="nnUNetTrainerNoCheckpoint")
    assert "nnUNetTrainerNoCheckpoint, fold 0 failed" in read_report(study_path)
