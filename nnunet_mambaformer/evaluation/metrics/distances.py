"""Exact distances from each point of one surface to the nearest point of another.

This is the separable Euclidean distance transform (Maurer, Qi and Raghavan, 2003), evaluated one grid column at a
time and only at the query points, so it allocates no array of the grid's size.
"""

import numpy as np
from numba import njit

from nnunet_mambaformer.evaluation.metrics.run_length import PaddedGrid
from nnunet_mambaformer.utils.numba_cache import compile_cached

# The first pass skips targets farther than this from the points' bounding box, such as isolated false positives.
SEARCH_RADIUS_MM = 12.0
# Unsigned indices avoid Numba's negative-index check in the inner loops.
ONE = np.uint64(1)


class PointSet:
    """The (plane, row, column) coordinates of a non-empty, sorted array of flat indices into a padded grid."""

    def __init__(self, indices: np.ndarray, grid: PaddedGrid) -> None:
        self.coordinates, self.box = _unravel_indices(indices, *grid.padded_shape[1:])
        self.spacing = np.array(grid.spacing, np.float64)

    def compute_distances(self, targets: "PointSet") -> np.ndarray:
        """Return each point's distance to the nearest of `targets`, in mm."""
        radius = np.ceil(SEARCH_RADIUS_MM / self.spacing).astype(np.int64)
        box = np.stack(
            (np.maximum(self.box[0] - radius, targets.box[0]), np.minimum(self.box[1] + radius, targets.box[1]))
        )
        distances = _compute_nearest_distances(self.coordinates, targets.coordinates, self.spacing, box)
        if not np.array_equal(box, targets.box) and (is_far := distances > SEARCH_RADIUS_MM).any():
            distances[is_far] = _compute_nearest_distances(
                self.coordinates[is_far], targets.coordinates, self.spacing, targets.box
            )
        return distances


@compile_cached(njit, nogil=True)
def _unravel_indices(indices: np.ndarray, row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates (points, 3) and their inclusive bounding box (2, 3)."""
    coordinates = np.empty((len(indices), 3), np.int32)
    box = np.empty((2, 3), np.int64)
    box[0], box[1] = 2**31, 0
    plane = row = row_offset = 0
    for point in range(len(indices)):
        if indices[point] - row_offset >= column_count:
            plane, row = divmod(indices[point] // column_count, row_count)
            row_offset = (plane * row_count + row) * column_count
        for axis, value in enumerate((plane, row, indices[point] - row_offset)):
            coordinates[point, axis] = value
            box[0, axis], box[1, axis] = min(box[0, axis], value), max(box[1, axis], value)
    return coordinates, box


@compile_cached(njit, nogil=True)
def _compute_nearest_distances(
    points: np.ndarray, targets: np.ndarray, spacing: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """Return the distances to the nearest target inside `box`. Both arrays are sorted by plane, row and column."""
    target_x, cursors, line_y, first_lines, plane_z = _group_into_lines(targets, spacing, box)
    sorted_points, column_starts = _sort_by_column(points)
    row_count = points[:, 1].max() + 1
    is_queried, slots, slot_y = np.zeros(row_count, np.bool_), np.empty(row_count, np.uint64), np.empty(row_count)
    line_distances = np.empty(len(line_y))
    # Pad the planes to a multiple of the vector width: a scalar remainder would dominate the innermost loop.
    plane_distances = np.full((row_count, -(-len(plane_z) // 32) * 32), np.inf)
    padded_z = np.concatenate((plane_z, np.zeros(plane_distances.shape[1] - len(plane_z))))
    distances = np.empty(len(points))

    for column in range(len(column_starts) - 1):
        queries = sorted_points[column_starts[column] : column_starts[column + 1]]
        if not len(queries):
            continue
        for point in range(len(queries)):
            is_queried[queries[point, 1]] = True
        slot_count = 0
        for row in range(row_count):
            slots[row], slot_y[slot_count] = slot_count, row * spacing[1]
            slot_count += is_queried[row]
            is_queried[row] = False

        x = column * spacing[2]
        for line in range(len(line_y)):
            cursor = cursors[line]
            while target_x[cursor + ONE] - x < x - target_x[cursor]:
                cursor += ONE
            cursors[line], line_distances[line] = cursor, (target_x[cursor] - x) ** 2

        _compute_lower_envelopes(line_distances, line_y, first_lines, slot_y[:slot_count], plane_distances)

        for point in range(len(queries)):
            z, slot = queries[point, 0] * spacing[0], slots[queries[point, 1]]
            # Non-negative floats have the same order as their bit patterns, and an integer minimum vectorises.
            min_bits = np.float64(np.inf).view(np.int64)
            for plane in range(len(padded_z)):
                squared_distance = np.float64(plane_distances[slot, plane] + (padded_z[plane] - z) ** 2)
                min_bits = min(min_bits, squared_distance.view(np.int64))
            distances[queries[point, 2]] = np.sqrt(np.int64(min_bits).view(np.float64))
    return distances


@compile_cached(njit, nogil=True)
def _compute_lower_envelopes(
    line_distances: np.ndarray,
    line_y: np.ndarray,
    first_lines: np.ndarray,
    slot_y: np.ndarray,
    plane_distances: np.ndarray,
) -> None:
    """Fill `plane_distances` with each plane's minimum squared distance at each of `slot_y`.

    Each line is a parabola in y. Their lower envelope is the lower convex hull of the points (y, line_distances + y²),
    where `line_distances` is the squared distance along the line.
    """
    hull_y, hull_height = np.empty(len(line_y) + 1), np.empty(len(line_y) + 1)
    for plane in range(len(first_lines) - 1):
        top = np.uint64(0)
        for line in range(first_lines[plane], first_lines[plane + 1]):
            y = line_y[line]
            height = line_distances[line] + y * y
            while top > ONE and (hull_height[top] - hull_height[top - ONE]) * (y - hull_y[top]) >= (
                height - hull_height[top]
            ) * (hull_y[top] - hull_y[top - ONE]):
                top -= ONE
            top += ONE
            hull_y[top], hull_height[top] = y, height
        best = ONE
        for slot in range(len(slot_y)):
            y = slot_y[slot]
            while best < top and hull_height[best + ONE] - hull_height[best] < 2 * y * (
                hull_y[best + ONE] - hull_y[best]
            ):
                best += ONE
            plane_distances[slot, plane] = hull_height[best] - hull_y[best] ** 2 + (y - hull_y[best]) ** 2


@compile_cached(njit, nogil=True)
def _sort_by_column(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counting-sort by column. Return each point's (plane, row, original index) and each column's start offset."""
    starts = np.zeros(points[:, 2].max() + 2, np.int64)
    for point in range(len(points)):
        starts[points[point, 2]] += 1
    starts = np.cumsum(starts)
    sorted_points = np.empty((len(points), 3), np.uint32)
    for point in range(len(points)):
        starts[points[point, 2]] -= 1
        position = starts[points[point, 2]]
        sorted_points[position, 0], sorted_points[position, 1], sorted_points[position, 2] = (
            points[point, 0],
            points[point, 1],
            point,
        )
    return sorted_points, starts


@compile_cached(njit, nogil=True)
def _group_into_lines(targets: np.ndarray, spacing: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, ...]:
    """Group the targets inside `box` into lines, which share a plane and a row, and the lines into planes.

    Returns:
        The x of each target, with an infinite sentinel after each line; the first target index and the y of each line;
        the first line index of each plane, followed by the line count; the z of each plane.
    """
    target_x = np.empty(2 * len(targets))
    first_targets, line_y = np.empty(len(targets), np.uint64), np.empty(len(targets))
    first_lines, plane_z = np.empty(len(targets) + 1, np.uint64), np.empty(len(targets))
    target_count = line_count = plane_count = 0
    last_plane = last_row = -1
    for target in range(len(targets)):
        plane, row, column = targets[target, 0], targets[target, 1], targets[target, 2]
        if not (box[0, 0] <= plane <= box[1, 0] and box[0, 1] <= row <= box[1, 1] and box[0, 2] <= column <= box[1, 2]):
            continue
        if plane != last_plane:
            first_lines[plane_count], plane_z[plane_count] = line_count, plane * spacing[0]
            plane_count += 1
        if plane != last_plane or row != last_row:
            target_count += line_count > 0
            first_targets[line_count], line_y[line_count] = target_count, row * spacing[1]
            line_count += 1
        target_x[target_count], target_x[target_count + 1] = column * spacing[2], np.inf
        target_count += 1
        last_plane, last_row = plane, row
    first_lines[plane_count] = line_count
    return (
        target_x,
        first_targets[:line_count],
        line_y[:line_count],
        first_lines[: plane_count + 1],
        plane_z[:plane_count],
    )
