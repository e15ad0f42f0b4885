"""The result type and the steps that `convert` and `copy_raw_dataset` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_mambaformer.brats.editions import (
    Edition,
)
from nnunet_mambaformer.datasets.case_discovery import format_unused_files
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.splits import split_cases
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import PLUGIN_KEY
from nnunet_mambaformer.imaging.image_io import find_label_values, read_labels
from nnunet_mambaformer.utils.filesystem import write_json
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`.

    Attributes:
        folder: The directory of the new dataset.
        edition: The edition of the source. It is None only for a copied nnU-Net dataset that records none.
        training: The cases in `imagesTr`.
        test: The cases in `imagesTs`.
        folds: The number of folds in `splits_final.json`: five, unless there are fewer patients.
        notes: How the labels were read and the folds were made, for the user.
        patients: The patient ID of each training case. Cases with identical images share one.
        duplicate_cases: The groups of training cases with identical images.
        excluded_cases: The errors of each case that `skip_faulty` excluded.
        unused_files: The reason for each volume in the source that was not used.
    """

    folder: Path
    edition: Edition | None
    training: tuple[str, ...]
    test: tuple[str, ...]
    folds: int
    notes: tuple[str, ...]
    patients: dict[str, str]
    duplicate_cases: list[list[str]]
    excluded_cases: dict[str, str]
    unused_files: dict[Path, str]

    def format_summary(self) -> str:
        """Return the text that `mambaformer convert` prints."""
        lines = [f"Edition: {self.edition.name}."] if self.edition else []
        lines += [*self.notes, *format_unused_files(self.unused_files)]
        lines += [
            f"{' and '.join(cases)} have identical images, so they share a fold."
            for cases in self.duplicate_cases
            if len({self.patients[case] for case in cases}) == 1
        ]
        if self.excluded_cases:
            case_count = len(self.training) + len(self.test) + len(self.excluded_cases)
            lines.append(f"Excluded {len(self.excluded_cases)} of {case_count} cases:")
            lines += [f"Case {case}: {reason}" for case, reason in self.excluded_cases.items()]
        counts = f"training cases: {len(self.training)}, test cases: {len(self.test)}"
        return "\n".join([*lines, f"Wrote {self.folder} ({counts})."])


def read_label_values(cases: Sequence[CaseFiles], progress: bool) -> tuple[dict[Path, frozenset[int]], dict[Path, str]]:
    """Return the non-zero values of each readable label map, and the error of each other one."""
    paths = {str(case.labels): case.labels for case in cases if case.labels}
    values, errors = map_cases_collecting_errors(
        lambda path: find_label_values(read_labels(path)[0]), paths, "Checking labels", progress
    )
    return {paths[key]: value for key, value in values.items()}, {paths[key]: str(errors[key]) for key in errors}


def add_label_errors(cases: Sequence[CaseFiles], errors: Mapping[Path, str]) -> list[CaseFiles]:
    """Return the cases with the error of each one's label map added to its `label_errors`."""
    return [
        replace(case, label_errors=(*case.label_errors, errors[case.labels]))
        if case.labels and case.labels in errors
        else case
        for case in cases
    ]


def prepare_case_paths(case: CaseFiles, dataset_directory: Path, extension: str) -> list[Path]:
    """Return nnU-Net's paths for the images and the label map, if any, and create their directories."""
    subset = "Tr" if case.is_training else "Ts"
    stems = [f"images{subset}/{case.name}_{index:04d}" for index in range(len(case.channels))]
    stems += [f"labels{subset}/{case.name}"] if case.labels else []
    paths = [dataset_directory / f"{stem}{extension}" for stem in stems]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
    return paths


def raise_case_errors(
    source: Path, dataset_errors: list[str], errors: Mapping[str, InputError], case_count: int, skip_faulty: bool
) -> None:
    """Raise one `InputError` that lists all errors, unless `skip_faulty` is set and a valid case remains."""
    if not dataset_errors and (not errors or (skip_faulty and len(errors) < case_count)):
        return
    lines = [f"{source} cannot be used, and nothing was written.", *dataset_errors, *map(str, errors.values())]
    if errors:
        hint = " Fix them, or pass --skip-faulty to exclude them." if len(errors) < case_count else ""
        lines.append(f"Invalid cases: {len(errors)} of {case_count}.{hint}")
    raise InputError("\n".join(lines))


def write_dataset_files(
    directory: Path,
    dataset_json: Mapping[str, Any],
    cases: Sequence[CaseFiles],
    checksums: Mapping[str, tuple[int, ...]],
    errors: Mapping[str, InputError],
    seed: int,
) -> Conversion:
    """Write `dataset.json` and `splits_final.json` for the valid `cases`. `errors` are those of the excluded ones."""
    training_cases = [case for case in cases if case.is_training]
    stated_patients = {case.name: case.patient for case in training_cases if case.patient}
    split = split_cases(
        {case.name: checksums[case.name] for case in training_cases},
        {case.name: case.grade for case in training_cases if case.grade},
        seed,
        stated_patients,
    )
    if split.splits:
        write_json(directory / "splits_final.json", split.splits)
    content = {**dataset_json, "numTraining": len(training_cases)}
    if stated_patients:
        content[PLUGIN_KEY] = content.get(PLUGIN_KEY, {}) | {"patients": stated_patients}
    write_json(directory / "dataset.json", content)
    return Conversion(
        folder=directory,
        edition=None,
        training=tuple(case.name for case in training_cases),
        test=tuple(case.name for case in cases if not case.is_training),
        folds=len(split.splits),
        notes=tuple(split.notes),
        patients=split.patients,
        duplicate_cases=split.duplicate_cases,
        excluded_cases={
            name: " ".join(getattr(error, "error_messages", [str(error)])) for name, error in errors.items()
        },
        unused_files={},
    )
