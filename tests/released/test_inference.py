"""The model file and the `segment` output directory that the first release wrote."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from nnunet_mambaformer import Segmenter, export, info, segment
from tests.released.helpers import CASES, RESULTS, assert_same_image, read_voxels, snapshot_files

OPTIONS = {"device": "cpu", "float32": True}


@pytest.mark.parametrize("model", ["model.safetensors", RESULTS], ids=["model_file", "results_directory"])
def test_the_model_predicts_the_stored_labels_and_probabilities(released, tmp_path, model):
    output, expected = tmp_path / "output", released / "segmented"
    segmenter = Segmenter(released / model, route="few-tiles", **OPTIONS)  # The default of that release.
    segment(released / "source", segmenter, output, probabilities=True)
    for case in CASES:
        assert_same_image(output / f"{case}.nii.gz", expected / f"{case}.nii.gz")
    name = f"{CASES[5]}_probabilities.nii.gz"
    np.testing.assert_allclose(read_voxels(output / name), read_voxels(expected / name), atol=1e-4)


def test_info_describes_the_model_file(released):
    description = info(released / "model.safetensors")
    for expected in ("nnUNetTrainerMambaFormer3D", "FLAIR", "0.939"):
        assert expected in description


def test_export_writes_the_same_weights(released, tmp_path):
    export(released / RESULTS, tmp_path / "model.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), load_file(released / "model.safetensors"))


def test_segment_keeps_every_finished_case(released):
    output = released / "segmented"
    before, volumes = snapshot_files(output, "BraTS*"), (output / "volumes.csv").read_text()
    result = segment(released / "source", Segmenter(released / "model.safetensors", **OPTIONS), output)
    assert (len(result.segmented), len(result.kept), len(result.failed)) == (0, 6, 0)
    assert snapshot_files(output, "BraTS*") == before
    assert (output / "volumes.csv").read_text() == volumes
    assert not list(output.glob(".mambaformer/replaced-*"))
    assert all(case in (output / "index.html").read_text(encoding="utf-8") for case in CASES)


def test_segment_predicts_only_a_missing_case(released, tmp_path):
    output, name = released / "segmented", f"{CASES[1]}.nii.gz"
    shutil.move(output / name, tmp_path / name)
    before = snapshot_files(output, "BraTS*")
    result = segment(released / "source", Segmenter(released / "model.safetensors", **OPTIONS), output)
    assert (len(result.segmented), len(result.kept), len(result.failed)) == (1, 5, 0)
    assert_same_image(output / name, tmp_path / name)
    assert snapshot_files(output, "BraTS*").items() > before.items()
