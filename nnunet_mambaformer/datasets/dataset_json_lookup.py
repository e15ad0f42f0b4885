"""Find the `dataset.json` that describes each directory of a source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_mambaformer.brats.editions import get_dataset_grades, get_dataset_numbering, get_dataset_patients
from nnunet_mambaformer.datasets.file_index import infer_role
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.dataset_json import (
    find_dataset_json_file,
    get_channel_names,
    get_foreground_labels,
    read_dataset_json,
)

_MAX_PARENT_COUNT = 2


class DatasetJsonLookup:
    """Find the `dataset.json` files that apply to a directory: nnU-Net's locations for it and its parents in `root`."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root
        self.contents: dict[Path, dict[str, Any]] = {}
        self._paths_by_directory: dict[Path, list[Path]] = {}
        self._metadata: dict[Path, tuple[dict[str, str], dict[str, str]]] = {}

    def find_paths(self, directory: Path) -> list[Path]:
        """Return the files for `directory`, nearest first."""
        if directory not in self._paths_by_directory:
            paths = [path] if (path := find_dataset_json_file(directory)) else []
            self.contents |= {path: read_dataset_json(path) for path in paths if path not in self.contents}
            if self.root and self.root in directory.parents:
                paths += self.find_paths(directory.parent)
            elif (real_directory := directory.resolve()).name in ("imagesTr", "imagesTs"):
                paths += self.find_paths(real_directory.parent)  # Predictions in it add a file with only labels.
            self._paths_by_directory[directory] = paths
        return self._paths_by_directory[directory]

    def find_contents(self, directory: Path) -> list[dict[str, Any]]:
        """Return the contents of `find_paths(directory)`."""
        return [self.contents[path] for path in self.find_paths(directory)]

    def find_channel_names(self, directory: Path) -> tuple[str, ...]:
        """Return the channel names in the nearest file that has any, or an empty tuple."""
        return next(filter(None, map(get_channel_names, self.find_contents(directory))), ())

    def find_channel_names_above_root(self, channels: Sequence[str]) -> tuple[str, ...]:
        """Return the channel names of the dataset that `root` is a part of, if they include all of `channels`."""
        for directory in self.root.resolve().parents[:_MAX_PARENT_COUNT] if self.root else ():
            names = self.find_channel_names(directory)
            if {infer_role(name) or name for name in names} >= {infer_role(name) or name for name in channels}:
                return names
        return ()

    def find_for_labels(self, label_paths: Sequence[Path]) -> dict[str, Any] | None:
        """Return the `dataset.json` of the label maps. Raise `InputError` if they do not all have the same labels."""
        descriptions: dict[str, tuple[Path, dict[str, Any] | None]] = {}
        for directory in dict.fromkeys(path.parent for path in label_paths):
            contents = self.find_contents(directory)
            content = next(filter(get_foreground_labels, contents), contents[0] if contents else None)
            labels = get_dataset_numbering(content) or get_foreground_labels(content)
            descriptions.setdefault(str(labels), (directory, content))
        if len(descriptions) > 1:
            first, second, *_ = (directory for directory, _ in descriptions.values())
            raise InputError(
                f"The label maps in {first} and {second} do not have a dataset.json with the same labels. Pass each "
                "directory separately."
            )
        return next((content for _, content in descriptions.values()), None)

    def find_case_metadata(self, case_name: str, directory: Path) -> tuple[str | None, str | None]:
        """Return the grade and the patient that `convert` recorded for a case."""
        for path in self.find_paths(directory):
            if path not in self._metadata:
                self._metadata[path] = (
                    get_dataset_grades(self.contents[path]),
                    get_dataset_patients(self.contents[path]),
                )
            grades, patients = self._metadata[path]
            if case_name in grades or case_name in patients:
                return grades.get(case_name), patients.get(case_name)
        return None, None
