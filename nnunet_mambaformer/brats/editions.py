"""The BraTS editions, their label numberings and case names, and how `dataset.json` records them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import (
    PLUGIN_ENTRY_VERSION,
    PLUGIN_KEY,
    DatasetJson,
    get_foreground_labels,
    get_plugin_entry,
    get_predicted_labels,
)

CHANNELS = ("T1", "T1ce", "T2", "FLAIR")
# The first of these that a case has is its reference: the target of registration, and the grid of its results.
REFERENCE_ORDER = ("T1ce", "T1", "FLAIR", "T2")
# A case name as the organisers spell it, in any edition.
BRATS_CASE_NAME = re.compile(
    r"brats(?:1[789]_[a-z0-9]+_[a-z0-9]+_\d|20_[a-z]+_\d{3}|202[12]_\d{5}|-[a-z]+-\d{5}(?:-\d{3})?|_\d{3})(?!\d)",
    re.IGNORECASE,
)
# The first match counts: "necrotic tumour core" is not TC, and "non-enhancing" is not ET.
_LABEL_NAME_PATTERNS = {
    "WT": r"whole|^wt$",
    "ED": r"edema|flair|^(ed|snfh)$",
    "NCR": r"necro|non.?enh|^(ncr|net|netc)\b",
    "TC": r"core|^tc$",
    "ET": r"enhanc|^et$",
    "cavity": r"cavity|^rc$",
    "cyst": r"cyst|^cc$",
}


@dataclass(frozen=True)
class Numbering:
    """The label values of necrotic core, oedema, enhancing tumour, and the two classes that 2024 added."""

    name: str = field(compare=False)
    ncr: int  # 0 if necrosis is labelled as background.
    ed: int
    et: int
    cavity: int | None = None  # Outside every region.
    cyst: int | None = None  # Inside the tumour core.

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(f'{value} {name}' for value, name in sorted(self.classes.items()))})"

    @property
    def classes(self) -> dict[int, str]:
        """The class name of each non-zero value."""
        names = {self.ncr: "NCR", self.ed: "ED", self.et: "ET", self.cavity: "cavity", self.cyst: "cyst"}
        return {value: name for value, name in names.items() if value}

    @property
    def regions(self) -> dict[str, tuple[int, ...]]:
        """The values in the whole tumour, the tumour core and the enhancing tumour."""
        core = [value for value in (self.ncr, self.et, self.cyst) if value]
        return {"WT": tuple(sorted([*core, self.ed])), "TC": tuple(sorted(core)), "ET": (self.et,)}

    def map_values(self, target: "Numbering") -> dict[int, int]:
        """Map each value to `target`'s. If `target` lacks the class, cavity becomes background and cyst becomes NCR."""
        values = {"NCR": 0, "cavity": 0, "cyst": target.ncr} | {name: value for value, name in target.classes.items()}
        return {value: values[name] for value, name in self.classes.items()}


STORED_NUMBERING = Numbering("2023", ncr=1, ed=2, et=3)
_NUMBERING_2018 = Numbering("2018-2021", ncr=1, ed=2, et=4)
_NNUNET_NUMBERING = Numbering("decathlon or nnunet", ncr=2, ed=1, et=3)


@dataclass(frozen=True)
class Edition:
    """A challenge dataset: its label numbering, and the name of its default scoring rules."""

    name: str
    numbering: Numbering
    rules: str


EDITIONS = {
    edition.name: edition
    for edition in (
        *(Edition(year, _NUMBERING_2018, "2020") for year in ("2018", "2019", "2020", "2021")),
        *(Edition(name, STORED_NUMBERING, name) for name in ("2023", "2023-men", "2023-met")),
        Edition("2024", Numbering("2024", ncr=1, ed=2, et=3, cavity=4), "2023"),
        Edition("2024-ped", Numbering("2024-ped", ncr=2, ed=4, et=1, cyst=3), "2023"),
        Edition("decathlon", _NNUNET_NUMBERING, "2020"),
    )
}
# The values of --numbering: any edition, nnU-Net's own BraTS converters, and the two tools whose output LUMIERE ships.
NUMBERINGS = {name: edition.numbering for name, edition in EDITIONS.items()} | {
    "nnunet": _NNUNET_NUMBERING,
    "hd-glio": Numbering("hd-glio", ncr=0, ed=1, et=2),
    "deepbratumia": Numbering("deepbratumia", ncr=2, ed=3, et=1),
}


def get_edition(name: str) -> Edition:
    """Return the edition `name`, or raise `InputError`."""
    if name not in EDITIONS:
        raise InputError(f"Found the edition {name!r}; expected one of {', '.join(EDITIONS)}.")
    return EDITIONS[name]


def relabel(labels: np.ndarray, source: Numbering, target: Numbering) -> np.ndarray:
    """Return a uint8 copy of `labels` in the `target` numbering. `labels` must contain only values of `source`."""
    value_map = source.map_values(target)
    lookup_table = np.array([value_map.get(value, 0) for value in range(max(value_map) + 1)], np.uint8)
    result = np.zeros(labels.shape, np.uint8)
    foreground = np.flatnonzero(
        labels != 0
    )  # About 1% of the voxels, so this is several times faster than mapping all.
    result.put(foreground, lookup_table[labels.take(foreground)])
    return result


def create_dataset_json(
    edition: Edition, training_case_count: int, grades: Mapping[str, str], numbering: Numbering = STORED_NUMBERING
) -> dict[str, Any]:
    """Return the `dataset.json` of a converted download, or of any directory of label maps in `numbering`."""
    whole, core, enhancing = (list(values) for values in numbering.regions.values())
    return {
        "channel_names": {str(index): name for index, name in enumerate(CHANNELS)},
        "labels": {"background": 0, "whole_tumor": whole, "tumor_core": core, "enhancing_tumor": enhancing},
        "regions_class_order": [numbering.ed, numbering.ncr, numbering.et],
        "numTraining": training_case_count,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
        PLUGIN_KEY: {"version": PLUGIN_ENTRY_VERSION, "edition": edition.name, "grades": dict(grades)},
    }


def get_dataset_edition(dataset_json: DatasetJson | None) -> Edition | None:
    """Return the edition that `convert` recorded, or None for any other dataset."""
    name = get_plugin_entry(dataset_json).get("edition")
    return get_edition(name) if name else None


def get_dataset_grades(dataset_json: DatasetJson | None) -> dict[str, str]:
    """Return the grades that `convert` recorded, by case."""
    return dict(get_plugin_entry(dataset_json).get("grades", {}))


def get_dataset_patients(dataset_json: DatasetJson | None) -> dict[str, str]:
    """Return the patient IDs that `convert` recorded, by case."""
    return dict(get_plugin_entry(dataset_json).get("patients", {}))


def get_dataset_numbering(dataset_json: DatasetJson | None, predicted: bool = False) -> Numbering | None:
    """Return the numbering that `dataset_json` defines by regions or classes, or None if its labels are not BraTS's.

    With `predicted`, return the numbering of the predictions, which nnU-Net takes from "regions_class_order".
    """
    values_by_kind: dict[str | None, list[int]] = {}
    for name, values in (get_predicted_labels if predicted else get_foreground_labels)(dataset_json).items():
        if name != "empty":  # nnU-Net's tutorials fill the unused value 3 with a class of this name.
            kinds = (kind for kind, pattern in _LABEL_NAME_PATTERNS.items() if re.search(pattern, name.lower()))
            values_by_kind.setdefault(next(kinds, None), []).extend(values)
    if set(values_by_kind) == {"WT", "TC", "ET"}:
        regions = {name: tuple(sorted(values)) for name, values in values_by_kind.items()}
        if known := next((known for known in NUMBERINGS.values() if known.regions == regions and known.ncr), None):
            return known
        whole, core, enhancing = (set(values_by_kind[name]) for name in ("WT", "TC", "ET"))
        values_by_kind = {"NCR": list(core - enhancing), "ED": list(whole - core), "ET": list(enhancing)}
    if not {"NCR", "ED", "ET"} <= set(values_by_kind) <= {"NCR", "ED", "ET", "cavity", "cyst"} or any(
        len(values) != 1 for values in values_by_kind.values()
    ):
        return None
    value = {kind: values[0] for kind, values in values_by_kind.items()}
    numbering = Numbering("custom", value["NCR"], value["ED"], value["ET"], value.get("cavity"), value.get("cyst"))
    return next((known for known in NUMBERINGS.values() if known == numbering), numbering)
