"""A study's source: list its cases, hash their contents, and convert them to a raw dataset."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_mambaformer.brats.editions import EDITIONS, NUMBERINGS
from nnunet_mambaformer.datasets.case_discovery import CaseListing, find_cases
from nnunet_mambaformer.datasets.case_files import CaseFiles
from nnunet_mambaformer.datasets.conversion import Conversion, convert
from nnunet_mambaformer.datasets.nnunet_dataset import RawDataset, copy_raw_dataset, is_raw_dataset, list_raw_dataset
from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.formats.dataset_json import find_dataset_json
from nnunet_mambaformer.study.checksums import ChecksumEntry, compute_checksum_entry, hash_json
from nnunet_mambaformer.study.study_directory import SourceContents
from nnunet_mambaformer.utils.filesystem import read_json
from nnunet_mambaformer.utils.formatting import format_count
from nnunet_mambaformer.utils.parallel import map_cases


@dataclass(frozen=True)
class DatasetSource:
    """A BraTS download, a manifest or an nnU-Net raw dataset, with the options of `convert`."""

    path: Path | None
    manifest: Path | None
    listing: CaseListing
    raw_dataset: RawDataset | None
    edition: str | None
    numbering: str | None
    skip_faulty: bool
    skip_quality_checks: bool

    @property
    def labelled_cases(self) -> dict[str, CaseFiles]:
        return {case.name: case for case in self.listing.cases if case.is_training}

    @property
    def unlabelled_cases(self) -> dict[str, CaseFiles]:
        return {case.name: case for case in self.listing.cases if not case.is_training}

    @property
    def files(self) -> list[Path]:
        return [path for case in self.listing.cases for path in _list_case_files(case)]

    @property
    def splits_path(self) -> Path | None:
        return self.raw_dataset.splits_file if self.raw_dataset else None

    def check_file_names(self) -> None:
        """Raise the errors that need no voxels. `write_raw_dataset` reports them along with all others."""
        errors = [CaseError(case.name, messages) for case in self.listing.cases if (messages := _list_errors(case))]
        if errors and not self.skip_faulty:
            raise InputError("\n".join(map(str, errors)))

    def compute_checksums(self, cache: Mapping[str, ChecksumEntry], progress: bool) -> dict[str, ChecksumEntry]:
        """Return a checksum entry by absolute path. Files that match their entry in `cache` are not read."""

        def hash_case(case: CaseFiles) -> dict[str, ChecksumEntry]:
            return {str(path): compute_checksum_entry(path, cache.get(str(path))) for path in _list_case_files(case)}

        case_entries = map_cases(hash_case, self.listing.cases, "Computing checksums", progress)
        return {path: entry for entries in case_entries for path, entry in entries.items()}

    def hash_contents(self, checksums: Mapping[str, ChecksumEntry]) -> SourceContents:
        """Combine the result of `compute_checksums` with everything else that determines the converted data."""
        dataset_jsons = {path.parent: _hash_dataset_json(path) for path in self.listing.dataset_json_files}

        def hash_files(case: CaseFiles) -> str:
            grade = None if self.raw_dataset else case.grade  # A raw dataset's grades are part of its dataset.json.
            return hash_json([grade, *(checksums[str(path)][-1] for path in _list_case_files(case))])

        def hash_metadata(case: CaseFiles) -> str:
            paths = [*_list_case_files(case), case.directory.resolve() / case.name]
            directories = dict.fromkeys(parent for path in paths for parent in path.parents)
            hashes = [dataset_jsons[directory] for directory in directories if directory in dataset_jsons]
            return hash_json([case.patient, case.volume_indices, hashes])

        return SourceContents(
            labelled={name: hash_files(case) for name, case in self.labelled_cases.items()},
            unlabelled={name: hash_files(case) for name, case in self.unlabelled_cases.items()},
            reading=self._get_reading_options(),
            metadata={case.name: hash_metadata(case) for case in self.listing.cases},
        )

    def write_raw_dataset(self, staging_directory: Path, progress: bool) -> Conversion:
        """Validate every case, and write a raw dataset with its default split under `staging_directory`."""
        options: dict[str, Any] = {"skip_faulty": self.skip_faulty, "skip_quality_checks": self.skip_quality_checks}
        if self.raw_dataset:
            return copy_raw_dataset(self.raw_dataset, staging_directory, progress=progress, **options)
        return convert(
            self.path,
            1,
            staging_directory,
            manifest=self.manifest,
            edition=self.edition,
            numbering=self.numbering,
            progress=progress,
            **options,
        )

    def strip_paths(self, message: str) -> str:
        """Reduce the paths in `message` to file names, for study.json and the report."""
        for directory in sorted({str(path.parent) for path in self.files} | {str(self.path)}, key=len, reverse=True):
            message = message.replace(directory + os.sep, "")
        return message

    def _get_reading_options(self) -> dict[str, Any]:
        """Return `SourceContents.reading`. Its keys and hashes are a stored format: new keys must be optional."""
        options: dict[str, Any] = {"--skip-faulty": True} if self.skip_faulty else {}
        if self.skip_faulty and self.skip_quality_checks:  # Only then do the checks change which cases are used.
            options["--skip-quality-checks"] = True
        if self.raw_dataset:
            dataset_json = self.raw_dataset.dataset_json
            values = [dataset_json.get(key) for key in ("channel_names", "regions_class_order", "mambaformer")]
            values.append(list(dataset_json["labels"].items()))  # The order of the labels is significant.
            values += [dataset_json.get(key) for key in ("file_ending", "overwrite_image_reader_writer")]
        else:
            options |= {"--edition": self.edition, "--numbering": self.numbering, "--skip-faulty": self.skip_faulty}
            dataset_json = (self.path and find_dataset_json(self.path)) or {}
            values = [dataset_json.get(key) for key in ("labels", "modality")]
        return options | {"dataset.json": hash_json(values)}


def open_source(
    path: Path | None,
    manifest: Path | None,
    edition: str | None,
    numbering: str | None,
    skip_faulty: bool,
    skip_quality_checks: bool,
) -> DatasetSource:
    """List the cases in `path` or `manifest` without reading their voxels."""
    # `convert` validates these too, but only after --redo has archived the old results.
    for option, value, names in (("--edition", edition, EDITIONS), ("--numbering", numbering, NUMBERINGS)):
        if value and value not in names:
            raise InputError(f"{option} is {value!r}; expected one of {', '.join(names)}.")
    raw_dataset = list_raw_dataset(path) if path and not manifest and is_raw_dataset(path) else None
    if raw_dataset and (edition or numbering):
        raise InputError(
            f"{path} is an nnU-Net raw dataset, whose dataset.json defines its labels. Omit --edition and --numbering."
        )
    listing = raw_dataset.listing if raw_dataset else find_cases(path, manifest=manifest)
    source = DatasetSource(path, manifest, listing, raw_dataset, edition, numbering, skip_faulty, skip_quality_checks)
    if len(source.labelled_cases) < 2:
        source.check_file_names()
        raise InputError(
            f"{manifest or path} has {format_count(len(source.labelled_cases), 'labelled case')}; expected at least 2, "
            "for training and validation. For inference with a trained model, use `mambaformer segment`."
        )
    return source


def _list_errors(case: CaseFiles) -> list[str]:
    return [*case.errors, *case.label_errors]


def _list_case_files(case: CaseFiles) -> list[Path]:
    """List the images in channel order, then the label map. The conversion reports files that do not exist."""
    label_paths = [case.labels] if case.labels and case.is_training else []
    return [path for path in (*case.image_files, *label_paths) if path.is_file()]


def _hash_dataset_json(path: Path) -> str:
    dataset_json = read_json(path)
    values = [dataset_json.get(key) for key in ("channel_names", "modality", "labels", "regions_class_order")]
    return hash_json([*values, dataset_json.get("mambaformer")])
