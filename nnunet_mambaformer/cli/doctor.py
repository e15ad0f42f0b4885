"""`mambaformer doctor`."""

import click

from nnunet_mambaformer.utils.formatting import format_count

LEVEL_STYLES = {"ok": ("ok     ", "green"), "note": ("note   ", "yellow"), "error": ("ERROR  ", "red")}


@click.command("doctor")
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="The device for the end-to-end test.  [default: cuda if there is a GPU, else cpu]",
)
def command(device: str | None) -> None:
    """Check the installation, and test it end to end.

    Reports versions, devices, each backend's self-check, nnU-Net's directories and each trainer's source file. Then
    plans, preprocesses, trains and predicts on a tiny synthetic dataset in a temporary directory, through the
    installed nnU-Net. Exits with status 1 if any check fails. Paste the output into a bug report.
    """
    from nnunet_mambaformer.diagnostics import doctor

    error_count, section = 0, None
    for finding in doctor(device):
        if finding.section != section:
            section = finding.section
            click.secho(section, bold=True)
        label, colour = LEVEL_STYLES[finding.level]
        click.echo(f"  {click.style(label, colour)}{finding.text}".replace("\n", "\n" + " " * 9))
        error_count += finding.level == "error"
    if error_count:
        raise click.ClickException(f"Found {format_count(error_count, 'error')}.")
    click.echo("No errors found.")
