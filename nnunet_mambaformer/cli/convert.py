"""`mambaformer convert`."""

from pathlib import Path
from typing import Any

import click

from nnunet_mambaformer.cli import options as shared_options


@click.command("convert")
@click.argument("source", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("-d", "--dataset-id", type=int, required=True, help="nnU-Net's ID for the new dataset, 1 to 999.")
@shared_options.manifest_option
@click.option(
    "--raw",
    type=click.Path(file_okay=False, path_type=Path),
    help="The parent directory of the new dataset.  [default: $nnUNet_raw]",
)
@click.option("--name", help="The name after DatasetXXX_.  [default: the edition's, such as BraTS2019]")
@shared_options.edition_option
@shared_options.numbering_option
@click.option("--seed", default=12345, help="The random seed of the cross-validation folds.")
@shared_options.skip_faulty_option
@shared_options.skip_quality_checks_option
def command(**options: Any) -> None:
    """Convert a BraTS download to an nnU-Net dataset.

    SOURCE is an unpacked download of 2018 or later, the Decathlon's task 1, or another cohort with T1, T1ce, T2 and
    FLAIR images. It is only read, and is optional with --manifest. Every case is validated, and all errors are listed
    together.
    """
    from nnunet_mambaformer.datasets.conversion import convert

    result = convert(**options)
    click.echo(result.format_summary())
    if result.training:
        step = f"nnUNetv2_plan_and_preprocess -d {options['dataset_id']} --verify_dataset_integrity -c 3d_fullres"
        click.echo(f"Next{', with nnUNet_raw set to its parent directory' if options['raw'] else ''}: {step}")
