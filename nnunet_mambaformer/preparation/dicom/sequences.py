"""Identify T1, T1ce, T2 and FLAIR among a study's series from their descriptions and acquisition parameters."""

import re
from collections.abc import Sequence

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.preparation.dicom.headers import MIN_SLICE_COUNT, Series


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_LOCALIZER = _compile_words(r"loc|locali[sz]\w*|\w*scout\w*|\w*survey|3[-_ ]?pl(?:ane)?|calib\w*|ref[-_ ]?scan")
_OTHER_SEQUENCE = _compile_words(
    r"[de]?dwi|dti|diff(?:usion)?|[de]?adc|trace|sw[ip]|swan|perf(?:usion)?|pwi|dsc|dce|p?c?asl|bold|fmri|tof|mr[av]"
    r"|angio\w*|star|hemo|\w*map(?:ping)?|mi?n?ip|sub|subtra[ck]t\w*|stir|dir|psir|ciss|fiesta|t2[-_ ]?(?:\*|ffe|gre)"
)
_OTHER_IMAGE_TYPE = re.compile(
    r"P|PHASE|R|REAL|IMAGINARY|FAT|F|DIFFUSION|ADC|PERFUSION|MOSAIC|PROJECTION|MI?N?IP\w*|SUB\w*|SCREEN|\w+_MAP"
)
# The first match counts: "T1 FLAIR" is T1-weighted, and "T2 FLAIR" is FLAIR.
_WEIGHTING_NAMES = {
    "T1": re.compile(r"(?<![a-z])[sec]?t1(?!\d)|3dt1|mp[-_ ]?rage|spgr|bravo"),
    "FLAIR": re.compile(r"flair|tirm|da(?:rk)?[-_ ]?fl|t2f(?![a-z])"),
    "T2": re.compile(r"(?<![a-z])[se]?t2(?!\d)|3dt2"),
}
_CONTRAST_WORDS = r"contrast\w*|kontrast|gd|gad\w*|km|mdc|ce?|enh\w*|dotarem|\w+hance|magnevist"
_WITHOUT_CONTRAST = _compile_words(
    rf"pre(?![-_ ]?op)|nativ\w*|plain|w/?o(?![-_ ]f)|t1n"
    rf"|(?:pre|non?|un|without|ohne|sans|sin|senza)[-_ ]?(?:{_CONTRAST_WORDS})"
    r"|(?<= )-c|c-(?![a-z0-9])"
)
_WITH_CONTRAST = _compile_words(rf"post(?![-_ ]?(?:op|fossa))|(?:post|t1w)?(?:{_CONTRAST_WORDS})|ct1|pg")
_WITH_AND_WITHOUT = _compile_words(r"w(?:ith)?[\W_]{0,3}(?:and )?(?:w/?o|without)|w/?o[\W_]{1,3}w|pre[\W_]{1,3}post")


def describe_exclusion(series: Series) -> str | None:
    """Return why `series` is none of the four sequences, or None if it may be one."""
    description, frame = series.description.lower(), series.frames[0]
    if series.modality != "MR":
        return f"not MRI (modality {series.study.redactor.redact_text(series.modality) or 'empty'})"
    if "LOCALIZER" in frame.image_type or _LOCALIZER.search(description) or series.orientation_count > 2:
        return "a localizer"
    if not frame.position or series.is_colour or len(series.frames) < MIN_SLICE_COUNT:
        return f"not a grayscale volume of at least {MIN_SLICE_COUNT} slices"
    if any(map(_OTHER_IMAGE_TYPE.fullmatch, frame.image_type[2:])):
        return "a computed map, a projection or another image type"
    if (
        "EP" in series.scanning_sequence
        or _OTHER_SEQUENCE.search(description)
        or _infer_weightings(series) == {"other"}
    ):
        return "another sequence"
    return "several volumes, such as a dynamic scan" if series.has_repeated_positions else None


def find_candidates(all_series: Sequence[Series]) -> dict[str, list[Series]]:
    """Return the series of one study that could be each of `CHANNELS`. Derived ones count only without an original."""
    weightings = {series: _infer_weightings(series) for series in all_series if not describe_exclusion(series)}
    candidates = {name: [series for series in weightings if name in weightings[series]] for name in CHANNELS}
    contrast = {series: _infer_contrast(series) for series in candidates["T1"]}
    # A series without any marking has contrast if it was acquired after one that has.
    injection_time = min((series.acquisition_time for series in contrast if contrast[series]), default="")
    for series in contrast:
        if contrast[series] is None and injection_time and series.acquisition_time > injection_time:
            contrast[series] = True
    candidates["T1"] = [series for series in contrast if not contrast[series]]
    candidates["T1ce"] = [series for series in contrast if contrast[series]]
    if not candidates["T1ce"] and len(_prefer_originals(candidates["T1"])) > 1:
        candidates["T1ce"] = [series for series in contrast if contrast[series] is None]
    return {name: _prefer_originals(matches) for name, matches in candidates.items()}


def is_unidentified(series: Series) -> bool:
    """Return whether `series` is an MRI volume whose header says nothing about its weighting."""
    return not describe_exclusion(series) and not _infer_weightings(series)


def _prefer_originals(matches: list[Series]) -> list[Series]:
    return [series for series in matches if "DERIVED" not in series.frames[0].image_type] or matches


def _infer_weightings(series: Series) -> set[str]:
    """Return the weightings that the description and the timing indicate. There are two if they contradict."""
    description = series.description.lower()
    named = next((name for name, pattern in _WEIGHTING_NAMES.items() if pattern.search(description)), None)
    measured = _infer_weighting_from_timing(series)
    if (named == "T2" and measured in ("FLAIR", "other")) or (
        measured == "T1" and named == "FLAIR" and series.inversion_time
    ):
        named = None  # Such as t2_spc_ir, the first echo of PD+T2, or a T1 FLAIR.
    elif named and (measured == "other" or (named, measured) == ("FLAIR", "T2")):
        measured = None  # Not every header has the inversion time.
    return {weighting for weighting in (named, measured) if weighting}


def _infer_weighting_from_timing(series: Series) -> str | None:
    echo_time, repetition_time = series.frames[0].echo_time, series.repetition_time
    inversion_time = series.inversion_time or 0
    if not echo_time or not repetition_time:
        return None
    if echo_time >= 60:
        if inversion_time >= 1400 or (not inversion_time and "IR" in series.scanning_sequence):
            return "FLAIR"
        return "T2" if not inversion_time and repetition_time >= 1000 else "other"
    if series.scanning_sequence & {"GR", "SE"} == {"GR"}:
        return "T1" if echo_time < 10 else "other"  # A longer echo time gives T2* weighting.
    is_inversion_t1 = 400 <= inversion_time < 1400 or echo_time < 5
    return "T1" if echo_time <= 35 and (repetition_time <= 1000 or is_inversion_t1) else "other"


def _infer_contrast(series: Series) -> bool | None:
    """The description takes precedence, because some scanners record the agent in every series of a study."""
    description = series.description.lower()
    if not _WITH_AND_WITHOUT.search(description):  # That names the whole protocol.
        if _WITHOUT_CONTRAST.search(description):
            return False
        if _WITH_CONTRAST.search(description):
            return True
    return series.has_contrast_agent or None
