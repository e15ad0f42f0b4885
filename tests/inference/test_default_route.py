import numpy as np

from nnunet_mambaformer import Segmenter, segment
from tests.inference.helpers import edit_json, read_voxels


def test_the_default_continues_an_output_directory_on_its_route(results, cases, tmp_path):
    edit_json(results / "plans.json", lambda plans: plans["configurations"]["trained"].update(patch_size=[18] * 3))
    default, few_tiles, one_pass = (
        Segmenter(results, 0, device="cpu", route=route) for route in ("auto", "few-tiles", "one-pass")
    )

    def assert_route(output, segmenter):
        actual = read_voxels(output / f"{cases[1].name}_probabilities.nii.gz").T
        assert np.array_equal(actual, segmenter.segment(cases[1], probabilities=True).probabilities)

    segment(cases[0], few_tiles, tmp_path / "old", probabilities=True)
    assert segment(cases[0].parent, default, tmp_path / "old", probabilities=True).kept == [cases[0].name]
    assert_route(tmp_path / "old", few_tiles)
    segment(cases[1], default, tmp_path / "fresh", probabilities=True)
    assert_route(tmp_path / "fresh", one_pass)
    first, second = (
        read_voxels(tmp_path / name / f"{cases[1].name}_probabilities.nii.gz") for name in ("old", "fresh")
    )
    assert not np.array_equal(first, second)
