"""Identify the patient of each case, so that repeat scans are never split between training and validation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

# Public naming schemes. The groups, joined, are the patient ID.
_COHORT_PATTERN = re.compile(
    r"(.*brats-[a-z]+-\d+)-\d{3}(?!\d).*"
    r"|(.*)brats1[789]_([a-z0-9]+_[a-z0-9]+)_\d(?!\d).*"
    r"|(.*upenn-gbm-\d+).*"
    r"|(.*tcga-\w\w-[a-z0-9]{4})(?![a-z0-9]).*"
    r"|(.*\bsub-[a-z0-9]+|.*_sub-[a-z0-9]+)_[a-z]+-.+",  # BIDS
    re.IGNORECASE,
)
_NUMBERED_WORDS = r"ses(?:sion)?|visit|time[-_ ]?point|time|tp|fu|follow[-_ ]?up|week|wk|month|day|year|rescan|repeat"
TIME_POINT_WORDS = (
    r"base[-_ ]?line|bl|fu|follow[-_ ]?up|(?:pre|post|intra)(?:[-_ ]?(?:op(?:erative)?|rt|tx|treatment|surgery))?"
    r"|re-?(?:scan|test)|repeat|initial|primary|recurren(?:ce|t)|relapse|progression|before|after"
    r"|first|second|third"
)
_DATE_PATTERN = re.compile(
    r"(?:^|[-_. ]+)(?:(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|\d\d[-_.]\d\d[-_.](?:19|20)\d\d)"
    r"(?:[-_T]\d\d-?\d\d-?\d\d)?(?![A-Za-z0-9])"
)
# Words that mark a time point anywhere in a name: _visit2, _FU007d, _week-000-1, _6months, _baseline.
_TIME_POINT_PATTERNS = [
    re.compile(rf"(?:^|[-_. ]+|(?<=\d))(?:{pattern})(?![a-z0-9])", re.IGNORECASE)
    for pattern in (
        rf"week-\d+-\d|(?:{_NUMBERED_WORDS})[-_ ]?\d+[a-z]?|(?:visit|session|timepoint)[-_ ]?[a-z]"
        rf"|(?<!\d)\d+(?:day|week|wk|month|mo|year|yr)s?|(?:{TIME_POINT_WORDS})\d?",
        TIME_POINT_WORDS,  # In followup_001, the number is the patient's.
    )
]
# Suffixes that may be a time point or a patient's number, so the other case names decide: _scan2, _v2, _11, b.
_AMBIGUOUS_SUFFIX_PATTERN = re.compile(
    r"(.+?)[-_. ]+(?:(?:scan|exam|study|series|run|acq|mri?|[stv])[-_ ]?\d\d?|(?:mr_)?[dwm]\d{1,4})"
    r"|(\D+|.*\d[a-z]*)[-_. ]\d\d?"
    r"|(.*\d{4})[-_. ]\d{3}"
    r"|(.*\d)[-_. ](?:199|20[0-3])\d"
    r"|(.*\d)[-_]?[a-d]",
    re.IGNORECASE,
)
# A number that identifies a group of patients, not a patient.
_GROUP_NUMBER_PATTERN = re.compile(
    r"(?:site|cent(?:er|re)|hospital|inst(?:itution)?|scanner|cohort|batch|group|set|fold|grade|brats|tcia)[-_ ]?\d+"
    r"|(?<!\d)20[0-3]\d(?!\d)",
    re.IGNORECASE,
)
_MAX_SCAN_COUNT = 10  # With more cases per ID in a small cohort, the ID is taken to be a site or a cohort.


def assign_patients(
    cases: Iterable[str], stated_patients: Mapping[str, str] | None = None, duplicates: Iterable[Iterable[str]] = ()
) -> dict[str, str]:
    """Return the patient ID of each case. Pass the whole cohort, which resolves ambiguous names.

    Args:
        cases: The case names. By default a patient ID is the case name without its time point.
        stated_patients: Patient IDs by case, as from a manifest. They take precedence over the names.
        duplicates: Groups of cases with identical images. Their patients are merged.
    """
    patients = _infer_patients(sorted(cases))
    patients |= {case: patient for case, patient in (stated_patients or {}).items() if patient and case in patients}
    spellings: dict[str, str] = {}
    patients = {case: spellings.setdefault(patient.casefold(), patient) for case, patient in patients.items()}
    for group in duplicates:
        merged_ids = {patients[case] for case in group}
        patients |= {case: min(merged_ids) for case, patient in patients.items() if patient in merged_ids}
    return patients


def _infer_patients(cases: list[str]) -> dict[str, str]:
    patients = {case: _remove_time_point(case) for case in cases}
    # Without a patient number, one ID for many cases is the cohort's name, as in glioma_followup_12.
    for patient, scan_count in Counter(patients.values()).items():
        if patient and not _has_patient_number(patient) and scan_count > min(_MAX_SCAN_COUNT, len(cases) - 1):
            patients |= {case: case for case in cases if patients[case] == patient}
    # Names that differ only in the words that contain digits follow one scheme, and are judged together.
    schemes: dict[str, dict[str, str]] = defaultdict(dict)
    known_patients = {patient for patient in patients.values() if patient and _has_patient_number(patient)}
    for case in (case for case in cases if patients[case] is None):
        match = _AMBIGUOUS_SUFFIX_PATTERN.fullmatch(case)
        candidate = "".join(match.groups("")) if match else case
        if candidate in known_patients:  # p1_scan2 beside p1_baseline.
            patients[case] = candidate
        scheme = re.sub(r"[a-z]*\d[a-z0-9]*", "#", candidate.casefold())
        schemes[scheme if "#" in scheme else ""][case] = candidate
    for scheme, candidates in schemes.items():
        scan_counts = Counter(candidates.values())
        patient_count, max_scan_count = len(scan_counts), max(scan_counts.values())
        if any(map(_has_patient_number, scan_counts)):
            is_plausible = patient_count > 1 and max_scan_count <= max(patient_count, _MAX_SCAN_COUNT)
        else:  # smith_1 and smith_2 are one patient if there are many such names; liver_1 and liver_2 are two.
            is_plausible = not scheme and patient_count > 2 and patient_count >= max_scan_count
        if is_plausible:
            patients |= candidates
    return {case: patient or case for case, patient in patients.items()}


def _remove_time_point(case: str) -> str | None:
    """Return the patient ID if `case` follows a public scheme or has an unambiguous time point, else None."""
    if match := _COHORT_PATTERN.fullmatch(case):
        return "".join(match.groups(""))
    name = _DATE_PATTERN.sub("", case)
    for pattern in _TIME_POINT_PATTERNS:
        patient = pattern.sub("", name).strip("-_. ")
        # The remainder needs no number (smith_visit2), unless a long one was removed (glioma_followup_001).
        if patient and patient != case and (_has_patient_number(patient) or not re.search(r"\d{3}$", name)):
            return patient
    return None


def _has_patient_number(name: str) -> bool:
    return bool(re.search(r"\d", _GROUP_NUMBER_PATTERN.sub("", name)))
