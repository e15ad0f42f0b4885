from pathlib import Path

import numpy as np
import pytest

from nnunet_mambaformer.brats.editions import (
    EDITIONS,
    NUMBERINGS,
    STORED_NUMBERING,
    create_dataset_json,
    get_dataset_numbering,
    relabel,
)
from nnunet_mambaformer.brats.numbering import find_edition, resolve_numbering
from nnunet_mambaformer.cli.options import EDITION_NAMES
from nnunet_mambaformer.errors import InputError


def resolve_for_file(name, values, **options):
    return resolve_numbering(Path("directory"), {Path(f"{name}.nii.gz"): values}, check_shapes=False, **options)


@pytest.mark.parametrize(
    ("name", "values", "numbering", "edition"),
    [
        ("Brats18_2013_2_1_seg", {1, 2, 4}, "2021", "2018"),
        ("BraTS19_TCIA09_177_1", {1, 2}, "2021", "2019"),
        ("BraTS20_Training_355/W39_1998.09.19_Segm", {1, 2, 4}, "2021", "2020"),
        ("pred_BraTS2021_00001", {2, 4}, "2021", "2021"),
        ("BraTS-GLI-00001-000", {1, 2, 3}, "2023", "2023"),
        ("BraTS-GLI-00001-000", {1, 2, 4}, "2021", "2023"),
        ("BraTS-MEN-00001-000-seg", {3}, "2023", "2023-men"),
        ("BraTS-MET-00001-000-seg", {2, 3}, "2023", "2023-met"),
        ("BraTS-GLI-00001-100-seg", {1, 2, 3, 4}, "2024", "2024"),
        ("BraTS-GLI-00001-100-seg", {2, 4}, "2024", "2024"),
        ("BraTS2024-GLI/BraTS-GLI-00001-000-seg", {1, 2, 3, 4}, "2024", "2024"),
        ("BraTS-PED-00001-000-seg", {1, 2, 4}, "2024-ped", "2024-ped"),
        ("BraTS-PEDs2024_Training/BraTS-PED-00001-000-seg", {1, 2}, "2024-ped", "2024-ped"),
        ("ASNR-MICCAI-BraTS2023-PED-Challenge/BraTS-PED-00001-000-seg", {1, 2, 3}, "2023", "2023"),
        ("BRATS_001", {1, 2, 3}, "decathlon", "decathlon"),
        ("patient", {1, 2, 4}, "2021", "2021"),
        ("patient-seg", {1, 2, 3}, "2023", "2023"),
    ],
)
def test_names_and_values_determine_the_numbering(name, values, numbering, edition):
    resolved = resolve_for_file(name, values)
    assert resolved.numbering == NUMBERINGS[numbering]
    assert find_edition([Path(f"{name}.nii.gz")], None, resolved.numbering).name == edition


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("BraTS19_2013_2_1", {1, 2, 3}),
        ("BraTS-PED-00001-000-seg", {1, 2, 3}),
        ("patient", {1, 2, 3}),
        ("patient", {1, 2}),
        ("patient_seg", {1, 2}),
        ("patient-seg", {1}),
        ("patient", {2, 4}),
        ("patient", {1, 2, 3, 4}),
    ],
)
def test_two_fitting_numberings_require_the_option(name, values):
    with pytest.raises(InputError, match="--which 202"):
        resolve_for_file(name, values, option="--which")
    assert resolve_for_file(name, values, requested="2024").numbering == NUMBERINGS["2024"]


def test_dataset_json_outranks_names_and_a_default_does_not():
    stored = create_dataset_json(EDITIONS["2019"], 0, {})
    assert resolve_for_file("BraTS19_2013_2_1", {1, 2, 3}, dataset_json=stored).numbering == STORED_NUMBERING
    assert resolve_for_file("patient", {1, 2, 3}, default=STORED_NUMBERING).numbering == STORED_NUMBERING
    assert resolve_for_file("BRATS_001", {1, 2, 3}, default=STORED_NUMBERING).numbering == NUMBERINGS["decathlon"]


def test_one_invalid_file_is_reported_and_does_not_change_the_numbering():
    values = {Path("BraTS19_A_A_1_seg.nii"): {1, 2, 4}, Path("BraTS19_A_B_1_seg.nii"): {1, 2, 3, 9}}
    errors = resolve_numbering(Path(), values, check_shapes=False).errors
    assert list(errors) == [Path("BraTS19_A_B_1_seg.nii")]
    assert "label 3, 9" in errors[Path("BraTS19_A_B_1_seg.nii")]


def test_incompatible_editions_cannot_share_a_directory():
    with pytest.raises(InputError, match="2023 and decathlon"):
        resolve_numbering(Path(), {Path("BRATS_001.nii"): {1, 2, 3}, Path("BraTS-GLI-00001-000.nii"): {1, 2, 3}})


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}, "nnunet"),
        ({"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}, "decathlon"),
        ({"background": 0, "NETC": 1, "SNFH": 2, "ET": 3, "RC": 4}, "2024"),
        ({"background": 0, "necrotic tumor core": 1, "oedema": 2, "empty": 3, "enhancing": 4}, "2021"),
        ({"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, None),
        ({"background": 0, "kidney": 1, "tumor": 2, "cyst": 3}, None),
    ],
)
def test_numbering_in_a_third_party_dataset_json(labels, expected):
    assert get_dataset_numbering({"labels": labels}) == NUMBERINGS.get(expected)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("2019", [0, 1, 2, 0, 3]), ("2024", [0, 1, 2, 3, 0]), ("2024-ped", [0, 3, 1, 1, 2]), ("nnunet", [0, 2, 1, 3])],
)
def test_relabelling(name, stored):
    assert relabel(np.arange(len(stored)), NUMBERINGS[name], STORED_NUMBERING).tolist() == stored


def test_a_dataset_json_in_its_editions_numbering_reads_back_with_the_same_regions():
    for edition in EDITIONS.values():
        dataset_json = create_dataset_json(edition, 0, {}, edition.numbering)
        assert get_dataset_numbering(dataset_json).regions == edition.numbering.regions


def test_the_help_lists_every_edition():
    assert EDITION_NAMES.replace(" or ", ", ").split(", ") == list(EDITIONS)
