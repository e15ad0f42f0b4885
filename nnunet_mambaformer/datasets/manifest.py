"""Read a manifest: a CSV file with one row per case that lists its files."""

import codecs
import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.brats.grades import GRADES
from nnunet_mambaformer.datasets.file_index import LABELS, get_role
from nnunet_mambaformer.errors import InputError

_DELIMITERS = ",;\t|"
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "none", "-")


@dataclass(frozen=True)
class ManifestRow:
    """One case. `images` has a path or None for each requested channel, and `all_files` has every path in the row."""

    line_number: int
    name: str
    images: tuple[Path | None, ...]
    labels: Path | None
    patient: str | None
    grade: str | None
    all_files: tuple[Path, ...]


def read_manifest(
    path: Path, channels: Sequence[str], source: Path | None = None
) -> tuple[list[ManifestRow], list[str]]:
    """Return the rows and the titles of the unknown columns. Raise one `InputError` for all invalid rows.

    Args:
        path: The manifest. Relative paths in it start at its directory or, if none of them exists there, at `source`.
        channels: The required image columns. If there is none, the seg column is required.
        source: The directory of the cases, if the user has named one.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook; expected a CSV file. Save it as CSV UTF-8.")
    channel_keys = [_get_column_key(channel) for channel in channels]
    titles, lines = _read_table(path, {"case", *(channel_keys or [LABELS])}, channels or ["seg"])
    keys = [_get_column_key(title) for title in titles]
    file_keys = list(dict.fromkeys([*channel_keys, *CHANNELS, LABELS]))
    known_keys = {"case", "patient", "grade", *file_keys}
    if repeated := [titles[index] for index, key in enumerate(keys) if key in known_keys and keys.count(key) > 1]:
        raise InputError(f"{path} has the columns {', '.join(repeated)}; expected one column for each input.")
    records = {
        line_number: {key: cell for key, cell in zip(keys, cells, strict=False) if key in known_keys}
        for line_number, cells in lines.items()
        if cells[: len(titles)] != titles  # Concatenating two manifests repeats the header.
    }
    relative_files = {line_number: _parse_paths(record, file_keys) for line_number, record in records.items()}
    base_directory = _select_base_directory(path, source, [f for row in relative_files.values() for f in row.values()])

    rows, errors = [], []
    patient_spellings: dict[str, str] = {}
    first_lines: dict[object, int] = {}
    for line_number, record in records.items():
        name, grade = record.get("case", ""), _get_cell(record, "grade")
        files = {key: base_directory / file for key, file in relative_files[line_number].items()}
        if any((cells := lines[line_number])[len(keys) :]):
            errors.append(f"Line {line_number} has {len(cells)} cells; expected {len(keys)}. Quote any delimiter.")
        if any("\ufffd" in cell for cell in record.values()):
            errors.append(f"Line {line_number} is not valid UTF-8. Save the file as CSV UTF-8.")
        if not re.fullmatch(r"(?!\.)[^/\\\0-\x1f]{1,200}", name):
            errors.append(f"Line {line_number}: case is {name!r}; expected a file name with no slash or leading dot.")
        if grade and grade.upper() not in GRADES:
            errors.append(f"Line {line_number}: grade is {grade!r}; expected {' or '.join(GRADES)}, or an empty cell.")
        unique_values = [
            (name.casefold(), f"the case {name}"),
            *((file.resolve(), _describe_file(file)) for file in files.values()),
        ]
        errors += [
            f"Lines {first_lines[value]} and {line_number} both list {description}; expected it once."
            for value, description in unique_values
            if first_lines.setdefault(value, line_number) != line_number
        ]
        if patient := _get_cell(record, "patient"):  # A spreadsheet drops the leading zeros of some cells.
            patient = patient_spellings.setdefault(patient.lstrip("0"), patient)
        images, labels = tuple(map(files.get, channel_keys)), files.get(LABELS)
        rows.append(
            ManifestRow(line_number, name, images, labels, patient, grade and grade.upper(), (*files.values(),))
        )
    if errors or not rows:
        raise InputError("\n".join([f"The manifest {path} cannot be used:", *(errors or ["It lists no case."])]))
    return rows, [title for title, key in zip(titles, keys, strict=True) if title and key not in known_keys]


def split_series_reference(path: Path) -> tuple[Path, str]:
    """Split `DIRECTORY#SERIES`, which names a DICOM series. For any other path, the series is empty."""
    directory, _, series = str(path).rpartition("#")
    is_reference = directory and not os.path.exists(path) and os.path.exists(directory)
    return (Path(directory), series.strip()) if is_reference else (path, "")


def _read_table(path: Path, required_keys: set[str], titles: Sequence[str]) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header, which is the first row with all required columns, and the non-empty rows by line number."""
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").replace("\0", "")
    closest_header: list[str] = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            # ="007" is how a spreadsheet export keeps leading zeros.
            lines = dict(enumerate(([re.sub(r'^="(.*)"$', r"\1", c.strip()) for c in row] for row in reader), 1))
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}.") from None
        for line_number, cells in lines.items():
            if required_keys <= set(map(_get_column_key, cells)):
                return cells, {number: row for number, row in lines.items() if number > line_number and any(row)}
        closest_header = max(closest_header, next(filter(any, lines.values()), []), key=len)
    raise InputError(
        f"{path} has the columns {', '.join(closest_header)[:200]!r}; expected a header row with case, "
        f"{', '.join(titles).lower()}. The columns seg, patient and grade may be added."
    )


def _describe_file(path: Path) -> str:
    """A DICOM directory is often named after the patient, so it is not shown."""
    return "the same DICOM series" if split_series_reference(path)[0].is_dir() else str(path)


def _get_column_key(title: str) -> str:
    key = re.sub(r"[-_ ]?(id|name|path|file)$", "", title.casefold()) or title.casefold()
    return get_role(key) or {"subject": "patient"}.get(key, key)


def _get_cell(record: dict[str, str], key: str) -> str | None:
    return None if record.get(key, "").casefold() in _MISSING_VALUES else record[key]


def _parse_paths(record: dict[str, str], keys: Sequence[str]) -> dict[str, Path]:
    return {key: Path(os.path.expanduser(cell.replace("\\", "/"))) for key in keys if (cell := _get_cell(record, key))}


def _select_base_directory(manifest: Path, source: Path | None, paths: list[Path]) -> Path:
    relative_paths = [path for path in paths if not path.is_absolute()]
    if (
        source
        and source.is_dir()
        and not any(split_series_reference(manifest.parent / path)[0].exists() for path in relative_paths)
    ):
        return source
    return manifest.parent
