"""Format counts, shapes, durations, byte sizes and name lists for messages."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path


def format_count(count: int, noun: str) -> str:
    """Return "1 case" or "1,251 cases"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_shape(sizes: Iterable[float]) -> str:
    """Return "240 × 240 × 155". Floats, as in a spacing, get four significant digits."""
    return " × ".join(f"{size:.0f}" if size % 1 == 0 else f"{size:.4g}" for size in sizes)


def format_duration(seconds: float) -> str:
    """Return "45 s", "3 min 5 s" or "2 h 10 min"."""
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {remainder} s" if minutes else f"{remainder} s"


def format_bytes(byte_count: float) -> str:
    """Return "60 MB" (rounded up) or, from 100 MB, "1.5 GB"."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e8 else f"{math.ceil(byte_count / 1e6)} MB"


def remove_directories(message: str, directories: Iterable[Path]) -> str:
    """Make each path in `message` that is under one of `directories` relative to it."""
    for directory in directories:
        message = re.sub(rf"(?<![^\s('\"]){re.escape(f'{directory}{os.sep}')}", "", message)
    return message


def format_name_list(names: Iterable[object], max_count: int = 3) -> str:
    """Return the first `max_count` names in sorted order and the number of omitted ones: "a, b, c and 2 more"."""
    sorted_names = sorted(map(str, names))
    omitted_count = len(sorted_names) - max_count
    return ", ".join(sorted_names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
