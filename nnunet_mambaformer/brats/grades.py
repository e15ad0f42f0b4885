"""Find each case's tumour grade in directory names or in the organisers' name_mapping.csv."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

GRADES = ("HGG", "LGG")


def find_grades(files: Mapping[str, Path], table_paths: Iterable[Path]) -> dict[str, str]:
    """Return the known grades by case: from an HGG or LGG directory above the case's file, else from a table."""
    table_grades: dict[str, str] = {}
    for table_path in table_paths:
        table_grades |= _read_name_mapping(table_path)
    grades = {}
    for case_name, path in files.items():
        directory_names = [name.upper() for name in reversed(path.absolute().parts[-4:-1])]
        if grade := next((name for name in directory_names if name in GRADES), table_grades.get(case_name.casefold())):
            grades[case_name] = grade
    return grades


def _read_name_mapping(path: Path) -> dict[str, str]:
    """Map each word in a row to the row's grade. A row holds the case's names in several editions.

    Names and grades are ASCII words, so the separator, quoting, column order and any title row are irrelevant.
    Removing zero bytes decodes UTF-16.
    """
    grades: dict[str, str] = {}
    for row in path.read_bytes().replace(b"\0", b"").decode("ascii", "replace").splitlines():
        words = re.findall(r"[\w-]+(?:\.[\w-]+)*", row.casefold())
        if len(row_grades := [grade for grade in GRADES if grade.casefold() in words]) == 1:
            grades |= dict.fromkeys(words, row_grades[0])
    return grades
