from types import SimpleNamespace

from nnunet_mambaformer.utils import progress
from nnunet_mambaformer.utils.progress import ProgressDisplay


def test_the_remaining_time_of_a_resumed_stage_uses_only_its_new_steps(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 50, 150, 160]).__next__))
    with ProgressDisplay(quiet=False).track_stage("Fold", lambda: 4) as report_progress:
        report_progress("steps", 800, 1000)
        report_progress("steps", 900, 1000)
    assert "Fold: 900 of 1,000 steps, 1 min 40 s left (1 h 8 min in total)" in capsys.readouterr().out


def test_the_total_time_during_validation_includes_the_training_of_queued_folds(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 0, 1000, 1000, 1030, 1060]).__next__))
    with ProgressDisplay(quiet=False).track_stage("Fold", lambda: 3) as report_progress:
        for arguments in [("steps", 0, 500), ("steps", 500, 500), ("cases", 0, 4), ("cases", 2, 4)]:
            report_progress(*arguments)
    assert "Fold: 2 of 4 cases, 30 s left (53 min 30 s in total)" in capsys.readouterr().out
