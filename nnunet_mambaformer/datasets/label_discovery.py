"""Find reference and predicted label maps. `brats.numbering.resolve_numbering` then says what their values mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunet_mambaformer.brats.editions import BRATS_CASE_NAME
from nnunet_mambaformer.brats.grades import find_grades
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.case_grouping import group_files
from nnunet_mambaformer.datasets.case_names import (
    COHORT_CASE_NAME,
    append_prefix,
    find_names_in_text,
    get_directory_path,
    identify_cases,
    is_identifier,
)
from nnunet_mambaformer.datasets.dataset_json_lookup import DatasetJsonLookup
from nnunet_mambaformer.datasets.file_index import (
    LABELS,
    PROBABILITY_MAP,
    TISSUE_MASK,
    UNSPECIFIED_MASK,
    FileIndex,
    IndexedFile,
    index_files,
)
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import find_dataset_json, get_file_extension
from nnunet_mambaformer.imaging.image_io import find_label_values, read_labels

_GENERIC_STEM = re.compile(r"pred(icti?on)?s?([-_]seg)?|output|result|mask", re.IGNORECASE)
_MAX_CLASS_COUNT = 16  # A volume with more distinct values is an image.


@dataclass(frozen=True)
class LabelMaps:
    """The label maps of one directory or manifest.

    Attributes:
        files: Each case's label map, sorted by case name.
        grades: "HGG" or "LGG" for the cases whose grade is known.
        dataset_json: The `dataset.json` that describes the label maps, if any.
        patients: The patient IDs from a manifest, a dataset.json or the directories, by case.
        errors: The reason for each case that should have one label map and does not.
        unlabelled_cases: The cases that have images and need no label map, such as those of a validation set.
        unmatched_files: The predictions that match none of the requested cases, with their own case names.
        unused_files: The reason for each other volume that is not an image of a case.
    """

    files: dict[str, Path]
    grades: dict[str, str] = field(default_factory=dict)
    dataset_json: dict[str, Any] | None = None
    patients: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    unlabelled_cases: list[str] = field(default_factory=list)
    unmatched_files: dict[Path, str] = field(default_factory=dict)
    unused_files: dict[Path, str] = field(default_factory=dict)


def find_references(source: Path | None, *, manifest: Path | None = None) -> LabelMaps:
    """Return the reference label maps in a download, an nnU-Net dataset, a directory of label maps or a manifest.

    Cases with images get the names that `find_cases` gives them.
    """
    if manifest or source is None:
        listing = find_cases(source, (), manifest=manifest)
        files = {case.name: case.labels for case in listing.cases if case.labels}
        if not files:
            raise InputError(f"The seg column of {manifest} is empty; expected the path of each reference.")
        return LabelMaps(
            files,
            {case.name: case.grade for case in listing.cases if case.grade},
            DatasetJsonLookup(source).find_for_labels(list(files.values())),
            {case.name: case.patient for case in listing.cases if case.patient},
            unlabelled_cases=[case.name for case in listing.cases if not case.labels],
            unused_files=listing.unused_files,
        )
    index = _index_label_directory(source)
    if not (any(file.role == LABELS for file in index.files) and any(map(_is_image, index.files))):
        return _list_label_files(index, source, None, is_reference=True)
    groups, unused_files = group_files(index, _is_image)
    files, errors, unlabelled_cases = {}, {}, []
    for group in groups:
        if len(group.labels) == 1:
            files[group.name] = group.labels[0].path
        elif messages := group.label_errors or ([] if group.images else group.errors):
            errors[group.name] = " ".join(messages)
        elif group.is_test:
            unused_files[group.directory] = "unlabelled test cases"
        else:
            unlabelled_cases.append(group.name)
    patients = {group.name: group.patient for group in groups if group.patient}
    return _create_label_maps(
        index, source, files, patients, errors=errors, unlabelled_cases=unlabelled_cases, unused_files=unused_files
    )


def find_predictions(source: Path, case_names: Collection[str] | None = None) -> LabelMaps:
    """Return the predictions in a directory, or the one file `source`. Raise `InputError` if a case has two.

    With `case_names`, files are matched to those names through any prefix or suffix. Otherwise each file gives its
    own name, without `_seg` and without the text around a BraTS case name.
    """
    return _list_label_files(_index_label_directory(source), source, case_names, is_reference=False)


def _index_label_directory(source: Path) -> FileIndex:
    return index_files(source, get_file_extension(find_dataset_json(source if source.is_dir() else source.parent)))


def _is_image(file: IndexedFile) -> bool:
    """Numbered files do not count, because liver_0001 may be a label map."""
    return file.directory.name.lower() in ("imagestr", "imagests") or (file.is_image and isinstance(file.role, str))


def _select_label_files(index: FileIndex) -> tuple[list[IndexedFile], dict[Path, str]]:
    """Return the volumes that are label maps, and the reason for each unused path. Images are in neither."""
    # CASE_0001 is an image if CASE has a channel 0 and a label map.
    numbered_cases = {f.prefix for f in index.files if f.role == 0} & {f.prefix for f in index.files if not f.is_image}
    image_counts = Counter(file.prefix for file in index.files if _is_image(file))
    files = []
    for file in index.files:
        if not _is_image(file):
            is_image = file.is_image and file.prefix in numbered_cases
        elif isinstance(file.role, str) and file.prefix and image_counts[file.prefix] <= 2:
            is_image = not _contains_labels(
                file.path
            )  # CASE_t1 and CASE_t2 may be time points, or named after an input.
        else:
            is_image = True
        if not is_image:
            files.append(file)
    has_images = len(files) < len(index.files)
    top_level_stems = {file.stem for file in files if file.directory == index.root}
    unused_files = {path: reason.rstrip(".") for path, reason in (index.skipped_paths | index.unreadable_paths).items()}
    for file in files:
        if file.description in (TISSUE_MASK, PROBABILITY_MAP) or (has_images and file.description):
            unused_files[file.path] = file.description or ""
        elif file.directory != index.root and file.stem in top_level_stems and not is_identifier(file.directory.name):
            unused_files[file.path] = "in a subdirectory, with the name of a top-level label map"
    return [file for file in files if file.path not in unused_files], unused_files


def _contains_labels(path: Path) -> bool:
    try:
        return len(find_label_values(read_labels(path)[0])) <= _MAX_CLASS_COUNT
    except InputError:
        return False


def _find_unreadable_cases(index: FileIndex, label_paths: Mapping[str, Path]) -> dict[Path, str]:
    """Return the reason for each unreadable file or empty case directory that belongs to no case in `label_paths`."""
    case_directories = {path.parent for path in label_paths.values()} - {index.root}
    name_patterns = {re.sub(r"\d+", "0", str(directory)) for directory in case_directories}
    reasons = {path: reason for path, reason in index.unreadable_paths.items() if not path.is_dir()} | {
        directory: "a directory without a label map. Restore its files, or remove it."
        for directory in index.empty_directories
        if re.sub(r"\d+", "0", str(directory)) in name_patterns
    }
    names = set(map(str.casefold, label_paths))
    return {
        path: reason
        for path, reason in reasons.items()
        if not find_names_in_text("_".join(path.relative_to(index.root).parts), names)
    }


def _find_unlabelled_cases(index: FileIndex, label_paths: Mapping[str, Path]) -> list[str]:
    """Return the names in the images' prefixes or directories that occur in no label map's path."""
    label_text = "\n".join(str(path.relative_to(index.root)) for path in label_paths.values()).casefold()
    images = [file for file in index.files if isinstance(file.role, str) and file.is_image]
    names = {file.prefix or get_directory_path(index.root, file.directory)[-1] for file in images}
    names -= {get_directory_path(index.root, index.root)[0]}
    return sorted(name for name in names if name.casefold() not in label_text)


def _list_label_files(
    index: FileIndex, source: Path, case_names: Collection[str] | None, is_reference: bool
) -> LabelMaps:
    """Treat every volume as a label map, except for images and for the files that accompany label maps."""
    files, unused_files = _select_label_files(index)
    short_names = [_get_own_name(file, index.root) for file in files]
    case_paths = [
        append_prefix(get_directory_path(index.root, file.directory), name)
        for file, name in zip(files, short_names, strict=True)
    ]
    required_names = {name.casefold(): name for name in case_names or ()}
    matches: dict[str, list[IndexedFile]] = defaultdict(list)
    unmatched_files: dict[Path, str] = {}
    patients: dict[str, str] = {}
    for file, case_path, (name, patient) in zip(
        files, case_paths, identify_cases(short_names, case_paths), strict=True
    ):
        if case_name := name if case_names is None else _match_case_name(file, name, case_path, required_names):
            matches[case_name].append(file)
            patients |= {case_name: patient} if is_reference and patient else {}
        else:
            unmatched_files[file.path] = name
    for case_name, case_files in matches.items():
        if other_files := [file for file in case_files if file.description != UNSPECIFIED_MASK]:
            unused_files |= {file.path: UNSPECIFIED_MASK for file in case_files if file not in other_files}
            matches[case_name] = other_files
    if duplicates := [
        f"Case {case_name}: {' and '.join(str(file.path) for file in case_files)}"
        for case_name, case_files in matches.items()
        if len(case_files) > 1
    ]:
        hint = (
            "Keep one, or select one with --manifest" if is_reference else "Move the predictions to their own directory"
        )
        raise InputError(
            "\n".join([f"{source} contains cases twice; expected one label map each. {hint}.", *duplicates])
        )
    paths = {case_name: case_files[0].path for case_name, case_files in matches.items()}
    errors = {
        path.name.split(".")[0]: f"{path} is {reason}" for path, reason in _find_unreadable_cases(index, paths).items()
    }
    label_maps = _create_label_maps(
        index, source, paths, patients, errors=errors, unmatched_files=unmatched_files, unused_files=unused_files
    )
    return replace(label_maps, unlabelled_cases=_find_unlabelled_cases(index, paths)) if is_reference else label_maps


def _create_label_maps(
    index: FileIndex, source: Path, files: Mapping[str, Path], patients: dict[str, str], **fields: Any
) -> LabelMaps:
    if not files and not fields.get("unmatched_files") and not fields.get("errors"):
        raise InputError(
            f"Found no label map in {source}; expected files named CASE_seg, CASE-seg or CASE. The validation sets of "
            "BraTS have no labels. References with other names can be listed with --manifest."
        )
    lookup, grades = DatasetJsonLookup(index.root), find_grades(files, index.grade_tables)
    for case_name, path in files.items():
        grade, patient = lookup.find_case_metadata(case_name, path.parent)
        grades |= {case_name: grades.get(case_name, grade)} if grade else {}
        patients |= {case_name: patient} if patient else {}
    dataset_json = lookup.find_for_labels([*files.values()] or [index.root / "*"])
    patients = {case_name: patient for case_name, patient in patients.items() if case_name in files}
    return LabelMaps(dict(sorted(files.items())), grades, dataset_json, patients, **fields)


def _get_own_name(file: IndexedFile, root: Path) -> str:
    name = file.prefix if file.role == LABELS else file.stem
    if file.role == LABELS and name == file.stem:
        return name  # In nnU-Net's label directories, the file name is the case name.
    if match := BRATS_CASE_NAME.search(name) or BRATS_CASE_NAME.fullmatch(file.directory.name):
        return match[0]
    return name if name and not _GENERIC_STEM.fullmatch(name) else get_directory_path(root, file.directory)[-1]


def _match_case_name(
    file: IndexedFile, own_name: str, case_path: tuple[str, ...], required_names: Mapping[str, str]
) -> str | None:
    """Return the case whose name is the file's own, else the longest in its stem, else the longest in its path."""
    if own_name.casefold() in required_names and own_name.casefold().endswith(file.stem.casefold()):
        return required_names[own_name.casefold()]
    cohort_match = COHORT_CASE_NAME.search(file.stem)
    for text in (file.stem, cohort_match[0] if cohort_match else "_".join(case_path[1:] or case_path)):
        if names := find_names_in_text(text, required_names):
            candidates = find_names_in_text(text, required_names, is_strict=False)
            if conflicts := [name for name in candidates if name not in names[0]]:
                raise InputError(
                    f"{file.path} may be case {required_names[names[0]]} or {required_names[conflicts[0]]}. "
                    "Rename it to its case name."
                )
            return required_names[names[0]]
    return required_names.get(own_name.casefold())
