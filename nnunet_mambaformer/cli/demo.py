"""`mambaformer demo`."""

from pathlib import Path

import click

from nnunet_mambaformer.cli.options import device_option


@click.command("demo")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="mambaformer-demo",
    help="The directory for the phantoms, the study and the image.",
)
@device_option
def command(output: Path, device: str | None) -> None:
    """Run a short study on synthetic phantoms, in a few minutes.

    It needs no data and no GPU. It generates a small dataset in the BraTS layout, and trains and evaluates one short
    fold of the paper's network with `mambaformer run`.
    """
    from nnunet_mambaformer.study.demo import demo

    image_path = demo(output, device)
    click.echo("\nThese scores are for held-out phantoms. They do not predict the accuracy on real scans.")
    click.echo(f"Image: {image_path}")
