import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.datasets.case_discovery import find_cases, format_unused_files
from nnunet_mambaformer.datasets.case_validation import read_case
from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.preparation.input_cases import (
    DicomCase,
    convert_dicom_case,
    create_input_case,
    find_input_cases,
)
from tests.datasets.helpers import touch_files
from tests.preparation.dicom.helpers import PROTOCOLS, create_affine, create_voxels, write_series, write_study

EXPECTED_NUMBERS = [2, 5, 3, 4]
SECOND_T1CE = PROTOCOLS["T1ce"] | {"SeriesNumber": 6, "SeriesDescription": "t1_cor_KM"}


def get_series_numbers(case):
    assert case.errors == ()
    return [series and series.number for series in case.series]


def test_studies_mixed_in_one_directory_are_separated(tmp_path):
    studies = [{}, {"StudyDate": "20240601"}, {"PatientID": "P7", "PatientName": "Doe^John", "is_enhanced": True}]
    files = [write_study(tmp_path / "input", **attributes) for attributes in studies]
    shutil.copy(get_testdata_file("DICOMDIR", download=False), tmp_path / "input")
    shutil.copy(files[0]["T2"][3], tmp_path / "input/copy.dcm")
    listing = find_input_cases(tmp_path / "input")
    assert [case.name[:-7] for case in listing.cases] == ["P0042_20240131", "P0042_20240601", "P7_20240131"]
    assert [case.patient for case in listing.cases] == ["P0042", "P0042", "P7"]
    for case, paths in zip(listing.cases, files, strict=True):
        assert get_series_numbers(case) == EXPECTED_NUMBERS
        assert set(case.image_files) == {path for series in paths.values() for path in series}
        images = read_case(convert_dicom_case(case, tmp_path / case.name)).images
        np.testing.assert_array_equal(images, [create_voxels(seed=list(PROTOCOLS).index(name)) for name in CHANNELS])
    assert listing.cases[0].source_columns["t1ce_series"] == "5 t1_mprage"
    assert listing.cases[0].source_columns["accession_number"] == "A77"


def test_two_patients_with_the_same_uids_are_not_merged(tmp_path):
    for name in ("Doe^John", "Roe^Jane"):
        write_study(tmp_path, PatientName=name)
    first, second = find_input_cases(tmp_path).cases
    assert first.name != second.name
    assert get_series_numbers(first) == get_series_numbers(second) == EXPECTED_NUMBERS


def test_localizers_derived_series_and_other_echoes_are_not_used(tmp_path):
    write_study(tmp_path, ["T1", "T1ce", "FLAIR"])
    for echo_time in (14, 100):
        write_series(tmp_path, **PROTOCOLS["T2"] | {"EchoTime": echo_time, "SeriesDescription": "pd+t2"})
    for angles in ((0, 0, 0), (90, 0, 0), (0, 90, 0)):
        write_series(tmp_path, None, create_affine(angles=angles), SeriesNumber=1, RepetitionTime=7, EchoTime=3)
    (path,) = write_series(tmp_path, create_voxels((1, 4, 4)), create_affine(angles=(90, 0, 0)), SeriesNumber=4)
    raw_data = pydicom.dcmread(path.rename(tmp_path / "0"), stop_before_pixels=True)
    raw_data.SOPClassUID = raw_data.file_meta.MediaStorageSOPClassUID = pydicom.uid.RawDataStorage
    del raw_data.Rows, raw_data.Columns
    raw_data.save_as(tmp_path / "XX_0001")
    write_series(tmp_path, **SECOND_T1CE, ImageType=["DERIVED", "SECONDARY", "MPR"])
    for _ in range(2):
        write_series(tmp_path, **PROTOCOLS["T1"] | {"SeriesNumber": 7})
    write_series(tmp_path, Modality="CT", StudyDate="20230101")
    listing = find_input_cases(tmp_path)
    (case,) = listing.cases
    assert get_series_numbers(case) == EXPECTED_NUMBERS
    assert {frame.echo_time for frame in case.series[2].frames} == {100}
    assert sorted(listing.unused_files.values()) == [
        "a localizer",
        "a study without MRI",
        "not an input channel",
        "several volumes, such as a dynamic scan",
    ]


def test_two_series_for_one_sequence_are_listed_and_can_be_selected(tmp_path):
    write_study(tmp_path)
    uid = pydicom.dcmread(write_series(tmp_path, **SECOND_T1CE)[0]).SeriesInstanceUID
    (case,) = find_input_cases(tmp_path).cases
    (error,) = case.errors
    assert 'series 5 "t1_mprage": 7 images, axial, TR 1900 ms' in error
    assert 'series 6 "t1_cor_KM"' in error
    suggested_option = re.search(r"--series (\S+)NUMBER", error)[1] + "6"
    for option in (suggested_option, "t1ce=6", "T1c=T1_COR_km", f"t1ce={uid}"):
        assert get_series_numbers(find_input_cases(tmp_path, series=[option]).cases[0]) == [2, 6, 3, 4]
    assert "no series matches" in find_input_cases(tmp_path, series=["t1ce=9"]).cases[0].errors[0]
    assert "is both" in find_input_cases(tmp_path, series=["t1ce=6", "t1=6"]).cases[0].errors[0]

    write_study(tmp_path, PatientID="P7")
    cases = find_input_cases(tmp_path, series=["t1ce=t1_cor_KM"]).cases
    assert list(map(get_series_numbers, cases)) == [[2, 6, 3, 4], EXPECTED_NUMBERS]
    for options, message in [
        (["t1ce=6"], "has 2 studies"),
        (["other:t1ce=6"], "unknown case"),
        (["t1ce=typo"], "no series in the input"),
        (["dwi=6"], "SEQUENCE is one of"),
        (["t1ce=t1_cor_KM", "t1ce=t1_mprage"], "two values"),
    ]:
        with pytest.raises(InputError, match=message):
            find_input_cases(tmp_path, series=options)


def test_two_t1_series_without_contrast_information_are_not_guessed(tmp_path):
    write_study(tmp_path, ContrastBolusAgent="")
    errors = find_input_cases(tmp_path, allow_missing=True).cases[0].errors
    assert [error.split(":")[0] for error in errors] == ["2 series could be T1", "2 series could be T1ce"]
    assert get_series_numbers(find_input_cases(tmp_path, series=["t1ce=5"]).cases[0]) == EXPECTED_NUMBERS


def test_a_missing_sequence_is_accepted_only_on_request_and_if_no_series_could_be_it(tmp_path):
    write_study(tmp_path, ["T1ce", "T2", "FLAIR"])
    errors = find_input_cases(tmp_path).cases[0].errors
    assert errors[0].startswith("T1 is missing")
    assert "series 4" in errors[1]
    assert get_series_numbers(find_input_cases(tmp_path, allow_missing=True).cases[0]) == [None, 5, 3, 4]
    write_series(tmp_path, SeriesNumber=9)
    assert "could be it:\n  series 9" in find_input_cases(tmp_path, allow_missing=True).cases[0].errors[0]
    (case,) = find_input_cases(tmp_path, allow_missing=True, series=["t1=none"]).cases
    assert case.missing_channels == ("T1",)


def test_manifest_cells_and_single_files_name_series(tmp_path):
    write_study(tmp_path / "study", ["T1", "T1ce", "T2"])
    write_series(tmp_path / "study", **SECOND_T1CE)
    flair_path = write_series(tmp_path / "unnamed", SeriesNumber=9)[2]
    write_series(tmp_path / "other", PatientID="P7")
    touch_files(tmp_path, "t2.nii", "seg.nii")
    manifest = tmp_path / "cases.csv"

    def list_case(cells):
        manifest.write_text(f"case,t1,t1ce,t2,flair,seg\na,{cells}\n")
        return find_input_cases(tmp_path, manifest=manifest).cases[0]

    case = list_case("study,study#6,t2.nii,unnamed,seg.nii")
    assert (case.name, case.images[2], case.labels) == ("a", tmp_path / "t2.nii", tmp_path / "seg.nii")
    assert get_series_numbers(case) == [2, 6, None, 9]
    assert "Append #NUMBER" in list_case("study,study,study,unnamed").errors[0]
    assert "different patient IDs" in list_case("study,study#6,study,other").errors[0]
    assert "is missing" in list_case("study,study#6,study,absent#3").errors[0]

    case = create_input_case([tmp_path / "study#2", tmp_path / "study#5", None, flair_path])
    assert get_series_numbers(case) == [2, 5, None, 9]
    assert case.name.startswith("P0042_20240131_")


def test_a_studys_directory_does_not_select_an_unidentified_series(tmp_path):
    write_study(tmp_path, ["T1", "T1ce", "T2"])
    write_series(tmp_path, SeriesNumber=9)
    (error,) = create_input_case([tmp_path] * 4).errors
    assert "(FLAIR) does not identify one series" in error
    assert get_series_numbers(create_input_case([tmp_path] * 3 + [Path(f"{tmp_path}#9")])) == [2, 5, 3, 9]


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize("source", [".", "Mueller"])
def test_a_converted_sequence_beside_its_study_is_no_case(tmp_path, source, allow_missing):
    write_study(tmp_path / "Mueller/DICOM")
    touch_files(tmp_path, "Mueller/t1.nii.gz")
    listing = find_input_cases(tmp_path / source, allow_missing=allow_missing)
    assert list(map(get_series_numbers, listing.cases)) == [EXPECTED_NUMBERS]
    assert [path.parts[-2:] for path in listing.unused_files] == [("M*", "t1.nii.gz")]


def test_volume_cases_are_listed_beside_dicom_and_replace_their_own_dicom(tmp_path):
    touch_files(tmp_path, *(f"pat1/{name}.nii" for name in ("t1", "t1ce", "t2", "flair")))
    write_study(tmp_path / "pat1/dicom", PatientID="P1")
    assert find_input_cases(tmp_path).cases == find_cases(tmp_path).cases
    write_study(tmp_path / "pat2/dicom")
    labels, _ = touch_files(tmp_path, "pat2/seg.nii", "pat2/reports/report.pdf")
    cases = find_input_cases(tmp_path).cases
    assert [(type(case) is DicomCase, case.labels, case.errors) for case in cases] == [
        (True, labels, ()),
        (False, None, ()),
    ]
    assert "--prepare" in "".join(error for case in find_cases(tmp_path).cases for error in case.errors)


def test_results_of_an_earlier_run_in_the_input_are_no_cases(tmp_path):
    write_study(tmp_path / "study")
    (case,) = find_input_cases(tmp_path).cases
    prepared = [f"out/prepared/{case.name}/{case.name}_{channel}.nii.gz" for channel in CHANNELS]
    touch_files(tmp_path, f"out/{case.name}.nii.gz", *prepared)
    write_series(tmp_path / "out", Modality="SEG", PatientID="P7")
    assert [(other.name, other.errors) for other in find_input_cases(tmp_path).cases] == [(case.name, ())]


def test_a_real_dicomdir_tree_gives_one_case_per_mri_study():
    listing = find_input_cases(Path(get_testdata_file("DICOMDIR", download=False)).with_name("98892003"))
    assert len(listing.cases) == 3
    assert all(case.name.startswith("98890234_20030505_") and case.errors for case in listing.cases)


@pytest.mark.parametrize("patient_id", ["P0042", "MUELLER_ERIKA_120864", "Erika Müller"])
def test_no_name_or_birth_date_is_shown_or_written(tmp_path, patient_id, caplog, recwarn, capfd):
    caplog.set_level(logging.DEBUG)
    source = tmp_path / "Erika Müller and others"
    for index in range(5):
        directory = source / f"mueller_erika_1964-08-12/visit{index}"
        attributes = {"PatientID": patient_id, "StudyDate": f"2024010{index + 1}", "AccessionNumber": "erika19640812"}
        paths = write_study(directory, **attributes)["T2"]
        paths = [path.rename(path.with_name(f"MULLER.ERIKA.19640812.{number}")) for number, path in enumerate(paths)]
        description = {"SeriesDescription": "t1 post E.Müller 12.08.1964" if index == 1 else "DWI Müller"}
        write_series(directory, **SECOND_T1CE | description | attributes)
        if index > 1:
            paths[2].write_bytes(paths[2].read_bytes()[: {2: 0, 3: 200, 4: -20}[index]])
    touch_files(source, "mueller_erika_1964-08-12/visit0/Erika_scan.nii", "Schmidt_Otto.zip", "schmidt/t1.nii")
    touch_files(source, "Schmidt_Otto_19551103/1.dcm", "Otto Schmidt/Schmidt.mgz")
    listing = find_input_cases(source)
    shown, converted_count = format_unused_files(listing.unused_files), 0
    for case in listing.cases:
        shown += [case.name, case.patient or "", *case.errors, str(getattr(case, "source_columns", ""))]
        try:
            converted = convert_dicom_case(case, tmp_path / "converted")
        except CaseError as error:
            shown.append(str(error))
        else:
            converted_count += not converted.errors
            shown += [f"{path.name} {path.read_bytes()[:352]}" for path in converted.image_files]
    assert (len(listing.cases), converted_count) == (8, 1)
    text = "\n".join([*shown, caplog.text, *capfd.readouterr(), *(str(warning.message) for warning in recwarn)])
    assert re.findall(r"(?i).*(?:m(?:ü|ue?)ller|erika|1964|120864|schmidt|otto|1955).*", text) == []
    assert "20240101" in text
