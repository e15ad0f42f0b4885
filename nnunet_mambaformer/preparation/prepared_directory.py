"""A directory of prepared cases, one subdirectory each, which `convert`, `run` and `segment` read.

A case's directory is renamed into place when it is complete. Its `preparation.json` holds checksums of the inputs and
of each file, so a directory without one was not written here. Outdated directories are archived, never overwritten.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydantic import BaseModel

from nnunet_mambaformer.brats.editions import REFERENCE_ORDER
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.dataset_json_lookup import DatasetJsonLookup
from nnunet_mambaformer.datasets.file_index import get_role
from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.formats.dataset_json import PLUGIN_ENTRY_VERSION, PLUGIN_KEY, get_plugin_entry
from nnunet_mambaformer.imaging.image_io import IMAGE_EXTENSIONS, read_header, write_image
from nnunet_mambaformer.preparation.case_preparation import PreparedImages, prepare_images
from nnunet_mambaformer.preparation.dicom.redaction import mask_paths_in_text
from nnunet_mambaformer.preparation.input_cases import DicomCase, convert_dicom_case
from nnunet_mambaformer.preparation.prepared_case import Measurements, PreparedCase
from nnunet_mambaformer.utils.filesystem import (
    archive_paths,
    compute_file_checksum,
    create_staging_directory,
    lock_directory,
    read_json_or_none,
    remove_partial_files,
    write_json,
)
from nnunet_mambaformer.utils.format_version import check_format_version
from nnunet_mambaformer.utils.formatting import format_count

FORMAT_VERSION = 1
ALGORITHM_VERSION = 1  # Raise it when the prepared images change, so that a resumed run does not mix two versions.
RECORD_NAME = "preparation.json"
# `convert` takes an unlabelled case beside labelled ones for an incomplete download.
UNLABELLED_DIRECTORY = "unlabelled"

logger = logging.getLogger(__name__)


class PreparationRecord(BaseModel):
    """The content of `preparation.json`. It holds no path, because a DICOM directory may be named after the patient.

    Attributes:
        images: The checksum of the input images and their channels.
        options: The checksum of everything else that determines the files.
        source: The checksum of the input directory's path, or of the DICOM study's UID.
        source_columns: The redacted DICOM header values that identify the study and its series.
        files: The checksum of each file by name.
    """

    version: int = FORMAT_VERSION
    images: str
    options: str
    source: str
    source_columns: dict[str, str]
    files: dict[str, str | None]
    quality_checks_skipped: bool
    measurements: Measurements


class PreparedDirectory:
    """Prepare cases into `path`, and reuse those that are up to date.

    Args:
        path: The directory.
        brain_mask: One case's brain mask, or a directory with CASE.nii.gz for each case.
        skip_quality_checks: Accept sequences that appear swapped, misaligned or incomplete after registration.
        include_labels: Also write each case's label map, and a dataset.json with its patient, grade and label names.
        source_directory: The root of the input, up to which the label maps' dataset.json is searched.
    """

    def __init__(
        self,
        path: Path,
        brain_mask: Path | None = None,
        skip_quality_checks: bool = False,
        *,
        include_labels: bool = False,
        source_directory: Path | None = None,
    ) -> None:
        self.path, self.state_directory = path, path / ".mambaformer"
        self._brain_mask, self._skip_quality_checks = brain_mask, skip_quality_checks
        self._include_labels, self._source_directory = include_labels, source_directory
        self._has_training_cases = False

    @contextmanager
    def open_run(self, cases: Sequence[CaseFiles]) -> Iterator[None]:
        """Check the options against `cases`, and lock the directory."""
        for channels in {case.channels for case in cases}:
            if len({get_role(channel) for channel in channels} & set(REFERENCE_ORDER)) < len(channels):
                raise InputError(
                    f"--prepare requires channels among {', '.join(REFERENCE_ORDER)}; got {', '.join(channels)}."
                )
        if self._brain_mask and not self._brain_mask.exists():
            raise InputError(f"--brain-mask {self._brain_mask} does not exist. Check the path.")
        if self._brain_mask and not self._brain_mask.is_dir() and len(cases) > 1:
            raise InputError(
                f"--brain-mask {self._brain_mask} is one file, but there are {format_count(len(cases), 'case')}. "
                "Pass one case, or a directory with CASE.nii.gz for each."
            )
        self._has_training_cases = self._include_labels and any(case.is_training for case in cases)
        lock_message = f"Another run is writing to {self.path}. Wait for it, or choose another output directory."
        with lock_directory(self.state_directory, lock_message, lock_name="lock"):
            remove_partial_files(self.path)
            try:
                yield
            finally:
                with suppress(OSError):  # It succeeds only if the directory is empty, which `convert` would report.
                    (self.path / UNLABELLED_DIRECTORY).rmdir()

    def get_signature(self, case: CaseFiles) -> str:
        """Return a checksum of what determines the prepared images of `case`, apart from its own images."""
        mask_path = self._find_brain_mask(case)
        return _hash_json([ALGORITHM_VERSION, mask_path and compute_file_checksum(mask_path)])

    def prepare_case(self, case: CaseFiles) -> PreparedCase:
        """Prepare `case`, or reuse its files. Raise `CaseError` if that fails. Thread-safe for distinct cases."""
        try:
            return self._prepare_case(case)
        except (InputError, OSError) as error:
            messages = error.error_messages if isinstance(error, CaseError) else (str(error),)
        if isinstance(case, DicomCase) and not case.errors:  # The listing has masked the paths in `errors`.
            paths = list(filter(None, [*case.image_files, case.labels, self._brain_mask]))
            messages = tuple(mask_paths_in_text(message, paths) for message in messages)
        raise CaseError(case.name, messages)

    def read_records(self) -> dict[str, PreparationRecord]:
        """Return the valid record of each case in the directory, including those of earlier runs."""
        records = {}
        for parent in (self.path, self.path / UNLABELLED_DIRECTORY):
            for directory in parent.glob("[!.]*"):
                with suppress(InputError):
                    if record := _read_record(directory):
                        records[directory.name] = record
        return records

    def _prepare_case(self, case: CaseFiles) -> PreparedCase:
        labels = case.labels if self._include_labels else None
        if messages := case.errors + (case.label_errors if self._include_labels else ()):
            raise CaseError(case.name, messages)
        dataset_json = self._create_dataset_json(case) if self._include_labels else None
        file_indices = [path and case.image_files.index(path) for path in case.images]
        images = _hash_json([*map(compute_file_checksum, case.image_files), file_indices, case.volume_indices])
        label_identity = labels and [compute_file_checksum(labels), case.is_training]
        options = _hash_json([self.get_signature(case), case.channels, label_identity, dataset_json])
        source_columns = case.source_columns if isinstance(case, DicomCase) else {}
        source = _hash_json(source_columns.get("study_uid") or str(case.image_files[0].parent.resolve()))

        directory, alternative = self.path / case.name, self.path / UNLABELLED_DIRECTORY / case.name
        if self._has_training_cases and not case.is_training:
            directory, alternative = alternative, directory
        # A case changes its directory when its labels are added or removed.
        records = {path: record for path in (directory, alternative) if (record := _read_record(path))}
        for path, record in records.items():
            if record.images != images and record.source != source:
                raise InputError(
                    f"{path} was prepared from images in another directory. Pass the cases' common parent directory, "
                    "rename the case with --manifest, or choose another output directory."
                )
            if (
                (record.images, record.options) == (images, options)
                and (path == directory or not self._has_training_cases)
                and (self._skip_quality_checks or not record.quality_checks_skipped)
                and all(compute_file_checksum(path / name) == value for name, value in record.files.items())
            ):
                return _open_case(path, case, record, is_reused=True)

        try:
            with create_staging_directory(self.path) as conversion_directory:
                volume_case = replace(convert_dicom_case(case, conversion_directory), labels=labels)
                prepared = prepare_images(volume_case, self._find_brain_mask(case), self._skip_quality_checks)
        except InputError:  # `convert` must not read the result of former inputs.
            self._archive_directories(p for p, old in records.items() if (old.images, old.options) != (images, options))
            raise
        with create_staging_directory(self.path) as staging_directory:
            _write_files(staging_directory, case, prepared, dataset_json)
            record = PreparationRecord(
                images=images,
                options=options,
                source=source,
                source_columns=source_columns,
                files={path.name: compute_file_checksum(path) for path in sorted(staging_directory.iterdir())},
                quality_checks_skipped=self._skip_quality_checks,
                measurements=prepared.measurements,
            )
            write_json(staging_directory / RECORD_NAME, record.model_dump())
            self._archive_directories(records)  # Only now, since the brain mask may be a corrected file in one.
            directory.parent.mkdir(exist_ok=True)
            staging_directory.rename(directory)
        return _open_case(directory, case, record, is_reused=False)

    def _find_brain_mask(self, case: CaseFiles) -> Path | None:
        if self._brain_mask is None or not self._brain_mask.is_dir():
            return self._brain_mask
        for extension in IMAGE_EXTENSIONS:
            if (path := self._brain_mask / f"{case.name}{extension}").is_file():
                return path
        raise CaseError(case.name, [f"the --brain-mask directory has no {case.name}.nii.gz. Add the case's mask."])

    def _create_dataset_json(self, case: CaseFiles) -> dict[str, Any]:
        """Return what `convert` would have learnt from the input's layout, manifest and dataset.json."""
        source_json = DatasetJsonLookup(self._source_directory).find_for_labels([case.labels] if case.labels else [])
        content = {key: value for key, value in (source_json or {}).items() if key in ("labels", "regions_class_order")}
        content[PLUGIN_KEY] = {
            "version": PLUGIN_ENTRY_VERSION,
            "edition": get_plugin_entry(source_json).get("edition"),
            "grades": {case.name: case.grade} if case.grade else {},
            "patients": {case.name: case.patient} if case.patient else {},
        }
        return content

    def _archive_directories(self, directories: Iterable[Path]) -> None:
        if archive_directory := archive_paths(directories, self.path, self.state_directory, prefix="replaced-"):
            logger.warning("Moved an outdated or edited prepared case to %s.", archive_directory)


def _read_record(directory: Path) -> PreparationRecord | None:
    """Return None if `directory` does not exist, and raise `InputError` if it is not a prepared case."""
    if not os.path.lexists(directory):
        return None
    content = read_json_or_none(directory / RECORD_NAME) if directory.is_dir() else None
    if isinstance(content, dict):
        check_format_version(content.get("version"), FORMAT_VERSION, directory / RECORD_NAME)
    try:
        return PreparationRecord.model_validate(content)
    except ValueError:
        raise InputError(
            f"{directory} exists without a valid {RECORD_NAME}, so it is not a prepared case. Move it, or choose "
            "another output directory."
        ) from None


def _open_case(directory: Path, case: CaseFiles, record: PreparationRecord, is_reused: bool) -> PreparedCase:
    images = tuple(
        path and _get_image_path(directory, case, str(get_role(channel)))
        for channel, path in zip(case.channels, case.images, strict=True)
    )
    label_path = _get_label_path(directory, case)
    labels = label_path if label_path.name in record.files else None
    files = CaseFiles(case.name, case.channels, images, None, labels, case.grade, case.patient, directory)
    return PreparedCase(
        **vars(record.measurements),
        case=files,
        grid=read_header(files.image_files[0])[0],
        reference_grid=read_header(_get_image_path(directory, case, "brainmask"))[0],
        is_reused=is_reused,
    )


def _write_files(
    directory: Path, case: CaseFiles, prepared: PreparedImages, dataset_json: dict[str, Any] | None
) -> None:
    for name, image in prepared.images.items():
        write_image(_get_image_path(directory, case, name), image, prepared.grid)
        _write_transform(prepared.transforms[name], directory / f"{case.name}_{name.lower()}.tfm")
    mask_path = _get_image_path(directory, case, "brainmask")
    write_image(mask_path, prepared.brain_mask.astype(np.uint8), prepared.reference_grid)
    if prepared.labels is not None:
        write_image(_get_label_path(directory, case), prepared.labels, prepared.grid)
    if dataset_json:
        write_json(directory / "dataset.json", dataset_json)


def _write_transform(transform: Any, path: Path) -> None:
    """Write through a temporary file, because SimpleITK aborts the process on a path that is not UTF-8."""
    with tempfile.TemporaryDirectory() as directory:
        sitk.WriteTransform(transform, temporary_path := Path(directory, "transform.tfm"))
        path.write_bytes(temporary_path.read_bytes())


def _get_image_path(directory: Path, case: CaseFiles, name: str) -> Path:
    return directory / f"{case.name}_{name.lower()}.nii.gz"


def _get_label_path(directory: Path, case: CaseFiles) -> Path:
    """A test case's labels get a name that `convert` does not read as labels, so that it stays out of training."""
    return _get_image_path(directory, case, "seg" if case.is_training else "heldout")


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
