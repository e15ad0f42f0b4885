"""Public cohorts' layouts, and the property that every case is read correctly or is named in an error."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.label_discovery import find_predictions, find_references
from nnunet_mambaformer.datasets.patients import assign_patients
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import write_image
from tests.datasets.helpers import touch_files

BRATS = "t1 t1ce t2 flair"
LUMIERE = "Imaging/Patient-{p:03d}/week-{v:03d}/"
DEEPBRATUMIA, HD_GLIO = f"{LUMIERE}DeepBraTumIA-segmentation/", f"{LUMIERE}HD-GLIO-AUTO-segmentation/"
UCSF = "UCSF-PDGM-{p:04d}_FU00{v}d_nifti/UCSF-PDGM-{p:04d}_FU00{v}d_"
UPENN, BIDS = "UPENN-GBM-{p:05d}_{v}1", "sub-{p:02d}/ses-{v}/anat/sub-{p:02d}_ses-{v}_"


@dataclass(frozen=True)
class Layout:
    """Path templates for patient `p` and visit `v`. A * stands for each of `modalities`."""

    images: str
    modalities: str
    labels: str
    name: str
    extras: tuple[str, ...] = ()
    visit_count: int = 2

    def get_paths(self, patient, visit):
        """Return the five paths of a case, and the paths of its additional volumes."""
        used = [*(self.images.replace("*", name) for name in self.modalities.split()), self.labels]
        return [[f"{path.format(p=patient, v=visit)}.nii.gz" for path in paths] for paths in (used, self.extras)]


LAYOUTS = {
    "flat": Layout("pat{p}_visit{v}_*", BRATS, "pat{p}_visit{v}_seg", "pat{p}_visit{v}"),
    "visit directories": Layout("pat{p}/visit{v}/*", BRATS, "pat{p}/visit{v}/seg", "pat{p}_visit{v}"),
    "visit first": Layout("tp{v}/pat{p}/pat{p}_*", BRATS, "tp{v}/pat{p}/pat{p}_seg", "tp{v}_pat{p}"),
    "patient prefix": Layout("id{p}/visit{v}/id{p}_*", BRATS, "id{p}/visit{v}/id{p}_seg", "id{p}_visit{v}"),
    "unknown visit names": Layout("id{p}/mr{v}/*", BRATS, "id{p}/mr{v}/label", "id{p}_mr{v}"),
    "dates": Layout("id{p}/2020-01-0{v}/nifti/*", BRATS, "id{p}/2020-01-0{v}/seg", "id{p}_2020-01-0{v}"),
    "modality directories": Layout("*/x{p}_*", BRATS, "annotations/x{p}_seg", "x{p}", visit_count=1),
    "images and labels": Layout("images/x{p}/*", BRATS, "labels/x{p}", "x{p}", visit_count=1),
    "nnU-Net": Layout("imagesTr/x_{p:04d}_*", "0000 0001 0002 0003", "labelsTr/x_{p:04d}", "x_{p:04d}", visit_count=1),
    "BIDS": Layout(
        BIDS + "*",
        "acq-mprage_T1w acq-mprage_ce-gd_T1w run-1_T2w FLAIR",
        f"derivatives/manual/{BIDS}desc-tumor_dseg",
        "sub-{p:02d}_ses-{v}",
        (BIDS.replace("anat", "dwi") + "dwi", f"derivatives/hdbet/{BIDS}desc-brain_mask"),
    ),
    "UCSF-PDGM": Layout(
        UCSF + "*",
        "T1 T1c T2 FLAIR",
        UCSF + "tumor_segmentation",
        "UCSF-PDGM-{p:04d}_FU00{v}d",
        tuple(
            UCSF + name
            for name in (
                "T1_bias",
                "T1c_bias",
                "T2_bias",
                "FLAIR_bias",
                "DTI_eddy_FA",
                "SWI_bias",
                "brain_segmentation",
                "brain_parenchyma_segmentation",
            )
        ),
    ),
    "UPenn-GBM": Layout(
        f"images_structural/{UPENN}/{UPENN}_*",
        "T1 T1GD T2 FLAIR",
        f"images_segm/{UPENN}_segm",
        UPENN,
        (
            *(
                f"images_structural_unstripped/{UPENN}/{UPENN}_{name}_unstripped"
                for name in ("T1", "T1GD", "T2", "FLAIR")
            ),
            f"images_DSC/{UPENN}/{UPENN}_DSC_ap-rCBV",
        ),
    ),
    "UTSW": Layout(
        "BT{p:04d}/brain_*",
        BRATS,
        "BT{p:04d}/tumorseg_FeTS",
        "BT{p:04d}",
        tuple(f"BT{{p:04d}}/brain_{name}_ants" for name in ("t1", "t1ce", "t2", "fl")),
        visit_count=1,
    ),
    "LUMIERE": Layout(
        DEEPBRATUMIA + "atlas/skull_strip/*_skull_strip",
        "t1 ct1 t2 flair",
        DEEPBRATUMIA + "atlas/segmentation/seg_mask",
        "Patient-{p:03d}_week-{v:03d}",
        (
            *(LUMIERE + name for name in ("T1", "CT1", "T2", "FLAIR")),
            *(f"{HD_GLIO}registered/{name}_r2s_bet_reg" for name in ("T1", "CT1", "T2", "FLAIR")),
            f"{HD_GLIO}native/segmentation_CT1_origspace",
            f"{DEEPBRATUMIA}atlas/skull_strip/brain_mask",
            f"{DEEPBRATUMIA}native/segmentation/ct1_seg_mask",
            f"{DEEPBRATUMIA}native/skull_strip/t1_skull_strip",
        ),
    ),
    "HD-GLIO-AUTO": Layout(
        "x{p}/*_r2s_bet_reg",
        "T1 CT1 T2 FLAIR",
        "x{p}/segmentation",
        "x{p}",
        ("x{p}/T1", "x{p}/T1_r2s_bet", "x{p}/T1_r2s_bet_mask"),
        visit_count=1,
    ),
    "BraTS-Toolkit": Layout(
        "x{p}/hdbet_brats-space/x{p}_hdbet_brats_*",
        "t1 t1c t2 fla",
        "x{p}/x{p}_seg",
        "x{p}",
        tuple(f"x{{p}}/hdbet_native-space/x{{p}}_hdbet_native_{name}" for name in ("t1", "t1c", "t2", "fla")),
        visit_count=1,
    ),
}


def list_sessions(layout):
    return [(patient, visit) for patient in (1, 2, 10) for visit in range(1, layout.visit_count + 1)]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_complete_cohort_is_read_with_its_patients_and_unused_files(tmp_path, layout):
    source, expected_files, expected_unused, expected_patients = tmp_path / "source", {}, set(), {}
    for patient, visit in list_sessions(layout):
        used, extras = layout.get_paths(patient, visit)
        name = layout.name.format(p=patient, v=visit)
        expected_files[name] = touch_files(source, *used)
        expected_unused.update(touch_files(source, *extras))
        expected_patients.setdefault(patient, set()).add(name)
    listing = find_cases(source)
    assert [case.errors + case.label_errors for case in listing.cases] == [()] * len(listing.cases)
    assert {case.name: [*case.images, case.labels] for case in listing.cases} == expected_files
    assert set(listing.unused_files) == expected_unused
    patients = assign_patients(expected_files, {case.name: case.patient for case in listing.cases})
    assert all({patients[name] for name in names} == {patients[min(names)]} for names in expected_patients.values())
    assert len(set(patients.values())) == 3

    assert find_references(source).files == {name: files[-1] for name, files in expected_files.items()}
    predictions = touch_files(source / "results", *(f"{name}.nii.gz" for name in expected_files))
    assert find_predictions(source / "results", expected_files).files == dict(
        zip(expected_files, predictions, strict=True)
    )
    assert find_cases(source).cases == listing.cases


@pytest.mark.parametrize("seed", range(300))
def test_every_case_is_read_correctly_or_named_in_an_error(tmp_path, seed):
    rng = random.Random(seed)
    layout = rng.choice(list(LAYOUTS.values()))
    source = tmp_path / "source"
    wrappers = rng.choice([[""], ["Mes données/v1 (copy)/"], ["siteA/", "siteB/"]])
    sessions = []
    for wrapper in wrappers:
        for patient, visit in rng.sample(list_sessions(layout), rng.randint(1, 3)):
            # Cohort IDs identify a session in any directory, so sites do not share them.
            offset = 20 * (wrapper == "siteB/" and layout.name.startswith("U"))
            used, extras = layout.get_paths(patient + offset, visit)
            paths = [wrapper + path for path in used]
            damage = rng.choice(["none", "none", "missing files", "unknown suffix", "unknown modalities"])
            if damage == "missing files":
                paths = [path if index in rng.sample(range(5), 3) else None for index, path in enumerate(paths)]
            elif damage == "unknown suffix":
                paths[:4] = [path.replace(".nii", "_xyz.nii") for path in paths[:4]]
            elif damage == "unknown modalities":
                images = layout.images.format(p=patient + offset, v=visit)
                paths[:4] = [f"{wrapper}{images.replace('*', name)}.nii.gz" for name in ("mpr", "mprgd", "tse", "tirm")]
            extra_paths = touch_files(source, *(wrapper + path for path in extras))
            sessions.append(([path and touch_files(source, path)[0] for path in paths], extra_paths, damage))
    if not any(path for paths, extras, _ in sessions for path in (*paths, *extras)):
        return
    try:
        listing = find_cases(source)
    except InputError as error:
        assert "--manifest" in str(error)
        assert all(damage != "none" for *_, damage in sessions)
        return

    valid_cases = [case for case in listing.cases if not case.errors]
    error_text = " ".join(message for case in listing.cases for message in case.errors + case.label_errors)
    failed_files = {path for case in listing.cases if case.errors for path in (*case.images, case.labels)}
    assert len({case.name.casefold() for case in listing.cases}) == len(listing.cases)
    for case in valid_cases:
        (paths, extras, _), *others = [session for session in sessions if case.images[0] in (*session[0], *session[1])]
        assert not others
        assert list(case.images) == paths[:4] or (set(case.images) <= set(extras) and case.images != tuple(paths[:4]))
        assert case.labels in (None, paths[4])
    for paths, extras, damage in sessions:
        files = {path for path in (*paths, *extras) if path}
        cases = [case for case in valid_cases if case.images[0] in files]
        if damage == "none":
            assert [[*case.images, case.labels] for case in cases] == [paths]
        elif files and not cases:
            assert files & failed_files or any(str(path) in error_text for path in files)
        for path in files - {path for case in cases for path in (*case.images, case.labels)}:
            assert path in listing.unused_files or path in failed_files or path.name in error_text


def expand_modalities(*templates):
    """Replace * by each modality, and # by each of four unknown sequence names."""
    names = {"*": BRATS.split(), "#": ["mpr", "mprgd", "tse", "tirm"]}
    return [
        template.replace(wildcard, name)
        for template in templates
        for wildcard in ["#" if "#" in template else "*"]
        for name in names[wildcard]
    ]


@pytest.mark.parametrize(
    ("templates", "expected_valid", "expected_invalid"),
    [
        (["first_*", "second_*_brain", "third_*_xyz"], ["first", "second"], ["third_xyz"]),
        (["first_*", "first_*_followup"], ["first"], ["first_followup"]),
        (["ann_*", "ann_smith_#", "*_pat02"], ["ann"], ["ann_smith", "pat02"]),
        (["pat1/*", "pat1/followup/#", "pat1/transforms/warp"], ["pat1"], ["pat1/followup"]),
        (["one/a/a_*", "two/a/a_#"], ["a"], ["two/a"]),
        (["A/x_t1", "A/x_t2", "B/x_t1ce", "B/x_flair"], [], ["A_x", "B_x"]),
        (["smith/scan_*", "jones/scan_seg"], ["scan"], ["jones_scan"]),
        (["a_*", "b_seg"], ["a"], ["b"]),
        (["x001/x001_*", "x001/x002_seg"], ["x001"], ["x002"]),
        (["smith/2020-01-01/*", "jones/2021-01-01/*"], ["2020-01-01", "2021-01-01"], []),
        (["sub-01_run-1_*", "sub-01_run-2_*"], ["sub-01_run-1", "sub-01_run-2"], []),
    ],
)
def test_files_of_different_cases_are_neither_merged_nor_skipped(tmp_path, templates, expected_valid, expected_invalid):
    volume = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    for path in touch_files(tmp_path, *(f"{stem}.nii" for stem in expand_modalities(*templates))):
        write_image(path, volume, Grid(volume.shape, np.eye(4)))
    cases = find_cases(tmp_path).cases
    assert [case.name for case in cases if not case.errors and not case.labels] == expected_valid
    assert [case.name for case in cases if case.errors] == expected_invalid
    assert all("--manifest" in case.errors[0] for case in cases if case.errors)


@pytest.mark.parametrize("name", ["brain_segmentation", "brain_mask", "wm_seg", "synthseg", "mask", "pred_seg"])
def test_a_mask_or_prediction_is_not_a_label_map(tmp_path, name):
    *_, mask = touch_files(tmp_path, *(f"a/a_{suffix}.nii.gz" for suffix in (*BRATS.split(), name)))
    listing = find_cases(tmp_path)
    assert [(case.errors, case.labels) for case in listing.cases] == [((), None)]
    assert list(listing.unused_files) == [mask]


def test_directories_without_volumes_are_errors_if_they_are_named_like_cases(tmp_path):
    touch_files(tmp_path, *(f"{stem}.nii" for stem in expand_modalities("id1/anat/*")), "id4/t1.mgz", "docs/notes.txt")
    for name in ("id1/logs", "id2/anat", "patient3", "jones", "predictions"):
        (tmp_path / name).mkdir(parents=True)
    listing = find_cases(tmp_path)
    assert [case.name for case in listing.cases if case.errors] == ["id2", "id4", "jones", "patient3"]
    assert list(listing.unused_files) == [tmp_path / "docs", tmp_path / "predictions"]


def test_an_empty_or_dicom_visit_is_not_attributed_to_another_patient(tmp_path):
    touch_files(tmp_path, *(f"{stem}.nii" for stem in expand_modalities("smith/baseline/*")), "lee/baseline/1.dcm")
    (tmp_path / "jones/baseline").mkdir(parents=True)
    assert [case.name for case in find_cases(tmp_path).cases if case.errors] == ["jones/baseline", "lee/baseline"]


def test_a_label_map_in_an_output_directory_is_not_a_reference(tmp_path):
    *_, path = touch_files(tmp_path, *(f"{stem}.nii" for stem in expand_modalities("a_*")), "output/a_seg.nii")
    listing = find_cases(tmp_path)
    assert (listing.cases[0].labels, list(listing.unused_files)) == (None, [path])


def test_predictions_for_other_cases_are_returned_as_unmatched(tmp_path):
    paths = touch_files(tmp_path, "pat1_visit2.nii.gz", "pat1_2.nii.gz", "pat10.nii.gz", "pat2_pred.nii.gz")
    label_maps = find_predictions(tmp_path, ["pat1", "pat2"])
    assert label_maps.files == {"pat2": paths[3]}
    assert set(label_maps.unmatched_files) == set(paths[:3])


def touch_cases(directory, *prefixes, names="t1 t1ce t2 flair seg"):
    touch_files(directory, *(f"{prefix}{name}.nii.gz" for prefix in prefixes for name in names.split()))


@pytest.mark.parametrize(
    ("prefixes", "patient_indices"),
    [
        ("2019/smith/ 2020/jones/ 2020/smith/", [0, 1, 0]),
        ("test/a1/ train/a1/ train/a2/", [0, 0, 2]),
        ("A17/scanA/ A17/scanB/ A18/scanC/", [0, 0, 2]),
        ("jones/03-11-1998-MRI-1/ smith/03-14-1997-MRI-2/ smith/06-14-1997-MRI-3/", [0, 1, 1]),
        ("2001/mr1/ 2001/mr2/ 2002/mr1/", [0, 0, 2]),
        ("gbm/a1/ gbm/a2/ mets/b1/ mets/b2/", [0, 1, 2, 3]),
        ("A/p1_visit1/ A/p2_visit1/ B/p1_visit2/ B/p2_visit2/", [0, 1, 0, 1]),
        ("first/jones/ first/smith/ second/smith/", [0, 1, 1]),
        ("ge/A17/ siemens/A17/ siemens/A18/", [0, 0, 2]),
        ("jones/001/ jones/002/ smith/001/ smith/002/", [0, 0, 2, 2]),
        ("site_Boston/001/ site_Boston/002/ site_Paris/001/", [0, 1, 2]),
        ("initial/001/ initial/002/ relapse/001/", [0, 1, 0]),
        ("jones/01/ smith/01/ smith/02/", [0, 1, 1]),
        ("jones/2019/ smith/2019/ smith/2020/", [0, 1, 1]),
        ("A17/001/ A17/002/ A18/001/", [0, 0, 2]),
        ("HGG/a1/ HGG/a2/ LGG/a3/", [0, 1, 2]),
        ("p1_baseline_ p1_scan2_ p2_baseline_", [0, 0, 2]),
        ("p1_2019_ p1_2020_ p2_2019_", [0, 0, 2]),
        ("p1_first_ p1_second_ p2_first_", [0, 0, 2]),
    ],
)
def test_scans_are_grouped_by_patient(tmp_path, prefixes, patient_indices):
    touch_cases(tmp_path, *prefixes.split())
    cases = sorted(find_cases(tmp_path).cases, key=lambda case: case.labels)
    patients = assign_patients([case.name for case in cases], {case.name: case.patient for case in cases})
    patient_ids = [patients[case.name] for case in cases]
    assert list(map(patient_ids.index, patient_ids)) == patient_indices


def test_directories_that_differ_in_letter_case_are_not_merged(tmp_path):
    touch_cases(tmp_path, "Ab/", names="t1 t1ce")
    touch_cases(tmp_path, "ab/", names="t2 flair")
    assert [bool(case.errors) for case in find_cases(tmp_path).cases] == [True]


def test_label_map_without_the_brain_suffix_of_its_images(tmp_path):
    touch_cases(tmp_path, "p1/p1_", names="brain_t1n brain_t1c brain_t2w brain_t2f tumorMask")
    assert [case.labels for case in find_cases(tmp_path).cases] == [tmp_path / "p1/p1_tumorMask.nii.gz"]


@pytest.mark.parametrize(
    "extra", ["sub-1/sub-1_vessel_seg", "sub-1/atlas_labels", "derivatives/tool/sub-1/anat/sub-1_label-lesion_roi"]
)
def test_other_volume_of_an_unlabelled_case_is_unused(tmp_path, extra):
    touch_cases(tmp_path, "sub-1/sub-1_", names=BRATS)
    paths = touch_files(tmp_path, f"{extra}.nii.gz")
    listing = find_cases(tmp_path)
    assert [(case.labels, case.errors) for case in listing.cases] == [(None, ())]
    assert list(listing.unused_files) == paths


@pytest.mark.parametrize("name", ["carl/t1.PAR", "carl/t1.nii.bz2", "carl_t1.nii.gz.crdownload"])
def test_case_in_an_unreadable_format_is_an_error(tmp_path, name):
    touch_cases(tmp_path, "anna/", names=BRATS)
    touch_files(tmp_path, name)
    assert [bool(case.errors) for case in find_cases(tmp_path).cases] == [False, True]


def test_label_map_named_after_another_case_is_not_used(tmp_path):
    touch_cases(tmp_path, "anna/", "bob/", names=BRATS)
    touch_files(tmp_path, "anna/bob_seg.nii.gz")
    assert [case.labels for case in find_cases(tmp_path).cases] == [None, None]


@pytest.mark.parametrize(("subject", "error_count"), [("sub-01", 0), ("fsaverage", 0), ("sub-02", 1)])
@pytest.mark.parametrize(
    "path", ["derivatives/freesurfer/{}/mri/T1.mgz", "derivatives/x/{}/y.nii", "sourcedata/{}/1.dcm"]
)
def test_bids_supplement_is_an_error_only_for_an_unknown_subject(tmp_path, path, subject, error_count):
    touch_cases(tmp_path, "sub-01/anat/sub-01_", names="T1w ce-gad_T1w T2w FLAIR")
    touch_files(tmp_path, path.format(subject), "derivatives/freesurfer/sub-01/stats/aseg.stats")
    cases = find_cases(tmp_path).cases
    assert (len(cases), sum(bool(case.errors) for case in cases)) == (1 + error_count, error_count)


@pytest.mark.parametrize("template", ["{0}/mask", "{0}/{0}_mask", "{0}/roi", "masks/{0}", "segmentations/{0}"])
def test_convert_refuses_a_volume_that_may_be_the_label_map(tmp_path, template):
    names = ["x01", "x02"]
    touch_cases(tmp_path / "source", *(f"{name}/{name}_" for name in names), names=BRATS)
    paths = touch_files(tmp_path / "source", *(f"{template.format(name)}.nii.gz" for name in names))
    assert [case.errors for case in find_cases(tmp_path / "source").cases] == [(), ()]  # `segment` needs no labels.
    with pytest.raises(InputError) as error:
        convert(tmp_path / "source", 1, tmp_path / "raw", progress=False)
    for path in paths:
        assert any(str(path) in line and "--manifest" in line for line in str(error.value).splitlines())


def test_a_mask_that_labelled_cases_have_too_is_no_error_in_a_test_set(tmp_path):
    touch_cases(tmp_path, "train/a/a_", names=f"{BRATS} seg mask")
    touch_cases(tmp_path, "test/b/b_", names=f"{BRATS} mask brain_mask pred_mask")
    assert [case.errors + case.label_errors for case in find_cases(tmp_path).cases] == [(), ()]


def test_incomplete_cases_are_listed_on_request(tmp_path):
    touch_cases(tmp_path, "a/a_", names="t1ce flair brain_mask")
    touch_cases(tmp_path, "b/b_", names="t1ce t2 flair mprage")
    assert all(case.errors for case in find_cases(tmp_path).cases)
    first, second = find_cases(tmp_path, allow_missing=True).cases
    assert (first.errors, first.missing_channels) == ((), ("T1", "T2"))
    assert "b_mprage.nii.gz, which may be T1." in second.errors[0]

    manifest = tmp_path / "cases.csv"
    manifest.write_text("case,t1,t1ce,t2,flair\na,,a/a_t1ce.nii.gz,,\nb,absent.nii,b/b_t1ce.nii.gz,,\nc,,,,\n")
    cases = find_cases(None, manifest=manifest, allow_missing=True).cases
    assert [len(case.errors) for case in cases] == [0, 1, 4]
