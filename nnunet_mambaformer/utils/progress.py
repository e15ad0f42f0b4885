"""Report progress as a bar on a terminal, and as rate-limited lines in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from tqdm import tqdm

from nnunet_mambaformer.utils.formatting import format_duration

# Called with (unit, completed_count, total_count), such as ("cases", 3, 20).
ProgressCallback = Callable[[str, int, int], None]

# After its first progress line, a log gets the next one when both this time and this fraction have passed.
LOG_INTERVAL_SECONDS, LOG_INTERVAL_FRACTION = 20, 0.02


def ignore_progress(unit: str, completed_count: int, total_count: int) -> None:
    """The `ProgressCallback` for callers that display nothing."""


class ProgressDisplay:
    """Thread-safe console output. `quiet=None` is quiet unless stderr is a terminal."""

    def __init__(self, quiet: bool | None = None) -> None:
        self.quiet = not sys.stderr.isatty() if quiet is None else quiet
        self.shows_bars = not self.quiet and sys.stderr.isatty()

    def print_lines(self, *lines: str) -> None:
        """Print to stdout, above any progress bars."""
        if lines and not self.quiet:
            tqdm.write("\n".join(lines))
            sys.stdout.flush()

    @contextmanager
    def track_progress(self, title: str, count_queued_stages: Callable[[], int] = int) -> Iterator[ProgressCallback]:
        """Yield a callback that shows progress. `count_queued_stages` returns how many equal stages follow this one."""
        with closing(_ProgressMeter(self, title, count_queued_stages)) as meter:
            yield meter.update

    @contextmanager
    def track_stage(self, title: str, count_queued_stages: Callable[[], int] = int) -> Iterator[ProgressCallback]:
        """Like `track_progress`, and print a line at the start and one with the duration at the end."""
        start_time = time.monotonic()
        self.print_lines(f"{title} ...")
        with self.track_progress(title, count_queued_stages) as report_progress:
            yield report_progress
        self.print_lines(f"{title}: done in {format_duration(time.monotonic() - start_time)}.")


class _ProgressMeter:
    def __init__(self, display: ProgressDisplay, title: str, count_queued_stages: Callable[[], int]) -> None:
        self._display, self._title, self._count_queued_stages = display, title, count_queued_stages
        self._unit = ""
        self._bar: tqdm | None = None
        self._start_time = self._log_time = 0.0
        self._start_count = self._log_count = 0
        self._stage_seconds: dict[str, float] = {}  # The estimated duration of each part of the stage, by its unit.

    def update(self, unit: str, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        if unit != self._unit or completed_count < self._start_count:
            # The rate is measured from here: the stage may be resumed, and its first step may compile kernels.
            self.close()
            self._unit = unit
            self._start_time = self._log_time = now
            self._start_count = self._log_count = completed_count
            if self._display.shows_bars:
                self._bar = tqdm(total=total_count, bar_format="{bar:20} {desc}", leave=False, dynamic_ncols=True)
        text = f"{self._title}: {completed_count:,} of {total_count:,} {unit}"
        if completed_count > self._start_count:
            seconds_per_item = (now - self._start_time) / (completed_count - self._start_count)
            remaining_seconds = seconds_per_item * (total_count - completed_count)
            self._stage_seconds[unit] = seconds_per_item * total_count
            text += f", {format_duration(remaining_seconds)} left"
            if stage_count := self._count_queued_stages():
                remaining_seconds += stage_count * sum(self._stage_seconds.values())
                text += f" ({format_duration(remaining_seconds)} in total)"
        if self._bar is not None:
            self._bar.n = completed_count
            self._bar.set_description_str(text)
        elif now - self._log_time >= LOG_INTERVAL_SECONDS and (
            self._log_time == self._start_time
            or completed_count - self._log_count >= LOG_INTERVAL_FRACTION * total_count
        ):
            self._log_time, self._log_count = now, completed_count
            self._display.print_lines(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
