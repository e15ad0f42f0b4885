from types import SimpleNamespace

import pytest

from nnunet_mambaformer import InputError
from nnunet_mambaformer.study import resource_checks
from nnunet_mambaformer.study.options import Variant
from tests.study.helpers import run_study_in_process

BRATS_PATCH_SIZE = (128, 160, 112)  # Training with it peaks at 9.7 GB.


def test_the_planned_patch_size_is_rejected_in_8_gib_and_accepted_in_12():
    with pytest.raises(InputError, match=r"need about 9\.7 GB"):
        resource_checks.check_memory(Variant(), BRATS_PATCH_SIZE, 2, 8 * 2**30)
    assert resource_checks.check_memory(Variant(), BRATS_PATCH_SIZE, 2, 12 * 2**30)


def test_insufficient_disk_space_is_reported_before_training(study_path, download, monkeypatch):
    monkeypatch.setattr(resource_checks.shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(InputError, match="Not enough disk space"):
        run_study_in_process(download, study_path, folds=2)
