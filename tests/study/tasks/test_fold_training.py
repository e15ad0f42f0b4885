import os
from unittest import mock

import torch

from nnunet_mambaformer.study.tasks import fold_training


def test_flops_are_counted_without_moving_the_weights():
    convolution = torch.nn.Conv3d(2, 2, 3, padding=1)
    flops = fold_training.count_flops(torch.nn.Sequential(convolution, convolution), [2, 4, 5, 6])
    assert flops == 2 * 2 * (2 * 2 * 27 * 120)
    assert convolution.weight.is_cpu


def test_progress_covers_the_training_steps_and_the_validation_cases(study_path, monkeypatch):
    monkeypatch.setattr(fold_training, "PROGRESS_INTERVAL_SECONDS", 0)
    calls = []
    with mock.patch.dict(os.environ):
        fold_training.train_fold(
            lambda *arguments: calls.append(arguments),
            str(study_path),
            None,
            "nnUNetTrainerMambaFormer3D",
            "main",
            2,
            "cpu",
        )
    assert calls[:4] == [("steps", step, 4) for step in range(1, 5)]
    assert {(unit, total_count) for unit, _, total_count in calls[4:]} == {("validation cases", 1)}
