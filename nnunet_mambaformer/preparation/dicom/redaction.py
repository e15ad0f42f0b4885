"""Remove patients' names and birth dates from header values and paths."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from nnunet_mambaformer.datasets.file_index import get_role

MASK = "*"
_WORD = re.compile(r"[^\W\d_]+")
_TRANSLITERATIONS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe", "æ": "ae"})
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_GENERIC_WORD = re.compile(
    r"dicom|dcm|ima|img?|image|series|study|patient|case|sub|scan|data|mri?|pa|st|se|nii|gz|zip|tar|mask", re.I
)
# Three numbers with separators, a year, or a long number that is not a zero-padded index.
_POSSIBLE_DATE = re.compile(r"\d{1,4}(?:[-_. /]\d{1,4}){2}(?!\d)|(?<!\d)(?:(?:19|20)\d\d|(?!0+\d\d(?!\d))\d{5,})(?!\d)")


@dataclass(frozen=True, repr=False)
class Redactor:
    """Masks one patient's names and birth date (YYYYMMDD) in free text, in any letter case and common spelling."""

    names: tuple[str, ...]
    birth_date: str

    def redact_text(self, text: str) -> str:
        """Return `text` with `MASK` in place of each word that contains a part of a name, and of the birth date."""
        words = _WORD.findall(unicodedata.normalize("NFC", " ".join(self.names)))
        # A part of two letters matches only a whole word, so "LiWu" requires its own entry.
        words += map("".join, permutations([word for word in words if len(word) == 2], 2))
        name_words = {
            spelling
            for word in words
            for spelling in (_fold_text(word), _fold_text(word.casefold().translate(_TRANSLITERATIONS)))
            if len(spelling) > 1 or not spelling.isascii()
        }

        def mask_name(match: re.Match[str]) -> str:
            word = _fold_text(match[0])
            is_name = word in name_words or any(
                # A name with an initial attached, or a name truncated to the field's length.
                (name in word and (len(name) > 2 or not name.isascii())) or (len(word) > 3 and word in name)
                for name in name_words
            )
            return MASK if is_name else match[0]

        text = re.sub(_create_date_pattern(self.birth_date), MASK, unicodedata.normalize("NFC", text), flags=re.I)
        return "".join(filter(str.isprintable, _WORD.sub(mask_name, text)))

    def is_named_in(self, text: str) -> bool:
        """Return whether `text` has the first two parts of the patient's name, such as family name and given name."""
        parts = re.findall(r"[^\W_]+", _fold_text(self.names[0]))
        parts = parts if any(map(str.isdigit, "".join(parts))) else parts[:2]  # A code is unique only as a whole.
        return len(parts) > 1 and set(parts) <= set(re.findall(r"[^\W_]+", _fold_text(text)))


def mask_path(path: Path | str) -> str:
    """Return a pattern such as `D*_J*/DICOM/IM0003`. It needs no header, because a path may name any patient."""

    def mask_word(match: re.Match[str]) -> str:
        word = match[0]
        if _GENERIC_WORD.fullmatch(word) or get_role(word) or (len(word) == 1 and word.isascii()):
            return word
        return word[0] + MASK if len(word) > 2 and word[0].isascii() else MASK

    text = re.sub(r"[^\x20-\x7e\w]", "", unicodedata.normalize("NFC", str(path)))
    return _WORD.sub(mask_word, _POSSIBLE_DATE.sub(MASK, text))


def mask_paths_in_text(text: str, paths: Iterable[Path]) -> str:
    """Apply `mask_path` to the components of `paths` where `text` has them in a path or as a file name."""
    for part in sorted({part for path in paths for part in path.parts if part in text}, key=len, reverse=True):
        name = re.escape(part)
        text = re.sub(
            rf"(?<=[/\\]){name}|{name}(?=[/\\])" if part.isalpha() and part.islower() else name,
            lambda match: mask_path(match[0]),
            text,
        )
    return text


def _fold_text(text: str) -> str:
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


def _create_date_pattern(date: str) -> str:
    """Return a pattern for a date in each common order, with or without separators and century."""
    match = re.fullmatch(r"(\d\d)(\d\d)(0[1-9]|1[0-2])(\d\d)", re.sub(r"\D", "", date))
    if not match:
        return re.escape(date) if len(date) >= 6 else "(?!)"
    century, short_year, month, day = match.groups()
    year, month_name = f"(?:{century})?{short_year}", f"{_MONTH_NAMES[int(month) - 1]}[a-z]*"
    return "|".join(
        separator.join(order)
        for separator, month_pattern, day_pattern in (
            (r"[\W_]{0,2}", f"(?:{month}|{month_name})", day),
            (r"[\W_]{1,2}", f"(?:0?{int(month)}|{month_name})", f"0?{int(day)}"),
        )
        for order in (
            (year, month_pattern, day_pattern),
            (day_pattern, month_pattern, year),
            (month_pattern, day_pattern, year),
        )
    )
