import pytest

from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset


@pytest.fixture
def download(tmp_path):
    """Six synthetic cases in the layout of 2019. Number 4 is low-grade."""
    write_phantom_dataset(tmp_path / "download", case_count=6, size=(16, 20, 18))
    return tmp_path / "download"
