"""The two surface definitions of HD95: border voxels (rules 2020) and area-weighted surface elements (rules 2023)."""

from functools import cache, lru_cache
from itertools import product

import numpy as np

from nnunet_mambaformer.evaluation.metrics.run_length import PaddedGrid, find_boundary

Corner = tuple[int, ...]

CORNERS: tuple[Corner, ...] = tuple(product((0, 1), repeat=3))
CENTRE_AND_FACES = ((0, 0, 0), (-1, 0, 0), (1, 0, 0), (0, -1, 0), (0, 1, 0), (0, 0, -1), (0, 0, 1))
_CODES = np.arange(256)


def find_border_voxels(mask: np.ndarray, grid: PaddedGrid) -> np.ndarray:
    """Return the flat indices of `mask` minus its 6-neighbour erosion."""
    is_inside, is_interior = _CODES % 2 == 1, 2 ** len(CENTRE_AND_FACES) - 1 == _CODES
    return find_boundary(mask, grid.compute_flat_offsets(CENTRE_AND_FACES), is_inside & ~is_interior)[0]


def find_surface_elements(mask: np.ndarray, grid: PaddedGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the 2×2×2 cells that the surface of `mask` crosses, and its area in each, in mm²."""
    areas = compute_element_areas(grid.spacing)
    indices, codes = find_boundary(mask, grid.compute_flat_offsets(CORNERS), areas > 0)
    return indices, areas[codes]


@lru_cache(maxsize=16)
def compute_element_areas(spacing: tuple[float, ...]) -> np.ndarray:
    """Return the marching-cubes surface area for each cell code. Bit `k` is set if `CORNERS[k]` is in the mask."""
    codes, normals = _build_triangle_table()
    # Each component of an area vector scales with the spacing of the other two axes.
    return np.bincount(codes, np.linalg.norm(normals * np.prod(spacing) / spacing, axis=1), minlength=256)


@cache
def _build_triangle_table() -> tuple[np.ndarray, np.ndarray]:
    """Return the cell code of each triangle, and its normal in the unit cube, scaled to the triangle's area.

    As in Lorensen and Cline's marching cubes, the surface separates the minority class of corners (inside or
    outside), with one polygon per edge-connected group of them.
    """
    codes, normals = [], []
    for code in range(1, 255):
        inside = {corner for bit, corner in enumerate(CORNERS) if code >> bit & 1}
        minority = inside if len(inside) <= 4 else set(CORNERS) - inside
        while minority:
            group = [minority.pop()]
            for corner in group:
                group += minority & _get_adjacent_corners(corner)
                minority -= _get_adjacent_corners(corner)
            triangles = _compute_polygon_normals(frozenset(group))
            codes += [code] * len(triangles)
            normals += triangles
    return np.array(codes), np.array(normals)


def _get_adjacent_corners(corner: Corner) -> set[Corner]:
    return {(*corner[:axis], 1 - corner[axis], *corner[axis + 1 :]) for axis in range(3)}


@cache
def _compute_polygon_normals(group: frozenset[Corner]) -> list[np.ndarray]:
    """Return the triangle normals of the polygon through the midpoints of the edges that leave `group`."""
    midpoints = [np.add(corner, other) / 2 for corner in group for other in _get_adjacent_corners(corner) - group]
    polygon = [midpoints.pop()]
    while midpoints:
        # Consecutive vertices of the polygon share a face of the cube.
        on_same_face = [((midpoint == polygon[-1]) & (midpoint != 0.5)).any() for midpoint in midpoints]
        polygon.append(midpoints.pop(on_same_face.index(True)))
    return _triangulate_polygon(polygon)


def _triangulate_polygon(polygon: list[np.ndarray]) -> list[np.ndarray]:
    """Return the normals of the triangulation with the largest area, which the challenge uses if it is not planar."""
    triangulations = (
        [
            *_triangulate_polygon(polygon[: apex + 1]),
            np.cross(polygon[apex] - polygon[0], polygon[-1] - polygon[0]) / 2,
            *_triangulate_polygon(polygon[apex:]),
        ]
        for apex in range(1, len(polygon) - 1)
    )
    return max(triangulations, key=lambda normals: np.linalg.norm(normals, axis=1).sum(), default=[])
