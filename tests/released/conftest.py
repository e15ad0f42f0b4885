import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    """A fresh copy of the files that the first release wrote. README.md lists them."""
    directory = tmp_path / "released"
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory
