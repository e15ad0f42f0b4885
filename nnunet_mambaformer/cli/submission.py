"""`mambaformer submission`."""

from pathlib import Path
from typing import Any

import click

from nnunet_mambaformer.cli.options import edition_option, manifest_option, numbering_option


@click.command("submission")
@click.argument("predictions", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="A new or empty directory."
)
@click.option(
    "--images",
    type=click.Path(exists=True, path_type=Path),
    help="The cases that were predicted. Each needs a prediction, which gets the header of its input image.",
)
@manifest_option
@edition_option
@numbering_option
def command(**options: Any) -> None:
    """Convert predictions to the challenge's labels and file names.

    PREDICTIONS is a directory of label maps, such as the output of nnUNetv2_predict. Each is written to
    OUTPUT/CASE.nii.gz, on the exact grid of its input.
    """
    from nnunet_mambaformer.datasets.submission import submission

    result = submission(**options)
    click.echo("\n".join([*result.notes, f"Wrote {options['output']} (cases: {len(result.files)})."]))
