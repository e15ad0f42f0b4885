"""Options that several commands share."""

from pathlib import Path

import click

from nnunet_mambaformer.errors import InputError

EDITION_NAMES = "2018, 2019, 2020, 2021, 2023, 2023-men, 2023-met, 2024, 2024-ped or decathlon"


def split_values(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Option callback: flatten repeated, comma-separated and space-separated values into one list."""
    return " ".join(values).replace(",", " ").split()


def _validate_device(context: click.Context, parameter: click.Parameter, device: str | None) -> str | None:
    from nnunet_mambaformer.resources import parse_device

    try:
        parse_device(device, allow_multiple=parameter.metavar == "DEVICES")
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    return device


device_option = click.option(
    "--device", callback=_validate_device, metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if available]"
)
multiple_devices_option = click.option(
    "--device",
    callback=_validate_device,
    metavar="DEVICES",
    help="cpu, cuda, or a list of GPUs such as cuda:0,2.  [default: every GPU, else the CPU]",
)
folds_option = click.option(
    "-f",
    "--folds",
    multiple=True,
    callback=split_values,
    metavar="FOLDS",
    help="The folds of the ensemble, such as 0,1,2, or all for nnU-Net's fold_all.  [default: every finished fold]",
)
unfinished_option = click.option(
    "--unfinished", is_flag=True, help="Include folds that have not finished training, at their latest checkpoint."
)
edition_option = click.option(
    "--edition", help=f"The BraTS edition, if the case names do not identify it: {EDITION_NAMES}."
)
numbering_option = click.option(
    "--numbering",
    help="The input's label numbering, if not its edition's: an edition, nnunet, hd-glio or deepbratumia.",
)
manifest_option = click.option(
    "--manifest",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CSV file that lists the cases, for any directory layout. Columns: case, t1, t1ce, t2, flair, and "
    "optionally seg, patient, grade.",
)
skip_faulty_option = click.option(
    "--skip-faulty", is_flag=True, help="Exclude and list invalid cases instead of stopping."
)
skip_quality_checks_option = click.option(
    "--skip-quality-checks",
    is_flag=True,
    help="Accept cases whose sequences appear swapped, misaligned, from different patients, or not MRI.",
)
brain_mask_option = click.option(
    "--brain-mask",
    type=click.Path(exists=True, path_type=Path),
    help="A brain mask to use instead of deepbet's: one case's file, or a directory with CASE.nii.gz for each case.",
)
series_option = click.option(
    "--series",
    multiple=True,
    metavar="[CASE:]SEQUENCE=SERIES",
    help="Select a DICOM series by number, UID or description, such as t1ce=7 or CASE:t1ce=7. Repeatable.",
)
