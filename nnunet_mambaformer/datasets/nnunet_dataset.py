"""List, validate and copy the cases of an nnU-Net raw dataset."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_mambaformer.brats.editions import (
    get_dataset_edition,
    get_dataset_grades,
    get_dataset_numbering,
    get_dataset_patients,
)
from nnunet_mambaformer.brats.numbering import check_uniform_numbering, format_unknown_label_error, resolve_numbering
from nnunet_mambaformer.datasets.case_discovery import CaseListing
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
from nnunet_mambaformer.datasets.file_group import MISSING_LABELS_ERROR
from nnunet_mambaformer.datasets.file_index import index_files, parse_file_name
from nnunet_mambaformer.datasets.splits import DEFAULT_SEED, compute_image_checksums
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats import dataset_json as dataset_json_format
from nnunet_mambaformer.imaging.image_io import IMAGE_EXTENSIONS, write_image
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors

_READER_KEY = "overwrite_image_reader_writer"
# nnU-Net's readers that keep each file's axis order, and their counterparts that reorient to RAS.
_REORIENTING_READERS = {
    None: "SimpleITKIOWithReorient",
    "SimpleITKIO": "SimpleITKIOWithReorient",
    "NibabelIO": "NibabelIOWithReorient",
}


@dataclass(frozen=True)
class RawDataset:
    """An nnU-Net raw dataset. `dataset_json` is validated, and lacks the keys "dataset" and "numTraining"."""

    directory: Path
    dataset_json: dict[str, Any]
    listing: CaseListing
    splits_file: Path | None


def is_raw_dataset(path: Path) -> bool:
    """Return whether `path` is an nnU-Net v2 dataset. A dataset.json that only gives a channel order is not one."""
    content = dataset_json_format.find_dataset_json(path) if (path / "dataset.json").is_file() else None
    if not content or not ("channel_names" in content or "file_ending" in content):  # The Decathlon's has neither.
        return False
    return "labels" in content and ("dataset" in content or "numTraining" in content or (path / "imagesTr").is_dir())


def list_raw_dataset(directory: Path) -> RawDataset:
    """List the cases without reading voxels. Raise `InputError` if dataset.json is invalid."""
    dataset_json = dataset_json_format.read_dataset_json(directory / "dataset.json")
    _raise_errors(directory, _find_dataset_json_errors(dataset_json))
    channels, extension = dataset_json_format.get_channel_names(dataset_json), dataset_json["file_ending"]
    if "dataset" in dataset_json:
        training_files = _read_file_list(directory, dataset_json["dataset"], len(channels))
    else:
        training_files = _list_subset(directory, "Tr", extension, len(channels))
    test_files = _list_subset(directory, "Ts", extension, len(channels))
    image_case_count = sum(any(map(Path.is_file, files[:-1])) for files in training_files.values())
    if (case_count := dataset_json.get("numTraining", image_case_count)) not in (image_case_count, len(training_files)):
        message = f'"numTraining" in dataset.json is {case_count!r}; expected {len(training_files)}, the case count.'
        _raise_errors(directory, [message])

    grades, patients = get_dataset_grades(dataset_json), get_dataset_patients(dataset_json)
    cases = []
    for subset, files_by_case in {"Tr": training_files, "Ts": test_files}.items():
        for name, files in files_by_case.items():
            images, labels = files[: len(channels)], files[-1] if subset == "Tr" else None
            errors = [
                f"{channel} is missing: expected {path}."
                for channel, path in zip(channels, images, strict=True)
                if not path.is_file()
            ]
            cases.append(
                CaseFiles(
                    name,
                    channels,
                    images=tuple(path if path.is_file() else None for path in images),
                    labels=labels if labels and labels.is_file() else None,
                    grade=grades.get(name),
                    patient=patients.get(name),
                    directory=directory / f"images{subset}",
                    errors=tuple(errors),
                    label_errors=(MISSING_LABELS_ERROR.format(labels.parent),)
                    if labels and not labels.is_file()
                    else (),
                )
            )
    used_paths = {path.resolve() for files in (*training_files.values(), *test_files.values()) for path in files}
    has_volumes = any(path.is_relative_to(directory.resolve()) and path.is_file() for path in used_paths)
    unused_files = {
        file.path: "not a file of a training or test case"
        for file in (index_files(directory, extension).files if has_volumes else ())
        if file.path.resolve() not in used_paths
    }
    splits_file = directory / "splits_final.json"
    return RawDataset(
        directory,
        {key: value for key, value in dataset_json.items() if key not in ("dataset", "numTraining")},
        CaseListing(sorted(cases, key=lambda case: case.name), unused_files, [directory / "dataset.json"]),
        splits_file if splits_file.is_file() else None,
    )


def copy_raw_dataset(
    dataset: RawDataset,
    output_directory: Path,
    *,
    seed: int = DEFAULT_SEED,
    skip_faulty: bool = False,
    skip_quality_checks: bool = False,
    progress: bool = True,
) -> Conversion:
    """Validate the cases as `convert` does, and copy them with new folds into the empty `output_directory`.

    If the cases have different orientations, the copy's dataset.json selects a reader that reorients them.
    """
    dataset_json, extension = dict(dataset.dataset_json), dataset.dataset_json["file_ending"]
    values, label_errors = read_label_values(dataset.listing.cases, progress)
    is_brats, dataset_errors = get_dataset_numbering(dataset_json) is not None, []
    label_values = {value for entry in dataset_json_format.get_label_table(dataset_json).values() for value in entry}
    label_errors |= {
        path: format_unknown_label_error(path, file_values, label_values, "the labels in dataset.json")
        for path, file_values in values.items()
        if file_values - label_values
    }
    if is_brats:
        try:
            option = "mambaformer convert --numbering"
            resolved = resolve_numbering(dataset.directory, values, dataset_json, option=option, is_reference=True)
            check_uniform_numbering(dataset.directory, values, resolved)
        except InputError as error:
            dataset_errors.append(str(error))
    # nnU-Net allows a test case to have the name of a training case.
    training_names = {case.name for case in dataset.listing.cases if case.is_training}
    cases = {
        f"imagesTs/{case.name}" if case.name in training_names and not case.is_training else case.name: case
        for case in add_label_errors(dataset.listing.cases, label_errors)
    }
    has_errors = any(case.errors or case.label_errors for case in cases.values())
    validate_only = bool(dataset_errors) or (has_errors and not skip_faulty)
    orientations = set()

    def copy_case(case: CaseFiles) -> tuple[int, ...]:
        data = read_training_case(case, has_tumour_labels=is_brats, skip_quality_checks=skip_quality_checks)
        orientations.add(data.grid.orientation)
        if not validate_only:
            target_paths = prepare_case_paths(case, output_directory, extension)
            for index, (path, target_path) in enumerate(zip((*case.images, case.labels), target_paths, strict=False)):
                if index < len(data.images) and data.is_modified[index]:
                    write_image(target_path, data.images[index], data.grid)
                elif path:
                    shutil.copyfile(path, target_path)
                # nnU-Net stores the spacing of TIFF files in one JSON file per case.
                spacing_path = Path(re.sub(r"(_\d{4})?\.tiff?$", ".json", str(path)))
                if spacing_path.suffix == ".json" and spacing_path.is_file():
                    shutil.copyfile(spacing_path, target_path.with_name(f"{case.name}.json"))
        return compute_image_checksums(data.images)

    title = "Checking" if validate_only else "Copying"
    checksums, errors = map_cases_collecting_errors(copy_case, cases, title, progress)
    raise_case_errors(dataset.directory, dataset_errors, errors, len(cases), skip_faulty)
    notes = []
    if len(orientations) > 1 and (reader := _REORIENTING_READERS.get(dataset_json.get(_READER_KEY))):
        dataset_json[_READER_KEY] = reader
        notes.append(f"The cases have the orientations {', '.join(sorted(orientations))}. {reader} reorients them.")
    valid_cases = [cases[key] for key in checksums]
    result = write_dataset_files(output_directory, dataset_json, valid_cases, checksums, errors, seed)
    return replace(
        result,
        edition=get_dataset_edition(dataset_json),
        notes=(*notes, *result.notes),
        unused_files=dataset.listing.unused_files,
    )


def _find_dataset_json_errors(dataset_json: Mapping[str, Any]) -> Iterable[str]:
    for key in ("channel_names", "file_ending"):
        if not dataset_json.get(key):
            yield f'dataset.json has no "{key}", which nnU-Net requires. Add it.'
    channel_names = dataset_json.get("channel_names") or {}
    if not isinstance(channel_names, dict) or channel_names.keys() != set(map(str, range(len(channel_names)))):
        yield f'"channel_names" in dataset.json is {channel_names!r}; expected the keys "0", "1" and so on.'
    if (extension := dataset_json.get("file_ending") or "").lower() in (".png", ".bmp"):
        yield f'"file_ending" in dataset.json is {extension}, a 2D format; expected 3D volumes.'
    labels, table = dataset_json.get("labels") or {}, dataset_json_format.get_label_table(dataset_json)
    values = {value for entry in table.values() for value in entry}
    if "background" not in labels or table["background"] != (0,) or values != set(range(max(len(values), 2))):
        yield f'"labels" in dataset.json is {labels}; expected "background": 0, then 1, 2 and so on.'
    elif any(len(entry) > 1 for entry in table.values()) and not dataset_json.get("regions_class_order"):
        yield '"labels" in dataset.json defines regions, but there is no "regions_class_order". Add it.'
    else:
        dataset_json_format.get_predicted_labels(dataset_json)  # Raises if "regions_class_order" is invalid.


def _read_file_list(directory: Path, entries: Any, channel_count: int) -> dict[str, list[Path]]:
    """Return each case's images and label map from the "dataset" entry of dataset.json."""
    try:
        files = {
            name: [directory / os.path.expandvars(path) for path in (*entry["images"], entry["label"])]
            for name, entry in entries.items()
        }
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f'"dataset" in {directory / "dataset.json"} must give each case\'s "images" and "label".'
        ) from None
    errors = [f"The case name {name!r} cannot be a file name." for name in files if re.search(r"^\.|^$|[/\\]", name)]
    errors += [
        f'Case {name}: found {len(paths) - 1} images; expected {channel_count}, the length of "channel_names".'
        for name, paths in files.items()
        if len(paths) - 1 != channel_count
    ]
    _raise_errors(directory, errors)
    return files


def _list_subset(directory: Path, subset: str, extension: str, channel_count: int) -> dict[str, list[Path]]:
    """Return the expected paths of each case that has a file in the subset "Tr" or "Ts". Label maps come last."""
    image_directory, label_directory = directory / f"images{subset}", directory / "labelsTr"
    name_pattern = re.compile(rf"(.+)_(\d{{4}}){re.escape(extension)}")
    volume_paths = [path for path in sorted(image_directory.glob("[!.]*")) if _is_volume(path, extension)]
    matches = {path: name_pattern.fullmatch(path.name) for path in volume_paths}
    _raise_errors(
        directory,
        (
            f"{path} is not named CASE_0000{extension} to CASE_{channel_count - 1:04d}{extension}."
            for path, match in matches.items()
            if not match or int(match[2]) >= channel_count
        ),
    )
    names = {match[1] for match in matches.values() if match}
    if subset == "Tr":
        names |= {path.name.removesuffix(extension) for path in label_directory.glob(f"[!.]*{extension}")}
    return {
        name: [image_directory / f"{name}_{index:04d}{extension}" for index in range(channel_count)]
        + [label_directory / f"{name}{extension}"] * (subset == "Tr")
        for name in sorted(names)
    }


def _is_volume(path: Path, extension: str) -> bool:
    """A copy of a listed image in another format does not count, and is reported as unused."""
    file = parse_file_name(path, (extension.lower(), *IMAGE_EXTENSIONS))
    return file is not None and (path.name.endswith(extension) or not path.with_name(file.stem + extension).exists())


def _raise_errors(directory: Path, errors: Iterable[str]) -> None:
    if lines := list(errors):
        raise InputError("\n".join([f"{directory} is not a valid nnU-Net dataset:", *lines]))
