import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from nnunetv2.training.logging.nnunet_logger import MetaLogger

from nnunet_mambaformer.plugin import SEARCH_PATH_VARIABLE


@pytest.fixture
def workspace(phantom_dataset, tmp_path, monkeypatch):
    """A copy of the phantoms that a test may change. The plot takes longer than a tiny training, so it is blank."""
    shutil.copytree(phantom_dataset.root, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda _, directory: Path(directory, "progress.png").touch())
    copy = replace(phantom_dataset, root=tmp_path, results=tmp_path / "results")
    with copy.set_environment():
        yield copy


@pytest.fixture
def write_external_trainers(tmp_path, monkeypatch):
    """A function that saves source code as a user's external trainers, in a directory that is searched first."""

    def write_trainers(source):
        directory = tmp_path / "my_trainers"
        directory.mkdir()
        (directory / "my_own_trainers.py").write_text(source)
        monkeypatch.setenv(SEARCH_PATH_VARIABLE, str(directory) + os.pathsep + os.environ[SEARCH_PATH_VARIABLE])

    return write_trainers
