"""Checksums of JSON values and of files, for detecting changed inputs and outputs."""

import hashlib
import json
from pathlib import Path
from typing import Any

from nnunet_mambaformer.utils.filesystem import compute_file_checksum

# [size, mtime_ns, ctime_ns, SHA-256], as stored in checksums.json and outputs.json.
ChecksumEntry = list[Any]


def hash_json(value: Any) -> str:
    """Return a short hash of a JSON-serializable value. The order of dictionary keys is ignored."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def compute_checksum_entry(path: Path, cached_entry: ChecksumEntry | None = None) -> ChecksumEntry:
    """Hash a file, or return `cached_entry` if the file's size and timestamps still match it."""
    stat = path.stat()
    metadata = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    if isinstance(cached_entry, list) and cached_entry[:-1] == metadata:
        return cached_entry
    return [*metadata, compute_file_checksum(path)]
