import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.fixtures"]


@pytest.fixture(scope="session")
def real_data():
    """The directory of real BraTS cases, which may not be redistributed."""
    directory = os.environ.get("MAMBAFORMER_TEST_DATA")
    if not directory:
        pytest.skip("MAMBAFORMER_TEST_DATA is not set")
    return Path(directory).resolve()
