"""A directory in which oedema is 1 in some label maps and 2 in others is refused."""

import numpy as np
import pytest

from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.submission import submission
from nnunet_mambaformer.errors import InputError
from tests.evaluation.helpers import create_tumour, write_label_maps

LABEL_MAPS = {f"BraTS-GLI-0000{index}-000": create_tumour() for index in range(3)}
SWAPPED_CASE = "BraTS-GLI-00009-000"
MIXED_LABEL_MAPS = LABEL_MAPS | {SWAPPED_CASE: create_tumour(ncr=2, ed=1)}
ERROR_PATTERN = f"mixes two label numberings.* is 1 in \\S*{SWAPPED_CASE}"


@pytest.mark.parametrize("numbering", [None, "2023"])
def test_submission_is_refused(tmp_path, numbering):
    with pytest.raises(InputError, match=ERROR_PATTERN):
        submission(write_label_maps(tmp_path / "mixed", MIXED_LABEL_MAPS), tmp_path / "output", numbering=numbering)
    result = submission(write_label_maps(tmp_path / "uniform", LABEL_MAPS), tmp_path / "output", numbering=numbering)
    assert result.files.keys() == LABEL_MAPS.keys()


def test_conversion_is_refused(tmp_path):
    source, random = (
        write_label_maps(tmp_path / "source", MIXED_LABEL_MAPS, suffix="-seg.nii.gz"),
        np.random.default_rng(0),
    )
    for modality in ("t1n", "t1c", "t2w", "t2f"):
        images = {case: random.integers(1, 999, (16, 16, 16), np.int16) for case in MIXED_LABEL_MAPS}
        write_label_maps(source, images, suffix=f"-{modality}.nii.gz")
    with pytest.raises(InputError, match=ERROR_PATTERN):
        convert(source, 1, tmp_path / "raw", skip_faulty=True, skip_quality_checks=True)
    assert not list((tmp_path / "raw").iterdir())
