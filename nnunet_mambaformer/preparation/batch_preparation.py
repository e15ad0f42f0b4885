"""Prepare many cases into a directory, as `mambaformer prepare` does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_mambaformer.brats.editions import CHANNELS
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.preparation.input_cases import DicomCase, find_input_cases
from nnunet_mambaformer.preparation.prepared_directory import RECORD_NAME, UNLABELLED_DIRECTORY, PreparedDirectory
from nnunet_mambaformer.utils.csv_writer import write_csv
from nnunet_mambaformer.utils.filesystem import archive_paths, compute_file_checksum, read_json_or_none, write_json
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors

TABLE_NAME = "prepared.csv"
_CHECKSUM_NAME = "prepared.json"


@dataclass(frozen=True)
class PreparationResult:
    """What happened to each input.

    Attributes:
        prepared: The cases that this call prepared.
        kept: The cases whose files were already up to date.
        failed: The error message of every other case.
        unused_files: The volumes that belong to no case, each with the reason.
    """

    prepared: list[str]
    kept: list[str]
    failed: dict[str, str]
    unused_files: dict[Path, str]


def prepare(
    source: str | Path | None,
    output: str | Path,
    *,
    manifest: str | Path | None = None,
    brain_mask: str | Path | None = None,
    series: Sequence[str] = (),
    allow_missing: bool = False,
    skip_quality_checks: bool = False,
    progress: bool | None = None,
) -> PreparationResult:
    """Register, skull-strip and resample each case, with its labels. An invalid case is reported and stops no other.

    Args:
        source: A directory with one or more cases, as volumes or DICOM. It may be None if there is a `manifest`.
        output: The directory for CASE/ and prepared.csv. Its cases from the same inputs are kept.
        manifest: A CSV file that lists the cases and their files.
        brain_mask: A mask to use instead of deepbet's: one case's file, or a directory with CASE.nii.gz for each.
        series: Choices among DICOM series, such as "t1ce=7" or "CASE:t1ce=7".
        allow_missing: Also prepare cases that lack a sequence.
        skip_quality_checks: Accept sequences that appear swapped, misaligned or incomplete after registration.
        progress: Show the progress. By default, only on a terminal.
    """
    source, manifest, brain_mask = (Path(p).expanduser() if p else None for p in (source, manifest, brain_mask))
    output = Path(output).expanduser()
    if source:
        _check_separate_from_input(output, source)
    listing = find_input_cases(
        source, manifest=manifest, exclude_directory=output, allow_missing=allow_missing, series=series
    )
    directory = PreparedDirectory(output, brain_mask, skip_quality_checks, include_labels=True, source_directory=source)
    table_path, checksum_path = output / TABLE_NAME, directory.state_directory / _CHECKSUM_NAME
    if table_path.exists() and not checksum_path.exists():
        raise InputError(f"{table_path} exists, and `prepare` did not write it. Choose another output directory.")
    with directory.open_run(listing.cases):
        if not checksum_path.exists():
            write_json(checksum_path, None)
        cases = {case.name: case for case in listing.cases}
        results, errors = map_cases_collecting_errors(directory.prepare_case, cases, "Preparing", progress)
        _write_table(directory, [cases[name] for name in errors])
    return PreparationResult(
        prepared=[name for name, result in results.items() if not result.is_reused],
        kept=[name for name, result in results.items() if result.is_reused],
        failed={name: str(error) for name, error in errors.items()},
        unused_files=listing.unused_files,
    )


def _check_separate_from_input(output: Path, source: Path) -> None:
    """Reject an output directory in `source` that holds inputs, since the search for cases excludes it."""
    if not (output.is_dir() and output.resolve().is_relative_to(source.resolve())):
        return
    for path in (*output.glob("[!.]*"), *output.glob(f"{UNLABELLED_DIRECTORY}/[!.]*")):
        if output.samefile(source) or not (
            path.name in (TABLE_NAME, UNLABELLED_DIRECTORY) or (path / RECORD_NAME).is_file()
        ):
            raise InputError("The output directory contains input files. Choose an empty or a new directory with -o.")


def _write_table(directory: PreparedDirectory, failed_cases: Iterable[CaseFiles]) -> None:
    """Write a row for each case in the directory and each failed one. An edited table is archived."""
    rows: dict[str, dict[str, object]] = {}
    for name, record in directory.read_records().items():
        values = vars(record.measurements)
        rows[name] = {"status": "prepared", "quality_checks": "skipped" if record.quality_checks_skipped else None}
        rows[name] |= {key: value for key, value in values.items() if not isinstance(value, dict)}
        for key, by_channel in values.items():
            if isinstance(by_channel, dict):
                rows[name] |= {f"{channel.lower()}_{key}": by_channel.get(channel) for channel in CHANNELS}
        rows[name] |= record.source_columns
    for case in failed_cases:
        rows[case.name] = {"status": "failed", **(case.source_columns if isinstance(case, DicomCase) else {})}
    table_path, checksum_path = directory.path / TABLE_NAME, directory.state_directory / _CHECKSUM_NAME
    if compute_file_checksum(table_path) != read_json_or_none(checksum_path):
        archive_paths([table_path], directory.path, directory.state_directory, prefix="replaced-")
    columns = ["case", *dict.fromkeys(column for row in rows.values() for column in row)]
    write_csv(table_path, columns, [{"case": name, **rows[name]} for name in sorted(rows)])
    write_json(checksum_path, compute_file_checksum(table_path))
