"""Layout of the report's box plots. The template renders it as SVG, so that labels remain text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Limits the page size with many cases, models and regions. The quantiles always include every case.
MAX_DOT_COUNT = 40_000
DISTANCE_TICKS = (0, 1, 3, 10, 30, 100, 374)


@dataclass(frozen=True)
class Box:
    """One model's scores in one region. Positions are in percent of the axis.

    Attributes:
        quantiles: The 5th, 25th, 50th, 75th and 95th percentiles.
        dots: For each plotted case: its index, its position, and a deterministic vertical jitter from -1 to 1.
    """

    quantiles: list[float]
    mean: float
    dots: list[tuple[int, float, float]]


@dataclass(frozen=True)
class BoxPlot:
    """One metric: the (value, position) of each axis tick, and the boxes indexed [region][model]."""

    ticks: list[tuple[float, float]]
    boxes: list[list[Box]]


def build_box_plot(metric: str, tables: Sequence[np.ndarray], plot_count: int) -> BoxPlot:
    """Lay out one (cases, regions) array per model. `plot_count` plots on the page share `MAX_DOT_COUNT`."""
    is_distance = metric.endswith("hd95")
    maximum = max(float(table.max()) for table in tables)
    # Distances range from under 1 mm to the penalty, so their axis is logarithmic.
    axis_limit = next((tick for tick in DISTANCE_TICKS[3:] if tick >= maximum), maximum) if is_distance else 1
    ticks = [tick for tick in DISTANCE_TICKS if tick <= axis_limit] if is_distance else np.linspace(0, 1, 6).tolist()

    def to_percent(values: np.ndarray | Sequence[float]) -> list[float]:
        fractions = np.log1p(values) / np.log1p(axis_limit) if is_distance else np.asarray(values)
        return np.round(100 * fractions, 1).tolist()

    case_count, region_count = tables[0].shape
    jitter = np.round(np.arange(case_count) * 0.618034 % 1 * 2 - 1, 2).tolist()
    dot_limit = MAX_DOT_COUNT // (plot_count * len(tables) * region_count)

    def build_box(values: np.ndarray) -> Box:
        worst_cases = np.argsort(-values if is_distance else values, kind="stable")[:dot_limit].tolist()
        dots = [(case, x, jitter[case]) for case, x in zip(worst_cases, to_percent(values[worst_cases]), strict=True)]
        return Box(to_percent(np.percentile(values, (5, 25, 50, 75, 95))), to_percent([values.mean()])[0], dots)

    boxes = [[build_box(table[:, region]) for table in tables] for region in range(region_count)]
    return BoxPlot(list(zip(ticks, to_percent(ticks), strict=True)), boxes)
