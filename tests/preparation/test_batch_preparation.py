"""`mambaformer prepare`: its layout, accounting, resumption and overwrite protection."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from nnunet_mambaformer import InputError, convert, prepare
from nnunet_mambaformer.cli import main
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from tests.datasets.helpers import find_one, hash_files, read_voxels, rewrite_volume
from tests.preparation.dicom.helpers import write_case_as_dicom
from tests.preparation.moved_cases import SEQUENCES, write_moved_case

NAMES = ["BraTS19_DRAWN_001_1", "BraTS19_DRAWN_002_1"]


@pytest.fixture
def source(tmp_path):
    write_phantom_dataset(tmp_path / "source", case_count=2, size=20)
    return tmp_path / "source"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def read_table(output):
    with (output / "prepared.csv").open(newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_convert_reads_the_output_with_the_manifests_patients_and_grades(tmp_path, output):
    lines = ["case,patient,grade,t1,t1ce,t2,flair,seg"]
    for seed, (name, patient, grade) in enumerate([("a", "x", "HGG"), ("b", "x", "HGG"), ("c", "y", "LGG")]):
        case = write_moved_case(tmp_path / name, seed, label_sequence="flair")
        lines.append(",".join([name, patient, grade, *(str(case.get_path(key)) for key in (*SEQUENCES, "seg"))]))
    (tmp_path / "cases.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="mambaformer prepare"):
        convert(None, 1, tmp_path / "raw", manifest=tmp_path / "cases.csv", numbering="2023")

    assert prepare(None, output, manifest=tmp_path / "cases.csv").prepared == ["a", "b", "c"]
    result = convert(output, 1, tmp_path / "raw", numbering="2023")
    assert result.training == ("a", "b", "c")
    assert result.patients["a"] == result.patients["b"] != result.patients["c"]
    grades = json.loads((result.folder / "dataset.json").read_text())["mambaformer"]["grades"]
    assert grades == {"a": "HGG", "b": "HGG", "c": "LGG"}


def test_a_raw_dataset_keeps_its_numbering_and_its_test_set(source, tmp_path, output):
    dataset = convert(source, 1, tmp_path / "raw").folder  # 2019's names, but the stored numbering.
    for path in list(dataset.glob(f"*Tr/{NAMES[1]}*")):
        (directory := dataset / path.parent.name.replace("Tr", "Ts")).mkdir(exist_ok=True)
        path.rename(directory / path.name)
    assert prepare(dataset, output).prepared == NAMES
    result = convert(output, 2, tmp_path / "raw")
    assert (result.training, result.test) == ((NAMES[0],), (NAMES[1],))
    np.testing.assert_array_equal(
        *(read_voxels(path / f"labelsTr/{NAMES[0]}.nii.gz") for path in (dataset, result.folder))
    )


def test_a_case_joins_the_training_set_when_it_gets_labels(tmp_path, output):
    source = tmp_path / "source"
    write_phantom_dataset(source, case_count=1, unlabelled_count=1, size=20)
    assert prepare(source, output).prepared == NAMES
    assert convert(output, 1, tmp_path / "raw").test == (NAMES[1],)
    write_phantom_dataset(tmp_path / "labelled", case_count=2, size=20)
    label_path = find_one(tmp_path / "labelled", f"{NAMES[1]}_seg.nii.gz")
    shutil.copy(label_path, source / "validation" / NAMES[1])
    assert prepare(source, output).prepared == NAMES[1:]
    result = convert(output, 2, tmp_path / "raw")
    assert (result.training, result.test) == (tuple(NAMES), ())


def test_dicom_gives_the_images_of_nifti_and_no_name_or_birth_date(tmp_path, output):
    case = write_moved_case(tmp_path / "p1")
    write_case_as_dicom(case.directory, tmp_path / "dicom" / "Mueller_Erika_19640812")
    prepare(case.directory, tmp_path / "nifti_output")
    (name,) = prepare(tmp_path / "dicom", output).prepared
    for sequence in SEQUENCES:
        actual, expected = (find_one(path, f"*_{sequence}.nii.gz") for path in (output, tmp_path / "nifti_output"))
        np.testing.assert_array_equal(read_voxels(actual), read_voxels(expected))
    assert prepare(tmp_path / "dicom", output).kept == [name]
    prepare(case.directory, output)
    assert read_table(output)[name]["patient_id"] == "P0042"

    (mask_path := tmp_path / "Mueller_Erika.nii").touch()
    (message,) = prepare(tmp_path / "dicom", output, brain_mask=mask_path).failed.values()
    texts = [path.read_text() for path in output.rglob("*") if path.suffix in (".json", ".csv", ".tfm")]
    assert not re.search("ller|Erika|19640812", "".join([message, *texts, *hash_files(output)]))


def test_4d_files_are_split_in_their_channel_order(source, tmp_path, output):
    write_phantom_dataset(tmp_path / "decathlon", case_count=1, size=20, edition="decathlon")
    assert prepare(tmp_path / "decathlon", output).prepared == ["BRATS_001"]
    for sequence in SEQUENCES:
        expected = read_voxels(find_one(source, f"{NAMES[0]}_{sequence}.nii.gz"))
        np.testing.assert_array_equal(read_voxels(find_one(output, f"*_{sequence}.nii.gz")), expected)


def test_the_command_accounts_for_every_case_and_resumes(source, output):
    flair_path = find_one(source, f"{NAMES[1]}_flair.nii.gz")
    content = flair_path.read_bytes()
    flair_path.write_bytes(content[:900])
    arguments = ["prepare", str(source), "-o", str(output)]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "Prepared 1 of 2 cases." in result.output and "truncated" in result.output
    assert [row["status"] for row in read_table(output).values()] == ["prepared", "failed"]

    flair_path.write_bytes(content)
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0 and "Prepared 1 of 2 cases, and kept 1" in result.output
    assert [row["mask_source"] for row in read_table(output).values()] == ["input", "input"]


def test_changed_inputs_and_edited_outputs_are_archived(source, output):
    prepare(source, output)
    rewrite_volume(find_one(source, f"{NAMES[0]}_seg.nii.gz"), lambda labels: labels * (labels != 2))
    rewrite_volume(find_one(output, f"{NAMES[1]}_t1.nii.gz"), lambda voxels: voxels * 2)
    (output / "prepared.csv").write_text("notes")
    checksums = {value for name, value in hash_files(output).items() if not name.startswith(".")}
    assert prepare(source, output).prepared == NAMES
    assert checksums <= set(hash_files(output).values())
    assert 2 not in read_voxels(output / NAMES[0] / f"{NAMES[0]}_seg.nii.gz")
    assert prepare(source, output).kept == NAMES


def test_a_case_whose_new_images_fail_leaves_no_outdated_result(source, output):
    prepare(source, output)
    rewrite_volume(find_one(source, f"{NAMES[0]}_t2.nii.gz"), np.zeros_like)
    assert list(prepare(source, output).failed) == NAMES[:1]
    assert [case.name for case in find_cases(output).cases] == NAMES[1:]


def test_a_mask_that_was_corrected_in_place_is_used(source, output):
    case_directory = find_one(source, NAMES[0])
    prepare(case_directory, output)
    mask_path = find_one(output, "*_brainmask.nii.gz")
    rewrite_volume(mask_path, lambda mask: mask * (np.arange(20, dtype=np.uint8) > 3))
    assert prepare(case_directory, output, brain_mask=mask_path).prepared == NAMES[:1]
    assert np.count_nonzero(read_voxels(mask_path)) == np.count_nonzero(
        read_voxels(find_one(source, f"{NAMES[0]}_t1.*"))[..., 4:]
    )


def test_several_cases_take_a_directory_of_masks(source, tmp_path, output):
    (masks := tmp_path / "masks").mkdir()
    mask_path = shutil.copyfile(find_one(source, f"{NAMES[0]}_t1.nii.gz"), masks / f"{NAMES[0]}.nii.gz")
    with pytest.raises(InputError, match="is one file, but there are 2 cases"):
        prepare(source, output, brain_mask=mask_path)
    result = prepare(source, output, brain_mask=masks)
    assert result.prepared == NAMES[:1] and f"has no {NAMES[1]}.nii.gz" in result.failed[NAMES[1]]


def test_foreign_files_are_not_replaced(source, output):
    (output / NAMES[0]).mkdir(parents=True)
    foreign_paths = [output / NAMES[0] / f"{NAMES[0]}_t1.nii.gz", output / "prepared.csv"]
    for path in foreign_paths:
        path.write_text("foreign")
    with pytest.raises(InputError, match="`prepare` did not write it"):
        prepare(source, output)
    assert foreign_paths[1].read_text() == "foreign"
    foreign_paths[1].unlink()
    assert "is not a prepared case" in prepare(source, output).failed[NAMES[0]]
    assert foreign_paths[0].read_text() == "foreign"


def test_another_case_of_the_same_name_does_not_replace_the_first(source, tmp_path, output):
    prepare(source, output)
    write_phantom_dataset(tmp_path / "other", case_count=1, size=20, seed=1)
    assert "from images in another directory" in prepare(tmp_path / "other", output).failed[NAMES[0]]


def test_the_output_may_be_in_the_input_but_may_not_hold_inputs(source):
    checksums = hash_files(source)
    for output in (source, source / "HGG"):
        with pytest.raises(InputError, match="contains input files"):
            prepare(source, output)
    assert hash_files(source) == checksums
    assert prepare(source, source / "out").prepared == prepare(source, source / "out").kept == NAMES
