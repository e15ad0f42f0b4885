"""Registration, skull stripping and resampling, against known motions and real scans."""

import json
import shutil
import sys

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from nnunet_mambaformer import prepare
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.phantoms import generate_phantom, write_phantom_dataset
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.preparation.brain_mask import find_brain_mask, is_clearly_stripped
from nnunet_mambaformer.preparation.prepared_directory import PreparedDirectory
from tests.datasets.helpers import find_one, read_voxels, rewrite_volume
from tests.preparation.moved_cases import PHANTOM_SHAPE, SEQUENCES, compute_dice, write_moved_case


@pytest.fixture
def requires_deepbet():
    import torch

    if not hasattr(torch.jit, "load"):
        pytest.skip("deepbet needs torch<2.16; `make test-extras` runs this test")


def prepare_one_case(source, output, brain_mask=None):
    (case,) = find_cases(source, allow_missing=True).cases
    directory = PreparedDirectory(output, brain_mask, include_labels=True)
    with directory.open_run([case]):
        return directory.prepare_case(case)


def get_failure(source, output, **options):
    (message,) = prepare(source, output, **options).failed.values()
    assert not list(output.glob("*/*.nii.gz"))
    return message


def add_background_noise(case):
    rng = np.random.default_rng(0)
    for sequence in case.motions:
        rewrite_volume(case.get_path(sequence), lambda voxels: voxels + rng.integers(1, 60, voxels.shape, np.int16))


@pytest.mark.parametrize(("seed", "label_sequence"), list(enumerate(SEQUENCES)))
def test_moved_sequences_are_registered_and_results_return_to_the_t1ce_grid(tmp_path, seed, label_sequence):
    case = write_moved_case(tmp_path / "p1", seed, label_sequence=label_sequence)
    prepared = prepare_one_case(case.directory, tmp_path / "out")
    assert max(case.measure_error_mm(tmp_path / "out", sequence) for sequence in SEQUENCES) < 0.5
    for path in (*prepared.case.images, prepared.case.labels):
        np.testing.assert_array_equal(nib.load(path).affine[:3, :3], np.diag([-1, -1, 1]))

    t1ce = nib.load(case.get_path("t1ce"))
    np.testing.assert_allclose(prepared.reference_grid.affine, t1ce.affine, atol=1e-4)
    assert prepared.slice_thickness_mm["T1ce"] == pytest.approx(max(t1ce.header.get_zooms()), abs=1e-3)
    expected = case.write_on_grid(tmp_path / "expected.nii", case.labels, "t1ce").T
    labels = read_voxels(prepared.case.labels).T
    restored = prepared.restore_labels(labels)
    assert set(np.unique(restored)) == {0, 1, 2, 3}
    assert compute_dice(restored > 0, expected > 0) > 0.9
    probabilities = prepared.restore_probabilities(np.stack([labels == 0, labels > 0]).astype(np.float32))
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)
    assert compute_dice(probabilities[1] > 0.5, expected > 0) > 0.9


def test_a_sequence_with_an_unrelated_origin_is_registered(tmp_path):
    case = write_moved_case(tmp_path / "p1")
    shift = nib.affines.from_matvec(np.eye(3), [300, -200, 100])
    rewrite_volume(case.get_path("t2"), affine=shift @ nib.load(case.get_path("t2")).affine)
    case.motions["t2"] = shift @ case.motions["t2"]
    prepare_one_case(case.directory, tmp_path / "out")
    assert case.measure_error_mm(tmp_path / "out", "t2") < 0.5


def test_a_case_without_t1ce_is_registered_to_another_sequence(tmp_path):
    case = write_moved_case(tmp_path / "p1", sequences=("t2", "flair"))
    prepared = prepare_one_case(case.directory, tmp_path / "out")
    assert (prepared.reference_channel, prepared.case.missing_channels) == ("FLAIR", ("T1", "T1ce"))
    assert prepared.reference_grid.shape == nib.load(case.get_path("flair")).shape[::-1]
    assert case.measure_error_mm(tmp_path / "out", "t2", reference="flair") < 0.5


def test_the_result_does_not_depend_on_axis_order_or_dtype(tmp_path):
    case = write_moved_case(tmp_path / "p1")
    first = prepare_one_case(case.directory, tmp_path / "first")
    for sequence in SEQUENCES:
        image = nib.load(case.get_path(sequence))
        reoriented = image.as_reoriented([[1, -1], [2, 1], [0, -1]])
        nib.save(nib.Nifti1Image(reoriented.get_fdata(), reoriented.affine), case.get_path(sequence))
    second = prepare_one_case(case.directory, tmp_path / "second")
    for first_path, second_path in zip(first.case.images, second.case.images, strict=True):
        np.testing.assert_allclose(read_voxels(first_path), read_voxels(second_path), atol=0.05)


def test_a_prepared_phantom_is_unchanged(tmp_path):
    write_phantom_dataset(tmp_path / "source", case_count=1, size=24)
    prepared = prepare_one_case(tmp_path / "source", tmp_path / "out")
    assert prepared.mask_source == "input"
    for path in (*prepared.case.images, prepared.case.labels):
        original = nib.load(find_one(tmp_path / "source", path.name))
        np.testing.assert_array_equal(read_voxels(path), original.dataobj)
        np.testing.assert_array_equal(nib.load(path).affine, original.affine)


@pytest.mark.parametrize("mask_sequence", ["t1ce", "flair"])
def test_a_brain_mask_moves_with_the_sequence_whose_grid_it_has(tmp_path, mask_sequence):
    case = write_moved_case(tmp_path / "p1")
    brain = read_voxels(case.get_path("t1ce")) > 100
    nib.save(
        nib.Nifti1Image(
            (read_voxels(case.get_path(mask_sequence)) > 100) * np.float32(0.8) + np.float32(0.1),
            nib.load(case.get_path(mask_sequence)).affine,
        ),
        tmp_path / "mask.nii",
    )
    add_background_noise(case)
    prepared = prepare_one_case(case.directory, tmp_path / "out", tmp_path / "mask.nii")
    assert prepared.mask_source == "file"
    assert compute_dice(read_voxels(tmp_path / "out/p1/p1_brainmask.nii.gz") > 0, brain) > 0.96
    for path in prepared.case.images:
        assert np.count_nonzero(read_voxels(path)) / 1000 == pytest.approx(prepared.brain_ml, rel=0.03)


@pytest.mark.parametrize(
    ("create_mask", "expected"),
    [
        (lambda labels: labels * 0, "is empty"),
        (lambda labels: labels == 3, "ml of the image; expected"),
        (lambda labels: np.ones(PHANTOM_SHAPE), "of its voxels on background"),
    ],
)
def test_an_implausible_brain_mask_is_refused(tmp_path, create_mask, expected):
    case = write_moved_case(tmp_path / "p1")
    case.write_on_grid(tmp_path / "mask.nii", create_mask(case.labels).astype(np.uint8), "t1ce")
    assert expected in get_failure(case.directory, tmp_path / "out", brain_mask=tmp_path / "mask.nii")


def test_a_file_named_after_another_sequence_is_refused(tmp_path):
    write_phantom_dataset(tmp_path / "source", case_count=1, size=20)
    paths = [str(find_one(tmp_path / "source", f"*_{name}.nii.gz")) for name in ("t1ce", "t1", "t2", "flair")]
    (manifest := tmp_path / "cases.csv").write_text(f"case,t1,t1ce,t2,flair\np1,{','.join(paths)}")
    assert "is given as T1, but its name" in get_failure(None, tmp_path / "out", manifest=manifest)


def test_labels_on_no_sequences_grid_are_refused(tmp_path):
    case = write_moved_case(tmp_path / "p1")
    nib.save(nib.Nifti1Image(case.labels, np.eye(4)), case.get_path("seg"))
    assert "is not on the grid of any sequence" in get_failure(case.directory, tmp_path / "out")


def test_labels_on_the_common_grid_of_two_displaced_sequences_are_refused(tmp_path):
    case = write_moved_case(tmp_path / "p1", label_sequence="flair")
    flair = nib.load(case.get_path("flair"))
    nib.save(nib.Nifti1Image(np.roll(flair.dataobj, 4, axis=0), flair.affine), case.get_path("t2"))
    assert "may have been drawn on FLAIR or T2" in get_failure(case.directory, tmp_path / "out")


def test_labels_outside_the_brain_are_refused(tmp_path):
    case = write_moved_case(tmp_path / "p1", label_sequence="t1ce")
    rewrite_volume(case.get_path("seg"), lambda labels: np.roll(labels, len(labels) // 2, axis=0))
    assert "of the labelled voxels are outside the brain mask" in get_failure(case.directory, tmp_path / "out")


def test_a_sequence_that_covers_part_of_the_brain_is_refused(tmp_path):
    case = write_moved_case(tmp_path / "p1")
    rewrite_volume(case.get_path("t2"), lambda voxels: voxels[: len(voxels) // 2])
    assert "T2 covers" in get_failure(case.directory, tmp_path / "out")
    assert prepare(case.directory, tmp_path / "out", skip_quality_checks=True).prepared == ["p1"]
    assert list(prepare(case.directory, tmp_path / "out").failed) == ["p1"]


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_spacing_in_the_wrong_unit_is_refused(tmp_path, scale):
    case = write_moved_case(tmp_path / "p1")
    rewrite_volume(case.get_path("t1"), affine=np.diag([scale, scale, scale, 1]))
    assert "the spacing and its unit" in get_failure(case.directory, tmp_path / "out")


def test_a_skull_without_deepbet_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepbet", None)
    case = write_moved_case(tmp_path / "p1")
    add_background_noise(case)
    assert 'pip install ".[scanner]"' in get_failure(case.directory, tmp_path / "out")


def test_a_stripped_image_loses_only_an_interpolated_rim():
    image = generate_phantom((40, 40, 40), np.random.default_rng(0))[0][1].astype(np.float32)
    grid, brain = Grid(image.shape, np.eye(4)), image != 0
    np.testing.assert_array_equal(find_brain_mask(image, grid)[0], brain)
    shifted = ndimage.shift(image, 0.4, order=1)
    assert np.count_nonzero(shifted) > 1.1 * brain.sum()
    assert find_brain_mask(shifted, grid)[0].sum() == pytest.approx(brain.sum(), rel=0.04)


def test_a_slab_of_a_head_with_a_zero_background_does_not_count_as_stripped():
    z, y, x = np.ogrid[-30:30, -30:30, -30:30]
    affine = np.diag([4.0, 4, 4, 1])
    brain, head = (np.sqrt(x**2 + y**2 + z**2) * 4 < radius_mm for radius_mm in (70, 92))
    results = [is_clearly_stripped(mask, Grid(mask.shape, affine)) for mask in (brain, head, head[24:36])]
    assert results == [True, False, False]


def test_a_real_brats_case_is_unchanged(real_data, tmp_path):
    prepared = prepare_one_case(real_data / "brats2019/HGG/BraTS19_CBICA_ABM_1", tmp_path)
    for path in (*prepared.case.images, prepared.case.labels):
        np.testing.assert_array_equal(read_voxels(path), read_voxels(find_one(real_data / "brats2019", path.name)))


def test_another_patients_sequence_is_refused_after_registration(real_data, tmp_path):
    source = tmp_path / "p1"
    source.mkdir()
    for sequence, name in (
        ("t1ce", "BraTS19_CBICA_ABM_1"),
        ("t1", "BraTS19_CBICA_ABM_1"),
        ("flair", "BraTS19_2013_20_1"),
    ):
        shutil.copyfile(find_one(real_data / "brats2019", f"{name}_{sequence}.nii.gz"), source / f"{sequence}.nii.gz")
    message = get_failure(source, tmp_path / "out", allow_missing=True)
    assert "(given as FLAIR) do not match" in message and "Registration did not correct it" in message


def test_the_raw_patients_mask_matches_the_reference(real_data, requires_deepbet, tmp_path):
    assert prepare(real_data / "raw_patient", tmp_path).prepared == ["TCGA-FG-6692"]
    expected = read_voxels(real_data / "raw_patient_brain_mask.nii.gz") > 0
    assert compute_dice(read_voxels(find_one(tmp_path, "*_brainmask.nii.gz")) > 0, expected) > 0.95
    assert json.loads(find_one(tmp_path, "preparation.json").read_text())["measurements"]["mask_source"] == "deepbet"
