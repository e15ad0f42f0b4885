"""Map a function over cases in a thread pool."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.resources import get_cpu_count
from nnunet_mambaformer.utils.progress import ProgressDisplay

MAX_THREAD_COUNT = 8  # Each thread holds a case in memory, and more threads are limited by the disk.


def map_cases[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str, progress: bool | None = None
) -> list[Result]:
    """Return `function(item)` for each item, in order. With `progress=None`, show progress only on a terminal."""
    display = ProgressDisplay(quiet=None if progress is None else not progress)
    results: list[Result] = []
    with display.track_progress(title) as report, ThreadPoolExecutor(min(get_cpu_count(), MAX_THREAD_COUNT)) as pool:
        report("cases", 0, len(items))
        for result in pool.map(function, items):
            results.append(result)
            report("cases", len(results), len(items))
    return results


def map_cases_collecting_errors[Item, Result](
    function: Callable[[Item], Result], items: Mapping[str, Item], title: str, progress: bool | None = None
) -> tuple[dict[str, Result], dict[str, InputError]]:
    """Like `map_cases`, but continue after an `InputError`. Return the results and the errors, each by case name."""

    def call_catching_errors(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return type(error)(*error.args)  # The original's traceback would keep the case's arrays in memory.

    outcomes = dict(zip(items, map_cases(call_catching_errors, list(items.values()), title, progress), strict=True))
    return (
        {case: outcome for case, outcome in outcomes.items() if not isinstance(outcome, InputError)},
        {case: outcome for case, outcome in outcomes.items() if isinstance(outcome, InputError)},
    )
