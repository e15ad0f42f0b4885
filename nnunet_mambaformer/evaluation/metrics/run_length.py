"""Run-length encoded masks, so that the cost of an operation scales with the mask's surface and not with the grid.

A mask is an int64 array (runs, 2) of starts and stops: sorted, half-open ranges of flat indices that neither overlap
nor touch. The grid is padded, so each neighbour is at a fixed flat offset that never wraps into another row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numba import njit

from nnunet_mambaformer.utils.numba_cache import compile_cached

# The largest `Rules.dilation_count`, plus one voxel for the neighbours of the dilated mask.
PADDING = 4


@dataclass(frozen=True)
class PaddedGrid:
    """The unpadded shape of a volume and its spacing in mm. Runs extend along the last axis."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(size + 2 * PADDING for size in self.shape)

    def compute_flat_offsets(self, displacements: Iterable[Sequence[int]]) -> np.ndarray:
        """Convert (plane, row, column) displacements to offsets of the flat index."""
        _, row_count, column_count = self.padded_shape
        return np.array([(plane * row_count + row) * column_count + column for plane, row, column in displacements])


class RunLengthLabelMap:
    """A 3D label map, encoded once so that extracting a mask needs no further pass over the grid."""

    def __init__(self, labels: np.ndarray) -> None:
        self._runs, self._run_labels = _encode_runs(np.ascontiguousarray(labels))

    def extract_mask(self, label_values: Iterable[int]) -> np.ndarray:
        runs = self._runs[np.isin(self._run_labels, list(label_values))]
        return _merge_ranges(runs[:, 0], runs[:, 1])

    def count_overlaps(self, other: "RunLengthLabelMap", labels: list[int], other_labels: list[int]) -> np.ndarray:
        """Return the confusion matrix (labels, other_labels) in voxels."""
        i, j, lengths = intersect_runs(self._runs, other._runs)
        rows, columns = np.equal.outer(labels, self._run_labels[i]), np.equal.outer(other_labels, other._run_labels[j])
        return (rows * lengths) @ columns.T


def count_voxels(mask: np.ndarray) -> int:
    return int((mask[:, 1] - mask[:, 0]).sum())


def count_voxels_by_id(mask: np.ndarray, run_ids: np.ndarray) -> np.ndarray:
    """Return the number of voxels for each ID from 0 to `run_ids.max()`."""
    return np.bincount(run_ids, mask[:, 1] - mask[:, 0])


def count_intersection(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of voxels that are in both masks."""
    return int(intersect_runs(first, second)[2].sum())


def dilate_mask(mask: np.ndarray, grid: PaddedGrid) -> np.ndarray:
    """Dilate `mask` once with the 18-connected structuring element."""
    neighbour_rows = list(product((-1, 0, 1), (-1, 0, 1), (0,)))
    offsets = grid.compute_flat_offsets(neighbour_rows)[:, None]
    # The element excludes the cube's corners, so runs are not extended in the four diagonal rows.
    extension = np.array([[0 if plane and row else 1] for plane, row, _ in neighbour_rows])
    starts, stops = mask[:, 0] + offsets - extension, mask[:, 1] + offsets + extension
    return _merge_ranges(np.sort(starts, axis=None), np.sort(stops, axis=None))


def label_components(mask: np.ndarray, grid: PaddedGrid) -> np.ndarray:
    """Return the zero-based ID of each run's 26-connected component."""
    return _label_components(mask, grid.compute_flat_offsets([(0, 1, 0), (1, -1, 0), (1, 0, 0), (1, 1, 0)]))


def intersect_runs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two indices and the overlap length of each overlapping pair of runs."""
    i, j = find_overlapping_runs(first, second)
    return i, j, np.minimum(first[i, 1], second[j, 1]) - np.maximum(first[i, 0], second[j, 0])


def _merge_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the union of ranges as a mask. `starts` and `stops` must each be sorted."""
    is_gap = np.ones(len(starts) + 1, bool)
    is_gap[1:-1] = starts[1:] > stops[:-1]
    return np.stack((starts[is_gap[:-1]], stops[is_gap[1:]]), axis=1)


@compile_cached(njit, nogil=True)
def _encode_runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the runs of equal non-zero labels, and the label of each run."""
    plane_count, row_count, column_count = labels.shape
    # The counting pass vectorises, so empty rows are skipped at memory bandwidth.
    runs_per_row = np.empty((plane_count, row_count), np.int32)
    for plane in range(plane_count):
        for row in range(row_count):
            line = labels[plane, row]
            start_count = np.int32(line[0] != 0)
            for column in range(column_count - 1):
                start_count = np.int32(start_count + ((line[column + 1] != line[column]) & (line[column + 1] != 0)))
            runs_per_row[plane, row] = start_count

    runs = np.empty((runs_per_row.sum(), 2), np.int64)
    run_labels = np.empty(len(runs), labels.dtype)
    run = 0
    for plane in range(plane_count):
        for row in range(row_count):
            line = labels[plane, row]
            padded_row = (plane + PADDING) * (row_count + 2 * PADDING) + row + PADDING
            row_offset = padded_row * (column_count + 2 * PADDING) + PADDING
            column = 0
            for _ in range(runs_per_row[plane, row]):
                while line[column] == 0:
                    column += 1
                runs[run, 0] = row_offset + column
                run_labels[run] = line[column]
                while column < column_count and line[column] == run_labels[run]:
                    column += 1
                runs[run, 1] = row_offset + column
                run += 1
    return runs, run_labels


@compile_cached(njit, nogil=True)
def find_overlapping_runs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `first` and into `second` of each pair of runs that share a voxel, in ascending order."""
    pairs = np.empty((2, len(first) + len(second)), np.int64)
    i = j = pair_count = 0
    while i < len(first) and j < len(second):
        pairs[0, pair_count], pairs[1, pair_count] = i, j
        pair_count += first[i, 0] < second[j, 1] and second[j, 0] < first[i, 1]
        advance_first = first[i, 1] < second[j, 1]
        i += advance_first
        j += not advance_first
    return pairs[0, :pair_count], pairs[1, :pair_count]


@compile_cached(njit, nogil=True)
def _label_components(mask: np.ndarray, row_offsets: np.ndarray) -> np.ndarray:
    """Run union-find over the runs that are adjacent at `row_offsets`, with the invariant `parent[run] <= run`."""
    parent = np.arange(len(mask))
    for offset in row_offsets:
        first_neighbour = 0
        for run in range(len(mask)):
            while first_neighbour < len(mask) and mask[first_neighbour, 1] < mask[run, 0] + offset:
                first_neighbour += 1
            neighbour = first_neighbour
            while neighbour < len(mask) and mask[neighbour, 0] <= mask[run, 1] + offset:
                a, b = run, neighbour
                while parent[a] != parent[b]:
                    if parent[a] < parent[b]:
                        a, b = b, a
                    previous_parent = parent[a]
                    parent[a] = parent[b]
                    a = previous_parent
                neighbour += 1

    component_count = 0
    for run in range(len(mask)):
        if parent[run] == run:
            parent[run] = component_count
            component_count += 1
        else:
            parent[run] = parent[parent[run]]
    return parent


@compile_cached(njit, nogil=True)
def find_boundary(mask: np.ndarray, offsets: np.ndarray, is_boundary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted flat indices whose neighbourhood code satisfies `is_boundary[code]`, and their codes.

    Bit `k` of the code at `index` is set if `index + offsets[k]` is in `mask`. The code changes only where a shifted
    run starts or stops, so the sweep visits only those edges.
    """
    sentinel = np.iinfo(np.int64).max // 2
    edges = np.full(mask.size + 1, 2 * sentinel - np.abs(offsets).max())
    edges[:-1] = mask.reshape(-1)
    cursors = np.zeros(len(offsets), np.int64)
    next_edges = edges[0] - offsets
    segments = np.empty((mask.size * len(offsets) + 1, 3), np.int64)  # (start, stop, code)
    segment_count = index_count = code = 0
    start = next_edges.min()
    while start < sentinel:
        stop = 2 * sentinel
        for k in range(len(offsets)):
            is_edge = 1 if next_edges[k] == start else 0
            code ^= is_edge << k
            cursors[k] += is_edge
            next_edges[k] = edges[cursors[k]] - offsets[k]
            stop = min(stop, next_edges[k])
        if is_boundary[code]:
            segments[segment_count, 0], segments[segment_count, 1], segments[segment_count, 2] = start, stop, code
            segment_count += 1
            index_count += stop - start
        start = stop

    indices, codes = np.empty(index_count, np.int64), np.empty(index_count, np.uint8)
    position = 0
    for segment in range(segment_count):
        for index in range(segments[segment, 0], segments[segment, 1]):
            indices[position], codes[position] = index, segments[segment, 2]
            position += 1
    return indices, codes
