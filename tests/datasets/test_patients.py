import numpy as np
import pytest

from nnunet_mambaformer.datasets.patients import assign_patients


def get_groups(patients):
    return sorted(sorted(case for case in patients if patients[case] == patient) for patient in set(patients.values()))


@pytest.mark.parametrize(
    ("prefix", "suffixes"),
    [
        ("BraTS-GLI-{:05d}", ["-000", "-001", "-100"]),
        ("BraTS19_CBICA_{}", ["_1", "_2"]),
        ("UPENN-GBM-{:05d}", ["_11", "_21"]),
        ("UCSF-PDGM-{:04d}", ["", "_FU007d", "_FU1016d"]),
        ("sub-{:02d}", ["_ses-pre", "_ses-post", "_ses-03_run-2", ""]),
        ("Patient-{:03d}", ["_week-000-1", "_week-000-2", "_week-044"]),
        ("PatientID_{:04d}", ["_Timepoint_1", "_Timepoint_2"]),
        ("RHUH-{:04d}", ["_0", "_1", "_2"]),
        ("TCGA-02-{:04d}", ["_1997.06.08", "_1998.01.02"]),
        ("OAS2_{:04d}", ["_MR1", "_MR2"]),
        ("{}", ["_time1", "_time2"]),
        ("{:06d}", ["_11", "_21"]),
        ("patient{}", ["_visit1", "_Visit2", "-visit-3", "_visitB"]),
        ("patient{}", ["_baseline", "_followup", "_follow-up2", "_6months"]),
        ("p{:02d}", ["_preop", "_post-op", "_recurrence", "pre"]),
        ("P{:03d}", ["", "_2", "_03"]),
        ("P{:03d}", ["a", "b"]),
        ("P{:03d}", ["_20200131", "_2021-02-03", "_03-02-2022"]),
        ("case_{}", ["_scan1", "_scan2", "_tp3", "_t4", "_v5", "_m06"]),
        ("site1_{:03d}", ["_1", "_2"]),
    ],
)
def test_repeat_scans_share_a_patient(prefix, suffixes):
    rng = np.random.default_rng(0)
    for patient_count in (2, 3, 12, 40):
        expected = {
            prefix.format(number) + suffix: number
            for number in range(1, patient_count + 1)
            for suffix in rng.choice(suffixes, rng.integers(1, len(suffixes) + 1), replace=False).tolist()
        }
        assert get_groups(assign_patients(expected)) == get_groups(expected)


@pytest.mark.parametrize(
    "patterns",
    [
        ["BraTS2021_{:05d}"],
        ["BraTS20_Training_{:03d}"],
        ["BraTS19_2013_{}_1", "BraTS19_TCIA01_{}_1"],
        ["BRATS_{:03d}"],
        ["liver_{}"],
        ["{}"],
        ["TCGA-02-{:04d}", "TCGA-06-{:04d}"],
        ["site1_{}", "site2_{}"],
        ["center_01_{:02d}", "center_02_{:02d}"],
        ["01_{:03d}", "02_{:03d}"],
        ["002_S_{:04d}", "003_S_{:04d}"],
        ["glioma2019_{:02d}", "glioma2020_{:02d}"],
        ["study7_{}"],
        ["scan_{}"],
        ["glioma_scan{}", "meningioma_scan{}"],
        ["site1_scan{}", "site2_scan{}"],
        ["preop_{:03d}"],
        ["followup_{}"],
        ["glioma_followup_{:03d}"],
        ["glioma_followup_{}"],
        ["study1_patient_{}", "study2_patient_{}"],
        ["HGG_{}", "LGG_{}"],
        ["session_{}"],
        ["patient_202001{:02d}"],
        ["sub-{:02d}"],
        ["siteA_sub-{:02d}_ses-1", "siteB_sub-{:02d}_ses-1"],
    ],
)
def test_different_patients_are_not_merged(patterns):
    for count in (2, 5, 25):
        cases = [pattern.format(number) for pattern in patterns for number in range(1, count + 1)]
        assert get_groups(assign_patients(cases)) == [[case] for case in sorted(cases)]


def test_names_without_numbers_and_leading_time_points():
    groups = [
        ["TCGA-HT-A61A"],
        ["TCGA-HT-A61B"],
        ["baseline_p7", "visit2_P7"],
        ["jones_2020-01-31", "jones_2021-01-31"],
        ["miller_2020-01-31"],
        ["smith_visit1", "smith_visit2"],
    ]
    assert get_groups(assign_patients(case for group in groups for case in group)) == groups


@pytest.mark.parametrize("suffixes", [["_1", "_2"], ["_scan1", "_scan2"], ["_2013-11-14", "_2014-01-02_10-15-00"]])
@pytest.mark.parametrize("patients", [["YG_0AXGKD8", "YG_1B7Q", "YG_ZZ9X"], ["jones", "miller", "smith"]])
def test_hashed_and_alphabetic_patient_ids(patients, suffixes):
    expected = {patient + suffix: patient for patient in patients for suffix in suffixes}
    assert assign_patients(expected) == expected


def test_stated_patients_take_precedence_over_names():
    stated_patients = {"p1_visit1": "x", "p1_visit2": "y", "other": "x", "p2_visit1": "", "absent": "x"}
    patients = assign_patients(["p1_visit1", "p1_visit2", "other", "p2_visit1", "p2_visit2"], stated_patients)
    assert get_groups(patients) == [["other", "p1_visit1"], ["p1_visit2"], ["p2_visit1", "p2_visit2"]]


def test_duplicates_merge_patients_transitively():
    cases = ["BraTS-GLI-00001-000", "BraTS-GLI-00001-001", "a", "b", "c"]
    assert get_groups(assign_patients(cases, duplicates=[[cases[0], "a"], [cases[1], "b"]])) == [cases[:4], ["c"]]
