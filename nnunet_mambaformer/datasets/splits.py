"""Create cross-validation folds that are stratified by grade and grouped by patient, and validate a user's folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from isal import isal_zlib

from nnunet_mambaformer.datasets.patients import assign_patients
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.utils.filesystem import read_json
from nnunet_mambaformer.utils.formatting import format_count, format_name_list

Splits = list[dict[str, list[str]]]  # The content of nnU-Net's splits_final.json.

FOLD_COUNT = 5
DEFAULT_SEED = 12345


@dataclass(frozen=True)
class SplitResult:
    """The folds, each case's patient ID, the groups of cases with identical images, and notes for the user."""

    splits: Splits
    patients: dict[str, str]
    duplicate_cases: list[list[str]]
    notes: list[str]


@dataclass(frozen=True)
class PatientLeak:
    """A patient with cases in both the training set and the validation set of one fold."""

    fold: int
    patient: str
    validation_cases: list[str]
    training_cases: list[str]

    def __str__(self) -> str:
        return (
            f"Fold {self.fold} leaks validation data: it validates on {format_name_list(self.validation_cases)} and "
            f"trains on {format_name_list(self.training_cases)}, which belong to the same patient."
        )


def compute_image_checksums(images: Iterable[np.ndarray]) -> tuple[int, ...]:
    """Return a checksum of every fourth slice of each channel, in float32 so that the stored dtype is irrelevant."""
    return tuple(isal_zlib.crc32(np.ascontiguousarray(image[::4], np.float32).data) for image in images)


def split_cases(
    checksums: Mapping[str, Hashable],
    grades: Mapping[str, str],
    seed: int = DEFAULT_SEED,
    stated_patients: Mapping[str, str] | None = None,
) -> SplitResult:
    """Group the cases by patient and by identical images, and create the folds.

    Args:
        checksums: The result of `compute_image_checksums` for each training case.
        grades: The tumour grade of the cases that have one.
        seed: Selects the assignment of patients to folds.
        stated_patients: Patient IDs by case, which take precedence over the case names.
    """
    duplicate_cases = [cases for cases in _group_by_value(checksums) if len(cases) > 1]
    patients = assign_patients(checksums, stated_patients, duplicate_cases)
    notes = []
    if duplicate_cases and len(set(patients.values())) == 1:
        patients = assign_patients(checksums, stated_patients)
        notes = ["All patients have identical images. The folds follow the case names, and leak validation data."]
    splits, patient_count = create_splits(patients, grades, seed), len(set(patients.values()))
    if patients:
        notes.insert(0, f"{format_count(len(patients), 'training case')} of {format_count(patient_count, 'patient')}.")
    if patient_count == 1:
        notes.append('One patient cannot be split into folds. Train the fold "all".')
    elif 0 < len(splits) < FOLD_COUNT:
        notes.append(f"With {patient_count} patients there are only the folds 0 to {len(splits) - 1}.")
    return SplitResult(splits, patients, duplicate_cases, notes)


def create_splits(patients: Mapping[str, str], grades: Mapping[str, str], seed: int = DEFAULT_SEED) -> Splits:
    """Return five folds, one per patient for two to four patients, or none for one. `patients` maps case to ID."""
    groups = _group_by_value(patients)
    if len(groups) < 2:
        return []
    folds: list[list[str]] = [[] for _ in range(min(FOLD_COUNT, len(groups)))]
    grade_counts: list[Counter[str]] = [Counter() for _ in folds]

    def get_sort_key(cases: list[str]) -> tuple[str, int, bytes]:
        # A hash gives the same order in every Python and NumPy release. Large groups go first to balance the folds.
        return grades.get(cases[0], ""), -len(cases), hashlib.sha256(f"{seed} {cases[0]}".encode()).digest()

    for cases in sorted(groups, key=get_sort_key):
        grade = grades.get(cases[0], "")
        smallest_fold = min(range(len(folds)), key=lambda fold: (grade_counts[fold][grade], len(folds[fold])))
        folds[smallest_fold] += cases
        grade_counts[smallest_fold][grade] += len(cases)
    return [{"train": sorted(patients.keys() - fold), "val": sorted(fold)} for fold in folds]


def read_splits(path: Path, cases: Collection[str]) -> Splits:
    """Read and validate a user's `splits_final.json` for the labelled `cases`. Each list is returned sorted."""
    content = read_json(path)
    if not (isinstance(content, list) and content and all(map(_is_valid_fold, content))):
        raise InputError(
            f'{path} is not a list of folds. Expected [{{"train": ["CASE", …], "val": ["CASE", …]}}, …], with at least '
            "one case in each list."
        )
    splits = [{subset: sorted(set(fold[subset])) for subset in ("train", "val")} for fold in content]
    errors = []
    if unknown := {case for fold in splits for subset in fold.values() for case in subset}.difference(cases):
        errors.append(f"It names {format_name_list(unknown)}, but the labelled cases are {format_name_list(cases)}.")
    for index, fold in enumerate(splits):
        if overlap := set(fold["train"]) & set(fold["val"]):
            errors.append(f"Fold {index} would be validated on cases that it trains on: {format_name_list(overlap)}.")
    validation_counts = Counter(case for fold in splits for case in fold["val"])
    if repeated_cases := [case for case, count in validation_counts.items() if count > 1]:
        errors.append(f"More than one fold validates {format_name_list(repeated_cases)}; expected each case once.")
    if errors:
        raise InputError("\n".join([f"The folds in {path} cannot be used:", *errors]))
    return splits


def find_unused_cases(splits: Splits, cases: Iterable[str]) -> list[str]:
    """Return the `cases` that no fold trains or validates on."""
    return sorted(set(cases).difference(*(subset for fold in splits for subset in fold.values())))


def find_patient_leaks(splits: Splits, patients: Mapping[str, str]) -> list[PatientLeak]:
    """Return each patient that a fold both trains and validates on. A case missing from `patients` is its own."""
    leaks = []
    for index, fold in enumerate(splits):
        cases: dict[str, dict[str, list[str]]] = defaultdict(lambda: {"train": [], "val": []})
        for subset in ("val", "train"):
            for case in fold[subset]:
                cases[patients.get(case, case)][subset].append(case)
        leaks += [
            PatientLeak(index, patient, subsets["val"], subsets["train"])
            for patient, subsets in cases.items()
            if all(subsets.values())
        ]
    return leaks


def _is_valid_fold(fold: object) -> bool:
    subsets = [fold.get("train"), fold.get("val")] if isinstance(fold, dict) else [None]
    return all(isinstance(cases, list) and cases and all(isinstance(case, str) for case in cases) for cases in subsets)


def _group_by_value(values: Mapping[str, Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for case in sorted(values):
        groups[values[case]].append(case)
    return list(groups.values())
