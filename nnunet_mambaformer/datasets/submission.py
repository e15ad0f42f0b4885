"""Convert predictions to the files that the BraTS challenge accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_mambaformer.brats.editions import Edition, get_dataset_edition, get_edition, relabel
from nnunet_mambaformer.brats.numbering import (
    are_editions_compatible,
    check_compatible_editions,
    check_uniform_numbering,
    find_edition,
    find_editions_in_names,
    resolve_numbering,
)
from nnunet_mambaformer.datasets.case_discovery import find_cases, format_unused_files
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.label_discovery import LabelMaps, find_predictions
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import DatasetJson
from nnunet_mambaformer.imaging.geometry import Grid, reorient_array
from nnunet_mambaformer.imaging.image_io import find_label_values, read_header, read_labels, write_image
from nnunet_mambaformer.utils.filesystem import create_staging_directory, read_json_or_none, remove_partial_files
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors


@dataclass(frozen=True)
class Submission:
    """The result of `submission`: each case's file, the edition, and notes for the user."""

    files: dict[str, Path]
    edition: Edition
    notes: tuple[str, ...]


def submission(
    predictions: str | Path,
    output: str | Path,
    *,
    images: str | Path | None = None,
    manifest: str | Path | None = None,
    edition: str | None = None,
    numbering: str | None = None,
    progress: bool = True,
) -> Submission:
    """Write one `output/CASE.nii.gz` per prediction, in the edition's numbering and on the grid of its input.

    Args:
        predictions: A directory of label maps, such as the output of `nnUNetv2_predict`.
        output: A new or empty directory. It stays empty if any case has an error.
        images: The cases that were predicted. Cases and predictions must match one to one. By default, the input
            directory that `nnUNetv2_predict` recorded, if it exists. Without inputs, predictions keep their grids.
        manifest: A CSV file that lists the cases that were predicted, instead of or relative to `images`.
        edition: The edition to write. By default that of the case names, else that of the training data.
        numbering: The numbering of the predictions, if their directory does not define it.
        progress: Show the progress.

    Raises:
        InputError: With all errors, one per line.
    """
    predictions, output = Path(predictions).expanduser(), Path(output).expanduser()
    requested_edition = get_edition(edition) if edition else None
    if output.exists() and any(not path.name.startswith(".") for path in output.iterdir()):
        raise InputError(
            f"{output} is not empty. A submission contains nothing else, so pass a new or empty directory."
        )
    if images or manifest:
        listing = find_cases(
            Path(images).expanduser() if images else None,
            manifest=Path(manifest) if manifest else None,
            exclude_directory=predictions,
        )
        cases = {case.name: case for case in listing.cases}
        label_maps = find_predictions(predictions, cases)
    else:
        cases, label_maps = _find_recorded_inputs(predictions), find_predictions(predictions)
        if not cases.keys() & label_maps.files.keys():
            cases = {}  # The recorded directory now contains other cases.

    def read_prediction(name: str) -> tuple[np.ndarray, Grid]:
        case = cases.get(name)
        if case and not case.image_files:
            raise InputError(" ".join(case.errors))
        if name not in label_maps.files:
            raise InputError(f"{predictions} has no prediction for it. Predict it, or remove it from --images.")
        return _read_on_input_grid(label_maps.files[name], case.image_files[0] if case else None)

    names = {name: name for name in sorted({*cases, *label_maps.files})}
    values, read_errors = map_cases_collecting_errors(
        lambda name: find_label_values(read_prediction(name)[0]), names, "Checking", progress
    )
    values_by_path = {label_maps.files[name]: case_values for name, case_values in values.items()}
    resolved = resolve_numbering(predictions, values_by_path, label_maps.dataset_json, requested=numbering)
    if not resolved.from_dataset_json:  # One model wrote these, and an undertrained one may predict any shape.
        check_uniform_numbering(predictions, values_by_path, resolved)
    errors: dict[str, object] = {
        name: f"{path} matches no input case. Move it, or add its case to --images."
        for path, name in label_maps.unmatched_files.items()
    }
    errors |= {name: resolved.errors[path] for name, path in label_maps.files.items() if path in resolved.errors}
    _raise_errors(errors | read_errors | label_maps.errors)
    target = requested_edition or _infer_edition(predictions, label_maps, cases)

    output.mkdir(parents=True, exist_ok=True)
    remove_partial_files(output)
    files = {name: output / f"{name}.nii.gz" for name in names}
    with create_staging_directory(output) as staging_directory:

        def write_prediction(name: str) -> None:
            labels, grid = read_prediction(name)
            write_image(
                staging_directory / files[name].name, relabel(labels, resolved.numbering, target.numbering), grid
            )

        _raise_errors(map_cases_collecting_errors(write_prediction, names, "Writing", progress)[1])
        for path in files.values():
            (staging_directory / path.name).replace(path)

    notes = [f"Predictions: {resolved}.", f"Written for edition {target.name}: numbering {target.numbering}."]
    if unchecked_count := len(names.keys() - cases.keys()):
        notes.append(
            f"The grids of {unchecked_count} of {len(names)} predictions were not compared with their input images. "
            "Pass --images to check them."
        )
    return Submission(files, target, (*notes, *format_unused_files(label_maps.unused_files)))


def find_submission_edition(paths: Sequence[Path], dataset_json: DatasetJson | None) -> Edition | None:
    """Return the edition of the case names in `paths`, else the model's in `dataset_json`, or None if it is ambiguous.

    The names come first, because a model trained on 2019 can enter the 2023 challenge.
    """
    named_editions = find_editions_in_names(paths)
    if not are_editions_compatible(named_editions):
        return None
    if edition := find_edition(paths):
        return edition
    # The remaining names are paediatric. They are the same in two editions, so only a model from one resolves them.
    edition = get_dataset_edition(dataset_json)
    return edition if edition and (not named_editions or edition.name in ("2023", "2024-ped")) else None


def _find_recorded_inputs(predictions: Path) -> dict[str, CaseFiles]:
    """Return the cases in the input directory that `nnUNetv2_predict` recorded, or none if it no longer exists."""
    try:
        arguments = read_json_or_none(predictions / "predict_from_raw_data_args.json")
        listing = find_cases(Path(arguments["list_of_lists_or_source_folder"]))
    except (OSError, KeyError, TypeError, InputError):
        return {}
    return {case.name: case for case in listing.cases if case.image_files}


def _read_on_input_grid(path: Path, image_path: Path | None) -> tuple[np.ndarray, Grid]:
    """Return the prediction in the voxel order and with the header of its input image.

    nnU-Net's writer reorients a prediction to RAS and back, which rounds its origin and resets the header's codes.
    Other tools leave it in RAS. A file without an affine is assumed to be in the input's voxel order.
    """
    labels, grid = read_labels(path)
    if image_path is None:
        return labels, grid
    expected_grid = read_header(image_path)[0]
    if grid.lacks_affine_but_matches(expected_grid):
        return labels, expected_grid
    labels, grid = reorient_array(labels, grid, expected_grid.orientation)
    if mismatch := grid.describe_mismatch(expected_grid):
        raise InputError(f"{path} {mismatch}, as in {image_path}. Export the prediction on the original image grid.")
    return labels, expected_grid


def _infer_edition(predictions: Path, label_maps: LabelMaps, cases: Mapping[str, CaseFiles]) -> Edition:
    paths = [
        (cases[name].image_files[0] if name in cases else path).with_name(f"{name}.nii.gz")
        for name, path in label_maps.files.items()
    ]
    if edition := find_submission_edition(paths, label_maps.dataset_json):
        return edition
    check_compatible_editions(predictions, paths, "--edition")
    raise InputError(f"The case name {next(iter(label_maps.files))} identifies no edition to write. Pass --edition.")


def _raise_errors(errors: Mapping[str, object]) -> None:
    if errors:
        lines = (f"Case {name}: {errors[name]}" for name in sorted(errors))
        raise InputError("\n".join(["No submission was written.", *lines]))
