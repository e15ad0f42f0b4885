"""Convert a BraTS download, or any cases with its four modalities, to an nnU-Net raw dataset."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nnunet_mambaformer.brats.editions import (
    EDITIONS,
    STORED_NUMBERING,
    create_dataset_json,
    get_edition,
    relabel,
)
from nnunet_mambaformer.brats.numbering import (
    ResolvedNumbering,
    check_uniform_numbering,
    find_edition,
    resolve_numbering,
)
from nnunet_mambaformer.datasets.case_discovery import find_cases
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.case_validation import read_training_case
from nnunet_mambaformer.datasets.conversion_steps import (
    Conversion,
    add_label_errors,
    prepare_case_paths,
    raise_case_errors,
    read_label_values,
    write_dataset_files,
)
from nnunet_mambaformer.datasets.dataset_json_lookup import DatasetJsonLookup
from nnunet_mambaformer.datasets.raw_writer import check_dataset_name, get_raw_directory, reserve_dataset_id
from nnunet_mambaformer.datasets.splits import DEFAULT_SEED, compute_image_checksums
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import write_image
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors

__all__ = ["Conversion", "convert"]


def convert(
    source: str | Path | None,
    dataset_id: int,
    raw: str | Path | None = None,
    *,
    manifest: str | Path | None = None,
    name: str | None = None,
    edition: str | None = None,
    numbering: str | None = None,
    seed: int = DEFAULT_SEED,
    skip_faulty: bool = False,
    skip_quality_checks: bool = False,
    progress: bool = True,
) -> Conversion:
    """Validate every case, and write `raw/DatasetXXX_NAME` atomically.

    Args:
        source: The directory of the cases. It is only read. It may be None if `manifest` is given.
        dataset_id: nnU-Net's ID for the dataset. It must be unused.
        raw: The parent directory of the dataset. By default, the environment variable `nnUNet_raw`.
        manifest: A CSV file with the columns case, t1, t1ce, t2, flair and optionally seg, patient, grade.
        name: The end of the dataset's directory name. By default the edition's, such as "BraTS2019".
        edition: A key of `EDITIONS`. By default it is inferred from the case names.
        numbering: A key of `NUMBERINGS`, for labels that are not in their edition's numbering.
        seed: Selects the assignment of patients to folds.
        skip_faulty: Exclude invalid cases instead of raising an error.
        skip_quality_checks: Accept images that appear swapped, misaligned, from different patients, or not MRI.
        progress: Show the progress.

    Raises:
        InputError: With all errors, one per line.
    """
    source, manifest = (Path(path).expanduser() if path else None for path in (source, manifest))
    requested_edition = get_edition(edition) if edition else None
    if name is not None:
        check_dataset_name(name)
    raw_directory = get_raw_directory(raw, source)
    listing, input_path = find_cases(source, manifest=manifest), manifest or source or Path()
    lookup = DatasetJsonLookup(source)
    dataset_json = lookup.find_for_labels(
        [case.labels for case in listing.cases if case.labels]
        or [path for case in listing.cases for path in case.image_files][:1]
    )
    with reserve_dataset_id(raw_directory, dataset_id) as staging_directory:
        values, label_errors = read_label_values(listing.cases, progress)
        resolved, numbering_errors = None, []
        try:
            resolved = resolve_numbering(
                input_path,
                values,
                dataset_json,
                requested=numbering or None,
                edition=requested_edition,
                is_reference=True,
            )
            label_errors |= resolved.errors
            check_uniform_numbering(input_path, values, resolved)
        except InputError as error:
            numbering_errors.append(str(error))  # The images are still validated, so that one run shows all errors.
        cases = add_label_errors(listing.cases, label_errors)
        has_errors = any(case.errors or case.label_errors for case in cases)
        validate_only = bool(numbering_errors) or (has_errors and not skip_faulty)

        def convert_case(case: CaseFiles) -> tuple[int, ...]:
            data = read_training_case(case, has_tumour_labels=True, skip_quality_checks=skip_quality_checks)
            if resolved and not validate_only:
                arrays = list(data.images)
                if data.labels is not None:
                    arrays.append(relabel(data.labels, resolved.numbering, STORED_NUMBERING))
                # All files get one header's geometry: nnU-Net compares it more strictly than real downloads agree.
                for path, array in zip(prepare_case_paths(case, staging_directory, ".nii.gz"), arrays, strict=True):
                    write_image(path, array, data.grid)
            return compute_image_checksums(data.images)

        title = "Checking" if validate_only else "Converting"
        checksums, errors = map_cases_collecting_errors(convert_case, {c.name: c for c in cases}, title, progress)
        raise_case_errors(input_path, numbering_errors, errors, len(cases), skip_faulty)
        assert resolved is not None

        cases = [case for case in cases if case.name in checksums]
        image_paths = [path for case in cases for path in case.image_files]
        # Unlabelled cases with other names belong to no edition, so they get that of the stored numbering.
        inferred_edition = find_edition(image_paths, dataset_json, resolved.numbering if values else None)
        source_edition = requested_edition or inferred_edition or EDITIONS["2023"]
        grades = {case.name: case.grade for case in cases if case.grade}
        result = write_dataset_files(
            staging_directory,
            create_dataset_json(source_edition, 0, grades),
            cases,
            checksums,
            errors,
            seed,
        )
        default_name = f"BraTS{source_edition.name.upper().replace('-', '')}".replace("BraTSDECATHLON", "BrainTumour")
        dataset_directory = staging_directory.rename(raw_directory / f"Dataset{dataset_id:03d}_{name or default_name}")
    notes = (*_describe_relabelling(resolved, values), *result.notes)
    return replace(
        result, folder=dataset_directory, edition=source_edition, notes=notes, unused_files=listing.unused_files
    )


def _describe_relabelling(resolved: ResolvedNumbering, values: Mapping[Path, frozenset[int]]) -> list[str]:
    present_values = frozenset().union(*values.values())
    notes = [f"Labels: {resolved}. Converted to the numbering {STORED_NUMBERING}."] if values else []
    if resolved.numbering.cavity in present_values:
        notes.append("The resection cavity is stored as background, because it is outside every region.")
    if resolved.numbering.cyst in present_values:
        notes.append("Cysts are stored as NCR, because both are inside the tumour core.")
    return notes
