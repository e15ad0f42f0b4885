import json

import numpy as np
import pytest

from nnunet_mambaformer.brats.editions import EDITIONS, NUMBERINGS, STORED_NUMBERING, create_dataset_json, relabel
from nnunet_mambaformer.datasets.conversion import convert
from nnunet_mambaformer.datasets.label_discovery import find_predictions
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.datasets.submission import submission
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import read_labels, write_image
from tests.datasets.helpers import hash_files, rewrite_volume

GLIOMA = "BraTS-GLI-00001-000"
NNUNET = NUMBERINGS["nnunet"]


def create_tumour(numbering=STORED_NUMBERING, *, has_necrosis=True, has_enhancement=True, has_oedema=True):
    """Return nested cubes: oedema around enhancing tumour around necrosis."""
    labels = np.zeros((16, 16, 16), np.uint8)
    labels[2:14, 2:14, 2:14] = numbering.ed * has_oedema
    labels[4:12, 4:12, 4:12] = numbering.et if has_enhancement else numbering.ncr
    if has_necrosis:
        labels[6:10, 6:10, 6:10] = numbering.ncr
    return labels


def submit_labels(tmp_path, case, labels, dataset_json=None, **options):
    directory = tmp_path / "predictions"
    directory.mkdir(parents=True, exist_ok=True)
    write_image(directory / f"{case}.nii.gz", labels, Grid(labels.shape, np.eye(4)))
    if dataset_json:
        (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return read_labels(submission(directory, tmp_path / "output", progress=False, **options).files[case])[0]


@pytest.mark.parametrize("source", ["2023", "nnunet", "deepbratumia"])
@pytest.mark.parametrize(
    ("case", "edition"), [(GLIOMA, "2023"), ("BraTS-GLI-00001-100", "2024"), ("BRATS_001", "decathlon")]
)
def test_shapes_that_contradict_the_names_require_the_option(tmp_path, case, edition, source):
    labels, expected = create_tumour(NUMBERINGS[source]), create_tumour(NUMBERINGS[edition])
    options = {}
    if not np.array_equal(labels, expected):
        with pytest.raises(InputError, match=f"(?s)contradict.*--numbering {source}"):
            submit_labels(tmp_path, case, labels)
        options = {"numbering": source}
    np.testing.assert_array_equal(submit_labels(tmp_path, case, labels, **options), expected)


def test_hd_glio_classes_require_the_option(tmp_path):
    labels = create_tumour(NUMBERINGS["hd-glio"], has_necrosis=False)
    with pytest.raises(InputError, match="--numbering hd-glio"):
        submit_labels(tmp_path, GLIOMA, labels)
    actual = submit_labels(tmp_path, GLIOMA, labels, numbering="hd-glio")
    np.testing.assert_array_equal(actual, create_tumour(has_necrosis=False))


def test_a_single_outer_class_is_accepted_only_as_oedema(tmp_path):
    labels = create_tumour(has_necrosis=False)
    np.testing.assert_array_equal(submit_labels(tmp_path / "a", GLIOMA, labels), labels)
    with pytest.raises(InputError, match="--numbering nnunet"):
        submit_labels(tmp_path, GLIOMA, create_tumour(NNUNET, has_necrosis=False))


def test_an_explicit_numbering_is_not_checked(tmp_path):
    labels = create_tumour(NNUNET)
    np.testing.assert_array_equal(submit_labels(tmp_path, GLIOMA, labels, numbering="2023"), labels)


@pytest.mark.parametrize(("recorded", "actual"), [("nnunet", "2023"), ("2023", "nnunet")])
def test_files_renumbered_beside_their_dataset_json_are_refused(tmp_path, recorded, actual):
    dataset_json = create_dataset_json(EDITIONS["2023"], 0, {}, NUMBERINGS[recorded])
    labels = create_tumour(NUMBERINGS[actual])
    with pytest.raises(InputError, match=r"contradict .* from dataset.json"):
        submit_labels(tmp_path, GLIOMA, labels, dataset_json)
    np.testing.assert_array_equal(submit_labels(tmp_path, GLIOMA, labels, numbering=actual), create_tumour())


def test_a_dataset_json_outweighs_the_absence_of_oedema(tmp_path):
    labels = create_tumour(has_oedema=False, has_enhancement=False)
    actual = submit_labels(tmp_path, GLIOMA, labels, create_dataset_json(EDITIONS["2023"], 0, {}))
    np.testing.assert_array_equal(actual, labels)


@pytest.mark.parametrize("case", ["BraTS-PED-00001-000", "child"])
@pytest.mark.parametrize(("class_order", "written"), [([4, 2, 1], "2024-ped"), ([1, 2, 3], "nnunet")])
@pytest.mark.parametrize("has_oedema", [True, False])
def test_paediatric_predictions_follow_regions_class_order(tmp_path, case, class_order, written, has_oedema):
    edition = EDITIONS["2024-ped"]
    dataset_json = create_dataset_json(edition, 0, {}, edition.numbering) | {"regions_class_order": class_order}
    actual = submit_labels(tmp_path, case, create_tumour(NUMBERINGS[written], has_oedema=has_oedema), dataset_json)
    np.testing.assert_array_equal(actual, create_tumour(edition.numbering, has_oedema=has_oedema))


def test_a_dataset_from_nnunets_converter_without_its_json_requires_the_option(tmp_path):
    write_phantom_dataset(tmp_path / "download", 2, 24, "2023")
    dataset = convert(tmp_path / "download", 1, tmp_path / "raw", progress=False).folder
    expected = hash_files(dataset)
    (dataset / "dataset.json").unlink()
    for path in dataset.glob("labelsTr/*"):
        rewrite_volume(path, lambda labels: relabel(labels, STORED_NUMBERING, NNUNET))
    for edition in (None, "2023"):
        with pytest.raises(InputError, match="--numbering nnunet"):
            convert(dataset, 2, tmp_path / "raw", edition=edition, progress=False)
    assert hash_files(convert(dataset, 2, tmp_path / "raw", numbering="nnunet", progress=False).folder) == expected


@pytest.mark.parametrize("has_dataset_json", [False, True])
@pytest.mark.parametrize("source", ["brats2019/HGG", "brats2019/LGG", "scoring/model_a", "scoring/model_b"])
def test_real_tumours_are_accepted_and_their_swapped_copies_refused(real_data, tmp_path, source, has_dataset_json):
    label_maps = [read_labels(path) for path in list(find_predictions(real_data / source).files.values())[-4:]]
    for numbering in (STORED_NUMBERING, NNUNET):
        (directory := tmp_path / numbering.name).mkdir()
        if has_dataset_json:  # It describes nnU-Net's numbering, so it is stale for the files in the edition's.
            (directory / "dataset.json").write_text(json.dumps(create_dataset_json(EDITIONS["2023"], 0, {}, NNUNET)))
        for index, (labels, grid) in enumerate(label_maps):
            path = directory / f"BraTS-GLI-{index:05d}-000.nii.gz"
            write_image(path, relabel(labels, NUMBERINGS["2021"], numbering), grid)
        if (numbering == NNUNET) != has_dataset_json:
            with pytest.raises(InputError, match="contradict"):
                submission(directory, directory / "output", progress=False)
        else:
            assert str(numbering) in submission(directory, directory / "output", progress=False).notes[0]
