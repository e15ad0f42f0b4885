"""Derive case names and patients from paths, and find a case name in another file's name."""

import os
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from itertools import compress
from pathlib import Path

from nnunet_mambaformer.brats.editions import BRATS_CASE_NAME
from nnunet_mambaformer.datasets.file_index import SEPARATOR, STRUCTURAL_DIRECTORY
from nnunet_mambaformer.datasets.patients import TIME_POINT_WORDS

# The components of a path that can identify a case, outermost first. The first is the source directory's own name.
CasePath = tuple[str, ...]

# These identify one scan session in any directory.
COHORT_CASE_NAME = re.compile(rf"{BRATS_CASE_NAME.pattern}|upenn-gbm-\d+_\d\d|ucsf-pdgm-\d+(?:_fu\d+d)?", re.I)
VISIT_NAME = re.compile(
    r"(?:baseline|follow[-_ ]?up|(?:pre|post)[-_ ]?op(?:erative)?|recurrence)[-_ ]?\d*|pre|post|first|second|third"
    r"|ses-[a-z0-9]+|(?:visit|week|month|day|ses|session|time[-_ ]?point|time|tp|fu)[-_ ]?\d[\d-]*[a-z]?"
    r"|(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.](?:19|20)\d\d",
    re.I,
)
PATIENT_NAME = re.compile(r"(?:patient(?:id)?|pat|pt|p|sub|subj|subject|case|bt)[-_ ]?\d+|sub-[a-z0-9]+", re.I)
SITE_NAME = re.compile(r"(?:site|cent(?:er|re)|hospital|institution|clinic|cohort).*", re.I)
IDENTIFIER_TOKEN = re.compile(
    rf"(?<![a-z0-9])(?:{COHORT_CASE_NAME.pattern}|{VISIT_NAME.pattern}|{PATIENT_NAME.pattern})(?![a-z0-9])", re.I
)
_SUBSET_NAME = re.compile(
    r"(?:train|val(?:id)?|test)(?:ing|ation)?(?:[-_ ]?(?:set|data))?|[hl]gg|(?:batch|fold).*", re.I
)
_SCAN_NAME = re.compile(r"(?:scan|exam|study|series|mri?(?![a-z])|[stv]\d\d?$|\d\d-\d\d-\d{4}).*", re.I)
_PATIENT_CODE = re.compile(r"[a-z]+[-_]?\d{2,}", re.I)
_YEAR = re.compile(r"199\d|200[5-9]|20[1-3]\d")  # 2001 is more likely the first patient of site 2.
_MAX_VISIT_COUNT = 10
_FURTHER_IDENTIFIER = re.compile(rf"{SEPARATOR}(?:{VISIT_NAME.pattern}|(?!0000)\d+)(?![a-z0-9])", re.I)


def get_directory_path(root: Path, directory: Path, ignored_directories: Collection[Path] = ()) -> CasePath:
    """Return the identifying names on the path from `root` to `directory`, which is `root` or inside it."""
    root_names = os.path.abspath(root).split(os.sep)[:0:-1]  # Innermost first.
    names = [next((name for name in root_names if not STRUCTURAL_DIRECTORY.fullmatch(name)), "case").lstrip(".")]
    parts, root_depth = directory.parts, len(root.parts)
    for depth, name in enumerate(parts[root_depth:], root_depth + 1):
        is_ignored = ignored_directories and Path(*parts[:depth]) in ignored_directories
        if not is_ignored and not STRUCTURAL_DIRECTORY.fullmatch(name):
            names.append(name)
    return tuple(names)


def append_prefix(path: CasePath, prefix: str) -> CasePath:
    """Return `path` followed by the prefix of a file name, unless that is empty or repeats a directory name."""
    return (*path, prefix) if prefix and prefix.casefold() not in map(str.casefold, path) else path


def is_identifier(name: str) -> bool:
    """Return whether a directory name looks like that of a patient, a visit or a site."""
    return bool(IDENTIFIER_TOKEN.match(name) or SITE_NAME.fullmatch(name))


def identify_cases(short_names: Sequence[str], case_paths: Sequence[CasePath]) -> list[tuple[str, str | None]]:
    """Return each case's name, and its patient if a directory names one.

    A unique short name is kept. The others are extended by their parent directories, as in "patient1_baseline", and
    so are the other visits, so that a cohort is named uniformly. Names that the paths cannot distinguish stay equal.
    """
    name_counts = Counter(map(str.casefold, short_names))
    is_shared = [name_counts[name.casefold()] > 1 for name in short_names]
    visit_counts = _count_visits(case_paths)
    # In smith/initial, smith/second and jones/initial, the parent directories are patients and the cases are visits.
    patient_paths = {path[:-1] for path in compress(case_paths, is_shared)} & visit_counts.keys()
    extends_visits = any(map(VISIT_NAME.fullmatch, compress(short_names, is_shared)))
    names = [
        "_".join(path[-2:])
        if shared or path[:-1] in patient_paths or (extends_visits and VISIT_NAME.fullmatch(name))
        else name
        for name, path, shared in zip(short_names, case_paths, is_shared, strict=True)
    ]
    for depth in range(3, max(map(len, case_paths), default=0) + 1):
        counts = Counter(map(str.casefold, names))
        names = [
            "_".join(path[-depth:]) if counts[name.casefold()] > 1 else name
            for name, path in zip(names, case_paths, strict=True)
        ]
    # A cohort's case name is never extended: two cases that have it are an error.
    names = [
        short if COHORT_CASE_NAME.fullmatch(short) else name for name, short in zip(names, short_names, strict=True)
    ]
    # So are A17 and A18 in A17/scanA, A17/scanB and A18/scanC, although no name is shared.
    if len(visit_counts) >= max([2, *visit_counts.values()]):
        patient_paths |= {path[:-1] for path in case_paths if path[:-1] in visit_counts and _SCAN_NAME.match(path[-1])}
    patients = [_infer_patient(path, path[:-1] in patient_paths) for path in case_paths]
    # Sites may number their patients independently.
    sites = ["_".join(filter(SITE_NAME.fullmatch, path[1:-1])) for path in case_paths]
    site_counts = Counter(patient for patient, _ in set(zip(patients, sites, strict=True)))
    patients = [
        f"{site}_{patient}" if site and site_counts[patient] > 1 else patient
        for patient, site in zip(patients, sites, strict=True)
    ]
    return [
        (name, None if name == short_name and patient.casefold() in (name.casefold(), path[-1].casefold()) else patient)
        for name, short_name, path, patient in zip(names, short_names, case_paths, patients, strict=True)
    ]


def _count_visits(case_paths: Sequence[CasePath]) -> dict[CasePath, int]:
    """Return the number of cases in each subdirectory that may be a patient's, unlike a site, a subset or a year."""
    case_counts = Counter(path[:-1] for path in case_paths if len(path) > 2)
    if all(_YEAR.fullmatch(path[-1]) for path in case_counts) and len(case_counts) <= _MAX_VISIT_COUNT:
        return {}
    return {
        path: case_count
        for path, case_count in case_counts.items()
        if case_count <= _MAX_VISIT_COUNT and not SITE_NAME.fullmatch(path[-1]) and not _SUBSET_NAME.fullmatch(path[-1])
    }


def _infer_patient(case_path: CasePath, is_parent_a_patient: bool) -> str:
    """Return the name on `case_path` that identifies the patient. An uncertain path merges patients, to avoid leaks."""
    if len(case_path) == 2 and case_path[1].isdigit():  # A patient number may look like a date.
        return case_path[1]
    names = [name for name in case_path if not VISIT_NAME.fullmatch(name)] or [case_path[0]]
    patient_names = [name for name in names[1:] if PATIENT_NAME.fullmatch(name) or COHORT_CASE_NAME.fullmatch(name)]
    is_last_a_visit = is_parent_a_patient and len(names) == len(case_path)
    if is_last_a_visit and not patient_names and _is_patient_number(names[-1]) and not re.search(r"\d", names[-2]):
        # initial/001 and relapse/001 are one patient. So are smith/001 and smith/002, though smith may be a site.
        return names[-1] if re.fullmatch(TIME_POINT_WORDS, names[-2], re.I) else names[-2]
    if is_last_a_visit and names[-2].isalpha() and _PATIENT_CODE.fullmatch(names[-1]):
        is_last_a_visit = bool(_SCAN_NAME.match(names[-1]))  # In siemens/A17 and ge/A17, the patient is A17.
    return patient_names[-1] if patient_names else names[-2 if is_last_a_visit else -1]


def _is_patient_number(name: str) -> bool:
    """Return whether `name` has more digits than a visit's number, fewer than a date, and is not a year."""
    return bool(re.fullmatch(r"\d{3,5}", name)) and not _YEAR.fullmatch(name)


def find_names_in_text(text: str, casefolded_names: Container[str], *, is_strict: bool = True) -> list[str]:
    """Return the names that occur in `text`, longest first.

    A match splits no word and no number, so case_1 is not in case_10. If `is_strict`, it is not followed by a further
    identifier either, so case_1 is in neither case_1_2 nor case_1_visit2.
    """
    text = text.casefold()
    tokens = list(re.finditer(r"\d+|[^\W\d_]+|.", text))
    matches = [
        name
        for index, first_token in enumerate(tokens)
        for last_token in tokens[index:]
        if (name := text[first_token.start() : last_token.end()]) in casefolded_names
        and not (is_strict and _FURTHER_IDENTIFIER.match(text, last_token.end()))
    ]
    return sorted(matches, key=len, reverse=True)


def has_foreign_identifier(text: str, case_path: Iterable[str]) -> bool:
    """Return whether `text` names a patient or a visit that `case_path` does not."""
    own_identifiers = {token.casefold() for name in case_path for token in IDENTIFIER_TOKEN.findall(name)}
    # In a cohort case's directory, only another such name counts: one BraTS label map is named with a date.
    pattern = COHORT_CASE_NAME if any(map(COHORT_CASE_NAME.fullmatch, own_identifiers)) else IDENTIFIER_TOKEN
    return any(token.casefold() not in own_identifiers for token in pattern.findall(text))
