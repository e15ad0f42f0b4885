"""Atomic writes, JSON files, locks, archiving and overwrite protection."""

import glob
import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunet_mambaformer.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path` to write, then fsync it and rename it to `path`.

    The temporary name ends in `path.name`, because image and figure writers select the format by the extension.
    """
    partial_path = path.with_name(f"{_PARTIAL_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial_path
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden directory in `parent` to fill and rename. It is deleted on exit unless it was renamed."""
    staging_directory = create_unique_directory(parent, _PARTIAL_PREFIX)
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def create_unique_directory(parent: Path, prefix: str = "") -> Path:
    """Create a new directory in `parent`. Unlike `tempfile.mkdtemp`, its permissions follow the umask."""
    directory = parent / f"{prefix}{secrets.token_hex(4)}"
    directory.mkdir(parents=True)
    return directory


def remove_partial_files(directory: Path, *, target_name: str | None = None, recursive: bool = False) -> None:
    """Delete what `atomic_path` and `create_staging_directory` left in `directory` when a process was killed.

    Hold the directory's lock, or pass `target_name` to delete only the partial files of that one output.
    """
    pattern = _PARTIAL_PREFIX + ("*" if target_name is None else f"{'?' * 8}-{glob.escape(target_name)}")
    for path in sorted(directory.glob(f"**/{pattern}" if recursive else pattern)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32. Raise `InputError` if it is invalid and `OSError` if unreadable."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Repair or restore it.") from None


def read_json_or_none(path: Path) -> Any:
    """Parse a JSON file that can be regenerated. Return None if it is missing or invalid."""
    try:
        return read_json(path)
    except (FileNotFoundError, InputError):
        return None


def write_json(path: Path, content: Any) -> None:
    """Replace `path` atomically. Key order is preserved, because nnU-Net's "labels" depend on it."""
    with atomic_path(path) as partial_path:
        partial_path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")


def acquire_lock(lock: "BaseFileLock", error_message: str) -> None:
    """Acquire `lock` without blocking, or raise `InputError(error_message)` if another process holds it."""
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        raise InputError(error_message) from None


@contextmanager
def lock_directory(directory: Path, error_message: str, lock_name: str = ".lock") -> Iterator[None]:
    """Create `directory` and hold its lock file. The operating system releases the lock if the process is killed."""
    from filelock import FileLock  # It imports asyncio, which readers of this module do not need.

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / lock_name)
    acquire_lock(lock, error_message)
    try:
        yield
    finally:
        lock.release()


def archive_paths(
    paths: Iterable[Path], root: Path, archive_parent: Path, *, prefix: str = "", copied_paths: Iterable[Path] = ()
) -> Path | None:
    """Move the existing `paths`, in order, to a new timestamped directory. Return it, or None if no path exists.

    Args:
        paths: Files or directories under `root`. Each keeps its path relative to `root`.
        root: The directory that contains `paths`.
        archive_parent: The parent of the new directory, on the same file system.
        prefix: The start of the new directory's name.
        copied_paths: Files that describe the archived ones. Those that exist are copied before anything is moved.
    """
    if not (existing_paths := [path for path in paths if path.exists()]):
        return None
    archive_directory = create_unique_directory(archive_parent, prefix + time.strftime("%Y-%m-%d_%H-%M-%S_"))
    for path in filter(Path.exists, copied_paths):
        shutil.copyfile(path, archive_directory / path.name)
    for path in existing_paths:
        target_path = archive_directory / path.relative_to(root)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target_path)
    return archive_directory


def compute_file_checksum(path: Path) -> str | None:
    """Return the hexadecimal SHA-256 of a file, or None if `path` is not a file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_not_input(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if `output_path` is one of `input_paths`, also through a link or in other letter case."""
    if output_path.exists() and any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise InputError(f"The output {output_path} is an input of this command. Choose another path with -o.")


def check_replaceable(path: Path, own_checksums: Collection[str | None], command_name: str) -> None:
    """Raise `InputError` if `path` exists and is not a file whose checksum `command_name` recorded."""
    if os.path.lexists(path) and not ((checksum := compute_file_checksum(path)) and checksum in own_checksums):
        raise InputError(
            f"{path} exists and was not written by `{command_name}`, or has been modified since. "
            "Move it, or choose another path with -o."
        )
