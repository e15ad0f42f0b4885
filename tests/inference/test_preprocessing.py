import subprocess
import sys

import numpy as np
import pytest

from nnunet_mambaformer.datasets.case_discovery import create_case
from nnunet_mambaformer.inference.model_loader import Pipeline
from nnunet_mambaformer.inference.preprocessing import preprocess_case
from tests.inference.helpers import change_voxels, list_images, rewrite_images


@pytest.mark.parametrize("seed", range(6))
def test_preprocessing_without_resampling_equals_nnunets(segmenter, cases, seed):
    """Random zeros make holes, and cavities that reach the border through faces or only diagonally."""
    rng, card, files = np.random.default_rng(seed), segmenter.card.model_copy(deep=True), list_images(cases[0])
    axes = rng.permutation(3)
    card.plans.update(transpose_forward=axes.tolist(), transpose_backward=axes.argsort().tolist())
    card.configuration["use_mask_for_norm"] = [seed > index for index in range(4)]
    rewrite_images(files, change_voxels(lambda array: array * (np.random.default_rng(seed).random(array.shape) > 0.3)))
    pipeline = Pipeline(card)
    actual = preprocess_case(create_case(files, card.channels), pipeline)
    assert "preprocessor" not in vars(pipeline)
    expected, _, _ = pipeline.preprocessor.run_case(
        list(map(str, files)), None, pipeline.plans, pipeline.configuration, card.dataset
    )
    np.testing.assert_allclose(actual.volume, expected, atol=1e-6)


def test_a_case_without_resampling_imports_no_slow_library(model_file, cases, tmp_path):
    code = (
        "import sys; from nnunet_mambaformer import Segmenter, segment; _, source, model, output = sys.argv; "
        "assert segment(source, Segmenter(model, device='cpu', route='one-pass'), output).segmented; "
        "print(*{'pandas', 'skimage', 'SimpleITK', 'scipy.ndimage', 'matplotlib'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, cases[0], model_file, tmp_path / "output"], text=True)
    assert output.split() == []
