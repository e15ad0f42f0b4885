"""A fold's lock and archiving, and the files that all folds of a model share and may write concurrently."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mambaformer.brats.postprocessing import PLANS_KEY
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.formats.results_directory import SHARED_FILE_NAMES, FoldDirectory, list_folds
from nnunet_mambaformer.model.settings import resolve_settings
from nnunet_mambaformer.utils.filesystem import (
    acquire_lock,
    archive_paths,
    atomic_path,
    read_json,
    remove_partial_files,
    write_json,
)


def get_model_signature(plans: dict[str, Any], configuration: str, dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the network, preprocessing and label settings that the weights depend on."""
    values = PlansManager(plans).get_configuration(configuration).configuration
    settings = resolve_settings(values)
    network = {"architecture": settings.architecture, "strides": settings.strides} | dataclasses.asdict(
        settings.network
    )
    return {
        **{key: value for key, value in network.items() if key not in settings.ignored_keys},
        "accepts_missing_channels": settings.modality_dropout > 0,
        **{key: values[key] for key in ("patch_size", "spacing", "normalization_schemes", "use_mask_for_norm")},
        **{key: plans[key] for key in ("transpose_forward", "image_reader_writer")},
        **{key: dataset_json.get(key) for key in ("channel_names", "labels", "regions_class_order")},
    }


def check_signatures_match(saved: Mapping[str, Any], current: Mapping[str, Any], source: str, hint: str) -> None:
    """Raise `InputError` with each difference between two model signatures. `source` describes the saved one."""
    if differences := [
        f"\n  {key}: saved {saved[key]}, now {value}"
        for key, value in current.items()
        if saved.get(key, value) != value
    ]:
        raise InputError(f"This training differs from {source}:{''.join(differences)}\n{hint}")


class FoldManager:
    """Exclusive access to one fold directory. Only the process with `is_writer`, global rank 0, locks and writes.

    The operating system releases the locks of a killed process. The lock files are outside the fold directory, because
    archiving renames it.
    """

    def __init__(self, path: Path, is_writer: bool) -> None:
        self.fold = FoldDirectory(path)
        self.is_writer = is_writer
        self.shared_lock = FileLock(path.parent / ".plans.lock", is_singleton=True)
        self._fold_lock = _get_fold_lock(path)

    @contextmanager
    def lock_fold(self) -> Iterator[None]:
        """Acquire the fold's lock. An exception releases it; otherwise it is held until `unlock_fold`."""
        try:
            if self.is_writer and not self._fold_lock.is_locked:
                with self.shared_lock:  # `register_fold` probes the locks of other folds while it holds this one.
                    acquire_lock(
                        self._fold_lock,
                        f"Another process is using {self.fold.path}. Wait until it exits, or train another fold.",
                    )
                remove_partial_files(self.fold.path, recursive=True)
            yield
        except BaseException:
            self.unlock_fold()
            raise

    def unlock_fold(self) -> None:
        self._fold_lock.release(force=True)

    def register_fold(
        self,
        plans: dict[str, Any],
        configuration: str,
        dataset_json: dict[str, Any],
        fingerprint_path: Path,
        current_run_paths: Sequence[Path] | None,
    ) -> Path | None:
        """Check that the fold matches the model's other folds, and write the shared files. Hold the fold's lock.

        Args:
            current_run_paths: When training from scratch, the files that are not archived with the fold's previous
                results. None when resuming.

        Returns:
            The directory to which previous results were archived, if there were any.
        """
        model_directory, archive_directory = self.fold.path.parent, None
        plans_path, dataset_path = model_directory / "plans.json", model_directory / "dataset.json"
        with self.shared_lock:
            others = [fold.path.name for fold in list_folds(model_directory) if fold != self.fold and _is_in_use(fold)]
            if others and plans_path.exists():
                check_signatures_match(
                    get_model_signature(read_json(plans_path), configuration, read_json(dataset_path)),
                    get_model_signature(plans, configuration, dataset_json),
                    f"{', '.join(others)} in {model_directory}",
                    "The folds of one model must match. Put the new values in a new configuration, "
                    "or move that directory.",
                )
            if current_run_paths is not None and self.fold.has_results:
                archive_directory = self._archive_fold(current_run_paths)
            self.fold.summary_path.unlink(missing_ok=True)  # --val_best writes one for an unfinished fold.
            with atomic_path(model_directory / "dataset_fingerprint.json") as partial_path:
                shutil.copyfile(fingerprint_path, partial_path)
            write_json(dataset_path, dataset_json)
            # A postprocessing threshold that was tuned for the previous weights is invalid for new ones.
            write_json(plans_path, {key: value for key, value in plans.items() if key != PLANS_KEY})
        return archive_directory

    def _archive_fold(self, current_run_paths: Sequence[Path]) -> Path | None:
        """Move the fold, in one rename, to a directory that is itself a valid results directory."""
        path = self.fold.path
        shared_paths = [path.with_name(name) for name in SHARED_FILE_NAMES]
        archive_directory = archive_paths([path], path.parent, path.with_name("earlier"), copied_paths=shared_paths)
        path.mkdir(exist_ok=True)
        for run_path in current_run_paths:
            if archive_directory and (archived_path := archive_directory / path.name / run_path.name).exists():
                archived_path.rename(run_path)
        return archive_directory


def _get_fold_lock(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=0, thread_local=False, is_singleton=True)


def _is_in_use(fold: FoldDirectory) -> bool:
    """Return whether a fold has a checkpoint, or a running process that will write one."""
    if fold.has_checkpoint:
        return True
    try:
        with _get_fold_lock(fold.path):
            return False
    except Timeout:
        return True
