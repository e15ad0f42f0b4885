"""`mambaformer export`."""

import signal
import sys
from pathlib import Path

import click

from nnunet_mambaformer.cli.options import folds_option, unfinished_option
from nnunet_mambaformer.utils.formatting import format_bytes


@click.command("export")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), required=True, help="The file to write: model.safetensors."
)
@folds_option
@unfinished_option
def command(model: Path, output: Path, folds: list[str], unfinished: bool) -> None:
    """Write a trained model to one file.

    MODEL is a results directory: the one that contains plans.json and fold_0. The file has everything that `segment`
    needs, names no training case, and executes no code when it is loaded.
    """
    from nnunet_mambaformer.inference.model_file import export

    # The default action of SIGTERM would end the process without deleting the partial file.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        card = export(model, output, folds, unfinished)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    click.echo(f"Wrote {output}: fold {', '.join(card.folds)}, {format_bytes(output.stat().st_size)}.")
