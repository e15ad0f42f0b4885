import numpy as np

from nnunet_mambaformer.datasets.phantoms import generate_phantom, write_phantom_dataset
from tests.datasets.helpers import hash_files


def test_the_seed_fixes_the_download(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_phantom_dataset(tmp_path / name, 4, 16, seed=seed)
    assert hash_files(tmp_path / "a") == hash_files(tmp_path / "b") != hash_files(tmp_path / "c")
    assert [len(list((tmp_path / "a" / grade).iterdir())) for grade in ("HGG", "LGG")] == [3, 1]


def test_tumours_lie_in_a_stripped_brain_and_have_mri_contrasts():
    for seed in range(10):
        (t1, t1ce, t2, flair), labels = generate_phantom((24, 28, 26), np.random.default_rng(seed))
        healthy = (t1 > 0) & (labels == 0)
        assert 0.2 < (t1 > 0).mean() < 0.4
        assert t1[labels > 0].all()
        assert flair[labels == 2].mean() > 1.5 * flair[healthy].mean()
        assert t1ce[labels == 3].mean() > 1.5 * t1ce[healthy].mean()
        assert t2[labels == 1].mean() > 1.5 * t2[healthy].mean()
