"""Write CSV files that are safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_mambaformer.utils.filesystem import atomic_path

# A spreadsheet evaluates a cell that starts with one of these as a formula, even if the cell is quoted.
FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Replace `path` atomically with the `columns` of `rows`. Missing values, None and NaN become empty cells."""
    with (
        atomic_path(path) as partial_path,
        partial_path.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, columns))
        writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:.9g}"
    return value
