"""Reserve a dataset ID in `nnUNet_raw`, so that a dataset can be written there atomically."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.utils.filesystem import lock_directory


def get_raw_directory(raw: str | Path | None, source: Path | None) -> Path:
    """Return `raw`, or else the environment variable `nnUNet_raw`. It must not be inside `source`."""
    if not (raw := raw or os.environ.get("nnUNet_raw")):  # noqa: SIM112
        raise InputError("The variable nnUNet_raw is not set. Set it to nnU-Net's raw data directory, or pass --raw.")
    raw_directory = Path(raw).expanduser().resolve()
    if source and raw_directory.is_relative_to(source.resolve()):
        raise InputError(
            f"The raw data directory {raw_directory} is inside the source, {source}, which is never written to. "
            "Pass the download's own directory as the source, or choose another --raw."
        )
    return raw_directory


def check_dataset_name(name: str) -> None:
    """Raise `InputError` if `name` cannot follow `DatasetXXX_` in a directory name."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise InputError(f"The dataset name is {name!r}; expected up to 100 letters, digits, dots, _ or -.")


@contextmanager
def reserve_dataset_id(raw_directory: Path, dataset_id: int) -> Iterator[Path]:
    """Lock the ID, and yield an empty staging directory to fill and rename. It is deleted unless it was renamed."""
    if not 1 <= dataset_id <= 999:
        raise InputError(f"The dataset ID is {dataset_id}; expected 1 to 999, because nnU-Net reads three digits.")
    workspace = raw_directory / f".converting-{dataset_id:03d}"
    busy_message = f"Another conversion is writing dataset {dataset_id} in {raw_directory}. Choose another ID."
    with ExitStack() as cleanup, lock_directory(workspace, busy_message, lock_name="lock"):
        cleanup.callback(shutil.rmtree, workspace, ignore_errors=True)  # Runs after the lock is released.
        _check_id_is_free(raw_directory, dataset_id)
        staging_directory = workspace / "dataset"
        if staging_directory.exists():  # Left by a killed process.
            shutil.rmtree(staging_directory)
        staging_directory.mkdir()
        yield staging_directory


def _check_id_is_free(raw_directory: Path, dataset_id: int) -> None:
    """nnU-Net looks an ID up in all three of its directories, and would pair new cases with old plans or models."""
    directories = {
        name: Path(value).expanduser()
        for name in ("raw", "preprocessed", "results")
        if (value := os.getenv(f"nnUNet_{name}"))
    }
    is_configured = "raw" in directories and directories["raw"].resolve() == raw_directory
    search_paths = directories.values() if is_configured else [raw_directory]
    if conflicts := [str(path) for parent in search_paths for path in sorted(parent.glob(f"Dataset{dataset_id:03d}*"))]:
        raise InputError(
            f"The dataset ID {dataset_id} is used by {' and '.join(conflicts)}. "
            "Choose another ID with -d, or move those directories."
        )
