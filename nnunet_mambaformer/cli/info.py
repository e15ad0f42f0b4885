"""`mambaformer info`."""

from pathlib import Path

import click


@click.command("info")
@click.argument("model", type=click.Path(path_type=Path))
def command(model: Path) -> None:
    """Describe a model: its input, output, training and scores.

    MODEL is a model file or a results directory.
    """
    from nnunet_mambaformer.inference.model_description import info

    click.echo(info(model))
