"""`mambaformer prepare`."""

from pathlib import Path
from typing import Any

import click

from nnunet_mambaformer.cli import options as shared_options
from nnunet_mambaformer.utils.formatting import format_count, format_name_list


@click.command("prepare")
@click.argument("source", metavar="[INPUT]", type=click.Path(path_type=Path), required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The directory for CASE/ and prepared.csv.",
)
@shared_options.manifest_option
@shared_options.brain_mask_option
@shared_options.series_option
@click.option("--allow-missing", is_flag=True, help="Also prepare cases that lack a sequence.")
@shared_options.skip_quality_checks_option
def command(output: Path, **options: Any) -> None:
    """Register, skull-strip and resample scans to 1 mm.

    INPUT is a directory with one or more cases, as NIfTI files or DICOM, with or without labels. The output is an input
    for convert, run and segment. Repeating the command resumes an interrupted run. The exit status is 1 if any case was
    not prepared.
    """
    from nnunet_mambaformer.datasets.case_discovery import format_unused_files
    from nnunet_mambaformer.preparation.batch_preparation import TABLE_NAME, prepare

    result = prepare(output=output, **options)
    for message in (*format_unused_files(result.unused_files), *result.failed.values()):
        click.echo(message, err=True)
    case_count = len(result.prepared) + len(result.kept) + len(result.failed)
    kept = f", and kept {len(result.kept)} from an earlier run" if result.kept else ""
    click.echo(f"Prepared {len(result.prepared)} of {format_count(case_count, 'case')}{kept}.")
    click.echo(f"The cases and {TABLE_NAME} are in {output}.")
    if result.failed:
        raise click.ClickException(
            f"{len(result.failed)} of {case_count} failed: {format_name_list(result.failed, max_count=20)}."
        )
