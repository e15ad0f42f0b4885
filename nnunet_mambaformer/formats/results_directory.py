"""nnU-Net's results directory: its folds, their checkpoints and their validation summaries."""

import math
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal

from nnunet_mambaformer import nnunet_compat
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.utils.filesystem import read_json

CheckpointKind = Literal["final", "latest", "best"]

CHECKPOINT_KINDS: tuple[CheckpointKind, ...] = ("final", "latest", "best")
CHECKPOINT_RECORD_KEY = "mambaformer"  # The checkpoint entry that this package's trainers add.
SHARED_FILE_NAMES = ("plans.json", "dataset.json", "dataset_fingerprint.json")  # One copy serves all folds.


@dataclass(frozen=True)
class ValidationSummary:
    """A fold's `summary.json`: the prediction file names, and each defined mean Dice by label values."""

    prediction_names: list[str]
    mean_dice: dict[tuple[int, ...], float]


@dataclass(frozen=True)
class FoldDirectory:
    """The directory `fold_N` or `fold_all`, which need not exist. The status is read from disk on each access."""

    path: Path

    @property
    def name(self) -> str:
        """The number as a string, or "all"."""
        return self.path.name.removeprefix("fold_")

    @property
    def index(self) -> int | None:
        """The fold's number, or None for "all"."""
        return int(self.name) if self.name.isdecimal() else None

    @property
    def validation_directory(self) -> Path:
        return self.path / "validation"

    @property
    def summary_path(self) -> Path:
        return self.validation_directory / "summary.json"

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a checkpoint of any name, including those that a user or an external trainer named."""
        return any(path.suffix in nnunet_compat.CHECKPOINT_SUFFIXES for path in self.path.glob("checkpoint_*"))

    @property
    def has_results(self) -> bool:
        """Whether a new training would overwrite weights or predictions."""
        return self.has_checkpoint or self.validation_directory.exists()

    @property
    def is_trained(self) -> bool:
        return self.find_checkpoint("final") is not None

    @property
    def is_validated(self) -> bool:
        """Whether the final validation finished. It writes the summary last."""
        return self.summary_path.is_file()

    def find_checkpoint(self, *kinds: CheckpointKind) -> Path | None:
        """Return the first existing checkpoint of `kinds` in either format. The default is final, latest, best."""
        paths = (nnunet_compat.find_checkpoint(self.path, kind) for kind in kinds or CHECKPOINT_KINDS)
        return next(filter(None, paths), None)

    def read_summary(self) -> ValidationSummary:
        """Read the validation summary. Raise `InputError` if it is missing or invalid."""
        try:
            summary = read_json(self.summary_path)
            return ValidationSummary(
                # A Windows path splits at both kinds of separator.
                [PureWindowsPath(case["prediction_file"]).name for case in summary.get("metric_per_case", ())],
                {
                    tuple(map(int, key.strip("(,)").split(","))): metrics["Dice"]  # A key is "3" or "(1, 2, 3)".
                    for key, metrics in summary.get("mean", {}).items()
                    if not math.isnan(metrics["Dice"])
                },
            )
        except (FileNotFoundError, InputError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"The validation in {self.validation_directory} has not finished: summary.json is missing or invalid. "
                "Let it finish, or run the fold's training command again with --val."
            ) from error


def get_fold(results_directory: Path, fold: int | str) -> FoldDirectory:
    """Return the fold with this number, or "all"."""
    return FoldDirectory(results_directory / f"fold_{fold}")


def list_folds(results_directory: Path) -> list[FoldDirectory]:
    """Return the existing folds in numeric order, then "all". Copies such as `fold_0_old` are not folds."""
    folds = [FoldDirectory(path) for path in results_directory.glob("fold_*") if path.is_dir()]
    numbered_folds = sorted((fold for fold in folds if fold.index is not None), key=lambda fold: int(fold.name))
    return numbered_folds + [fold for fold in folds if fold.name == "all"]
