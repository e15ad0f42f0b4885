import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

from nnunet_mambaformer.brats.editions import EDITIONS
from nnunet_mambaformer.cli import main
from nnunet_mambaformer.datasets import conversion
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.phantoms import generate_phantom, write_phantom_dataset
from nnunet_mambaformer.datasets.raw_writer import reserve_dataset_id
from nnunet_mambaformer.errors import InputError
from tests.datasets.helpers import find_one, hash_files, read_voxels, rewrite_volume, set_voxel


def convert_to_sibling(source, dataset_id=1, **options):
    return convert(source, dataset_id, source.parent / "raw", progress=False, **options)


@pytest.mark.parametrize("edition", EDITIONS)
def test_every_edition_gives_the_stored_channels_and_numbering(tmp_path, edition):
    names = write_phantom_dataset(tmp_path / "download", 2, 16, edition, unlabelled_count=1)
    result = convert_to_sibling(tmp_path / "download")
    assert (result.training, result.test, result.folds) == (tuple(names[:2]), (names[2],), 2)
    images, labels = generate_phantom((16, 16, 16), np.random.default_rng([0, 0]))
    assert set(np.unique(labels)) == {0, 1, 2, 3}
    np.testing.assert_array_equal(read_voxels(result.folder / f"labelsTr/{names[0]}.nii.gz").T, labels)
    np.testing.assert_array_equal(
        [read_voxels(path).T for path in sorted(result.folder.glob(f"imagesTr/{names[0]}*"))], images
    )
    assert len(list(result.folder.glob("imagesTs/*"))) == 4
    dataset = json.loads((result.folder / "dataset.json").read_text())
    assert dataset["mambaformer"]["edition"] == edition
    assert list(dataset["labels"].values()) == [0, [1, 2, 3], [1, 3], [3]]
    assert dataset["regions_class_order"] == [2, 1, 3]


def decompress_files(download):
    for path in list(download.rglob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()


def change_letter_case(download):
    for path in list(download.rglob("*.gz")):
        case, suffix = path.name.rsplit("_", 1)
        path.rename(path.with_name(f"{case}_{suffix.upper() if 't1' in suffix else suffix.title()}"))


def add_wrapper_directories(download):
    (download / "Mes données/MICCAI BraTS (1)").mkdir(parents=True)
    for grade in ("HGG", "LGG"):
        (download / grade).rename(download / "Mes données/MICCAI BraTS (1)" / grade)


def flatten_with_grade_table(download):
    rows = [f"{directory.parent.name},{directory.name}" for directory in download.glob("*/*")]
    for path in list(download.rglob("*.gz")):
        path.rename(download / path.name)
    shutil.rmtree(download / "HGG")
    shutil.rmtree(download / "LGG")
    (download / "name_mapping.csv").write_text("\n".join(["Grade,BraTS_2019_subject_ID", *rows]))


def nest_files_as_kaggle(download):
    for path in list(download.rglob("*_t1*.gz")):
        path.with_suffix("").mkdir()
        path.rename(path.with_suffix("") / "00000057_brain_flair.nii")


def rename_label_map(download):
    path = find_one(download, "*003_1_seg*")
    path.rename(path.with_name("W39_1998.09.19_Segm.nii"))


def add_metadata_files(download):
    shutil.copytree(download / "HGG", download / "__MACOSX/HGG")
    for path in list(download.glob("?GG/*/*.gz")):
        for name in (f"._{path.name}", ".DS_Store", "survival_data.csv", "notes.xlsx"):
            path.with_name(name).write_bytes(b"metadata")


def change_label_dtypes(download):
    for path, dtype in zip(sorted(download.rglob("*_seg*")), ("int16", "uint16", "float32"), strict=False):
        rewrite_volume(path, lambda labels, dtype=dtype: labels.astype(dtype))


def change_form_codes(download):
    for path, (qform, sform) in zip(download.rglob("*001_1_[fs]*"), ((2, 0), (0, 2)), strict=True):
        affine = nib.load(path).affine
        affine[:3, :3] *= 1 + 5e-5  # More than nnU-Net's own check lets through.
        image = nib.Nifti1Image(read_voxels(path), None)
        image.header.set_qform(affine, qform)
        image.header.set_sform(affine, sform)
        nib.save(image, path)


@pytest.mark.parametrize(
    "modify_layout",
    [
        decompress_files,
        change_letter_case,
        add_wrapper_directories,
        flatten_with_grade_table,
        nest_files_as_kaggle,
        rename_label_map,
        add_metadata_files,
        change_label_dtypes,
        change_form_codes,
    ],
)
def test_a_download_variant_gives_the_same_bytes_and_is_not_modified(download, modify_layout):
    expected = hash_files(convert_to_sibling(download).folder)
    modify_layout(download)
    before = hash_files(download)
    directory = convert_to_sibling(download, 2).folder
    assert hash_files(directory) == expected
    assert hash_files(download) == before
    assert all(not path.is_symlink() and path.stat().st_nlink == 1 for path in directory.rglob("*.gz"))


def test_nnunet_accepts_the_dataset(download):
    from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    change_form_codes(download)
    directory = convert_to_sibling(download).folder
    verify_dataset_integrity(str(directory), num_processes=1)
    reader = determine_reader_writer_from_dataset_json(json.loads((directory / "dataset.json").read_text()))
    assert reader.__name__ == "SimpleITKIOWithReorient"


def test_all_errors_are_reported_together_and_nothing_is_written(tmp_path):
    download = tmp_path / "download"
    write_phantom_dataset(download, 12, 16)
    find_one(download, "*001_1_t2*").unlink()
    truncated = find_one(download, "*002_1_flair*")
    truncated.write_bytes(truncated.read_bytes()[:-200])
    rewrite_volume(find_one(download, "*002_1_t2*"), set_voxel(np.nan))
    rewrite_volume(find_one(download, "*003_1_t1.*"), affine=np.diag([-1, -1, 2, 1]))
    find_one(download, "*004_1_seg*").unlink()
    rewrite_volume(find_one(download, "*005_1_seg*"), set_voxel(7, np.uint8))
    shutil.copytree(find_one(download, "*006_1"), download / "copy")
    rewrite_volume(find_one(download, "*007_1_t1ce*"), np.zeros_like)
    rewrite_volume(find_one(download, "*008_1_seg*"), lambda labels: labels[1:])
    shutil.copy(find_one(download, "*009_1_t1.*"), find_one(download, "*009_1_t1ce*"))
    find_one(download, "*010_1_seg*").write_bytes(b"")
    causes = [
        (1, "T2 is missing"),
        (2, "truncated"),
        (2, "1 NaN"),
        (3, "_t1.nii.gz is on another grid"),
        (4, "(seg) is missing"),
        (5, "unknown label 7"),
        (6, "found twice"),
        (7, "blank"),
        (8, "has shape (15, 16, 16)"),
        (9, "given twice"),
        (10, "it is empty"),
    ]
    result = CliRunner().invoke(main, ["convert", str(download), "-d", "1", "--raw", str(tmp_path / "raw")])
    assert result.exit_code == 1
    for case_number, cause in causes:
        start = f"Case BraTS19_DRAWN_{case_number:03d}_1: "
        assert any(line.startswith(start) and cause in line for line in result.stderr.splitlines()), cause
    assert os.listdir(tmp_path / "raw") == []

    result = convert_to_sibling(download, skip_faulty=True)
    assert result.training == ("BraTS19_DRAWN_011_1", "BraTS19_DRAWN_012_1")
    assert len(list(result.folder.rglob("*.gz"))) == 10
    assert len(result.excluded_cases) == 10
    assert "Excluded 10 of 12" in result.format_summary()


def test_an_ambiguous_numbering_is_reported_with_the_other_errors(download):
    for path in download.rglob("*_seg*"):
        rewrite_volume(path, lambda labels: np.array([0, 2, 1, 0, 3], np.uint8)[labels])
    find_one(download, "*006_1_t2*").unlink()
    with pytest.raises(InputError, match=r"(?s)--numbering nnunet.*T2 is missing"):
        convert_to_sibling(download, skip_faulty=True)
    result = convert_to_sibling(download, numbering="nnunet", skip_faulty=True)
    assert result.edition.name == "2019"
    expected = generate_phantom((16, 20, 18), np.random.default_rng([0, 0]))[1]
    np.testing.assert_array_equal(read_voxels(find_one(result.folder, "*001_1.nii.gz")).T, expected)


def test_one_scan_under_two_names_stays_in_one_fold(download):
    (download / "HGG/BraTS19_COPY_A_1").mkdir()
    for path in find_one(download, "*001_1").iterdir():
        shutil.copy(path, download / "HGG/BraTS19_COPY_A_1" / path.name.replace("DRAWN_001", "COPY_A"))
    for seed in range(3):
        splits = json.loads(
            (convert_to_sibling(download, seed + 1, seed=seed).folder / "splits_final.json").read_text()
        )
        assert all(("BraTS19_COPY_A_1" in split["val"]) == ("BraTS19_DRAWN_001_1" in split["val"]) for split in splits)


def test_a_validation_set_or_one_patient_gets_no_folds(tmp_path):
    write_phantom_dataset(tmp_path / "download", 1, 16, unlabelled_count=2)
    unlabelled = convert(tmp_path / "download/validation", 1, tmp_path / "raw", progress=False)
    assert (len(unlabelled.training), len(unlabelled.test), unlabelled.edition.name) == (0, 2, "2019")
    assert 'fold "all"' in convert_to_sibling(tmp_path / "download", 2).notes[-1]
    assert not list(tmp_path.rglob("splits_final.json"))


@pytest.mark.parametrize("variable", ["raw", "preprocessed", "results"])
def test_a_used_id_is_refused(download, tmp_path, monkeypatch, variable):
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    (tmp_path / variable / "Dataset007_Other").mkdir(parents=True)
    with pytest.raises(InputError, match="Dataset007_Other"):
        convert(download, 7, progress=False)


def test_bad_destinations_are_refused(download, tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_raw", raising=False)
    for arguments, name, message in [
        ((1,), None, "nnUNet_raw is not set"),
        ((1, download / "raw"), None, "inside the source"),
        ((1000, tmp_path / "raw"), None, "1 to 999"),
        ((1, tmp_path / "raw"), "../up", "letters"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(download, *arguments, name=name)
    with reserve_dataset_id(tmp_path / "raw", 1), pytest.raises(InputError, match="Another conversion"):
        convert_to_sibling(download)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_run_leaves_nothing(download, tmp_path, monkeypatch, error):
    write = conversion.write_image

    def write_or_fail(path, *arguments):
        if "004" in path.name:
            raise error
        write(path, *arguments)

    monkeypatch.setattr(conversion, "write_image", write_or_fail)
    with pytest.raises(type(error)):
        convert_to_sibling(download)
    assert os.listdir(tmp_path / "raw") == []


def test_the_script_clears_what_a_killed_run_left_and_loads_no_torch(download, tmp_path):
    (tmp_path / "raw/.converting-019/dataset/imagesTr").mkdir(parents=True)
    (tmp_path / "raw/.converting-019/dataset/imagesTr/stale_0000.nii.gz").touch()
    script = Path(__file__).parents[2] / "dataset_conversion/convert_brats.py"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", script, download, "-d", "19"],
        env=os.environ | {f"nnUNet_{name}": str(tmp_path / name) for name in ("raw", "preprocessed", "results")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert os.listdir(tmp_path / "raw") == ["Dataset019_BraTS2019"]
    assert len(list(tmp_path.glob("raw/*/imagesTr/*"))) == 24
    assert "1 NCR, 2 ED, 4 ET" in result.stdout
    assert "6 training cases of 6 patients" in result.stdout
    assert "torch" not in result.stderr


def test_a_real_case(real_data, tmp_path):
    source = real_data / "brats2019/HGG/BraTS19_CBICA_ASA_1"
    directory = convert(source, 1, tmp_path, progress=False).folder
    np.testing.assert_array_equal(
        read_voxels(find_one(directory, "*_0003*")), read_voxels(find_one(source, "*_flair*"))
    )
    np.testing.assert_array_equal(
        read_voxels(find_one(directory / "labelsTr", "*")), np.minimum(read_voxels(find_one(source, "*_seg*")), 3)
    )


def test_a_misaligned_training_case_is_refused_unless_the_checks_are_skipped(tmp_path):
    write_phantom_dataset(tmp_path / "download", 1, 128)
    flair_path = find_one(tmp_path / "download", "*_flair*")
    rewrite_volume(flair_path, lambda image: np.roll(image, 12, axis=0))
    with pytest.raises(InputError, match=f"{flair_path.name}.*--skip-quality-checks"):
        convert_to_sibling(tmp_path / "download")
    assert len(convert_to_sibling(tmp_path / "download", skip_quality_checks=True).training) == 1


def test_label_maps_with_different_dataset_json_files_are_refused(download):
    labels = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 4}
    (download / "LGG/dataset.json").write_text(json.dumps({"labels": labels}))
    with pytest.raises(InputError, match="same labels"):
        convert_to_sibling(download)


def test_a_dataset_json_above_the_case_directories_defines_the_labels(download):
    expected = hash_files(convert_to_sibling(download).folder)
    for path in download.rglob("*_seg*"):
        rewrite_volume(path, lambda labels: np.array([0, 5, 6, 0, 7], np.uint8)[labels])
    (download / "dataset.json").write_text(json.dumps({"labels": {"necrosis": 5, "edema": 6, "enhancing": 7}}))
    assert hash_files(convert_to_sibling(download, 2).folder) == expected
