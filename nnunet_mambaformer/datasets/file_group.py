"""The candidate files of one case, and the selection of one image set and one label map among them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_mambaformer.brats.grades import GRADES
from nnunet_mambaformer.datasets import case_names
from nnunet_mambaformer.datasets.case_names import CasePath
from nnunet_mambaformer.datasets.file_index import (
    MANIFEST_HINT,
    UNSPECIFIED_MASK,
    VARIANT_DIRECTORY,
    IndexedFile,
    rank_variant,
)

NAMING_HINT = f"Expected CASE_t1, CASE_t1ce, CASE_t2 and CASE_flair, or CASE_0000 and so on. {MANIFEST_HINT}"
MISSING_LABELS_ERROR = (
    "its label map (seg) is missing from {}, but the cases beside it have one. Add it, move the case to a separate "
    "directory of unlabelled cases, or list the files with --manifest."
)
_POSSIBLE_LABELS = re.compile(r"mask|seg|label|annot|truth|manual|lesion|tumou?r|contour|\b(?:[rv]oi|gt)")
PREDICTION_NAME = re.compile(r"(?<![a-z])(pred|result|infer|segmented|out(put)?s?(?![a-z]))", re.I)


@dataclass(eq=False)
class FileGroup:
    """The candidate files of one case. The examples are for src/patient1/anat/baseline_t1.nii.gz.

    Attributes:
        case_path: The names that identify the case: ("src", "patient1", "baseline").
        directory_path: The same without the file name's prefix: ("src", "patient1").
        short_name: The prefix or, without one, the directory's name: "baseline".
        directory: The directory of the images.
        name: The unique case name: "patient1_baseline".
        patient: The patient ID, if a directory gives one: "patient1".
        other_files: Its volumes that are named as neither an image nor its label map.
    """

    case_path: CasePath
    directory_path: CasePath
    short_name: str
    directory: Path
    name: str = ""
    patient: str | None = None
    images: list[IndexedFile] = field(default_factory=list)
    labels: list[IndexedFile] = field(default_factory=list)
    other_files: list[IndexedFile] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    label_errors: list[str] = field(default_factory=list)

    @property
    def is_test(self) -> bool:
        return self.directory.name.lower() in ("imagests", "labelsts")


def select_images(group: FileGroup, root: Path) -> dict[Path, str]:
    """Keep one set of images if the case has differently processed copies. Return the reason for each other file."""
    if len({(file.directory, file.processing_steps) for file in group.images}) == 1:
        return {}
    variants: dict[str, list[IndexedFile]] = defaultdict(list)
    for file in group.images:
        variants["/".join(_get_variant_directories(file, root)) + file.processing_steps].append(file)
    roles = {file.role for file in group.images}
    worst_rank = max(map(rank_variant, variants))
    if len(roles) == len(group.images) and worst_rank < rank_variant("unstripped"):
        return {}
    variant = min(variants, key=lambda variant: (rank_variant(variant), len(variant)))
    if len(variants[variant]) == 1 and {file.role for file in variants.get("", ())} == roles:
        variant = ""  # A single processed image is a by-product, such as the T1 of a brain extraction.
    unused_paths = [file.path for file in group.images if file not in variants[variant]]
    group.images = variants[variant]
    group.directory = group.images[0].directory
    return dict.fromkeys(unused_paths, "a differently processed copy of an image that is used")


def select_labels(group: FileGroup, root: Path) -> dict[Path, str]:
    """Keep the best label map, preferring the images' own pipeline. Return the reason for each other file."""
    if len(group.labels) < 2:
        return {}
    pipeline = _get_variant_directories(group.images[0], root)[:1]
    ranks = {file: (_get_variant_directories(file, root)[:1] != pipeline, file.label_rank) for file in group.labels}
    best_rank = min(ranks.values())
    group.labels = [file for file, rank in ranks.items() if rank == best_rank]
    if len(group.labels) > 1:
        group.label_errors.append(format_duplicate_error([file.path for file in group.labels]))
    unused_paths = [file.path for file, rank in ranks.items() if rank != best_rank]
    return dict.fromkeys(unused_paths, "a further label map of a case that has one of higher priority")


def require_labels(groups: list[FileGroup]) -> None:
    """Add an error to each unlabelled case among labelled ones. Unlabelled cases in their own tree are a test set.

    A case with a volume that may be its label map, such as CASE_mask, is an error in any tree.
    """

    def get_cohort_path(group: FileGroup) -> CasePath:
        path = group.case_path[:-1]
        while len(path) > 1 and (
            path[-1].casefold().startswith(group.short_name.casefold())
            or case_names.IDENTIFIER_TOKEN.match(path[-1])
            or path[-1].upper() in (*GRADES, (group.patient or "").upper())
        ):
            path = path[:-1]
        return path

    labelled_cohorts = {get_cohort_path(group) for group in groups if group.labels and not group.is_test}
    # A name that occurs beside a label map is that of something else.
    auxiliary_kinds = {kind for group in groups if group.labels for kind in _find_possible_labels(group)}
    for group in groups:
        is_test = group.is_test or re.search("_(validation|testing)_", group.name, re.I)
        if group.labels or is_test:
            continue
        if get_cohort_path(group) in labelled_cohorts:
            group.label_errors.append(MISSING_LABELS_ERROR.format(group.directory))
        elif paths := [path for kind, path in _find_possible_labels(group).items() if kind not in auxiliary_kinds]:
            group.label_errors.append(
                f"it has no label map, and the name of {paths[0]} does not say whether it marks the tumour. If it "
                "does, rename it to CASE_seg. Otherwise, or to keep the name, list the files with --manifest."
            )


def format_duplicate_error(paths: list[Path]) -> str:
    """Return the message for paths of which a case can have only one."""
    return f"found twice, as {' and '.join(map(str, paths))}. Keep one, or select one with --manifest."


def _find_possible_labels(group: FileGroup) -> dict[str, Path]:
    """Return the other files that are named like annotations, by the words that the case's own path lacks."""
    own_words = set(re.findall(r"[a-z]+", f"{group.directory}/{group.name}".lower()))
    paths = {}
    for file in group.other_files:
        words = re.findall(r"[a-z]+", f"{file.directory}/{file.stem}".lower())
        kind = " ".join(word for word in words if word not in own_words)
        is_unspecified = file.description in (None, UNSPECIFIED_MASK)
        if is_unspecified and _POSSIBLE_LABELS.search(kind) and not PREDICTION_NAME.search(kind):
            paths[kind] = file.path
    return paths


def _get_variant_directories(file: IndexedFile, root: Path) -> list[str]:
    return [name.lower() for name in file.directory.parts[len(root.parts) :] if VARIANT_DIRECTORY.fullmatch(name)]
