"""Reject a case that lacks a sequence only because the sequence's file is misnamed or unreadable."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_mambaformer.datasets.case_discovery import CaseListing
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.file_group import NAMING_HINT
from nnunet_mambaformer.datasets.file_index import IndexedFile, parse_file_name
from nnunet_mambaformer.utils.formatting import format_name_list

_EXTENSIONS = re.compile(r"(?:\.[a-z]\w*)*$")


def reject_ambiguous_cases(listing: CaseListing) -> CaseListing:
    """Return `listing` with an error for each incomplete case whose directory may hold its missing sequence."""
    cases_by_directory = defaultdict(list)
    for case in listing.cases:
        cases_by_directory[case.directory].append(case)
    # By directory and prefix. A readable image is unused only if it is no channel of the model.
    unreadable_files = defaultdict(list)
    for path in listing.unused_files:
        if not parse_file_name(path) and (file := _parse_image_name(path)):
            unreadable_files[file.directory, file.prefix].append((file.role, path))

    def find_error(case: CaseFiles) -> str | None:
        if case.errors or not case.missing_channels:
            return None
        if _are_complementary(neighbours := cases_by_directory[case.directory]):
            names = format_name_list(path.name for other in neighbours for path in other.image_files)
            return f"{case.directory} has each sequence once, but under several case names: {names}. {NAMING_HINT}"
        files = list(filter(None, map(_parse_image_name, case.image_files)))
        for role, path in (entry for file in files for entry in unreadable_files[file.directory, file.prefix]):
            if all(role != file.role for file in files):
                return f"it is incomplete, and {path} is {listing.unused_files[path]}."
        return None

    cases = [replace(case, errors=(error,)) if (error := find_error(case)) else case for case in listing.cases]
    return replace(listing, cases=cases)


def _are_complementary(cases: Sequence[CaseFiles]) -> bool:
    """Return whether several of `cases` have images, and no two have the same channel."""
    images = [case.images for case in cases if any(case.images)]
    return len(images) > 1 and all(sum(map(bool, paths)) <= 1 for paths in zip(*images, strict=True))


def _parse_image_name(path: Path) -> IndexedFile | None:
    """Parse a name such as CASE_t2.nii.gz.part, whatever its extensions. Return None if it names no sequence."""
    file = parse_file_name(path.with_name(_EXTENSIONS.sub("", path.name) + ".nii")) if path.name else None
    return file if file and file.is_image else None
