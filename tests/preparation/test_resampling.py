"""Resampling between grids, against SciPy and an analytic sphere."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunet_mambaformer.imaging.geometry import Grid, reorient_array
from nnunet_mambaformer.preparation.resampling import create_output_grid, quantize_grid, resample_labels, resample_mask
from tests.preparation.moved_cases import create_centred_affine


@pytest.mark.parametrize("seed", range(5))
def test_each_voxel_gets_the_label_with_the_largest_weight(seed):
    rng = np.random.default_rng(seed)
    labels = np.zeros((20, 18, 16), np.uint8)
    labels[3:9, 6:14, 8:13] = rng.choice([0, 1, 2, 4], (6, 8, 5))
    grid, output_grid = (
        Grid(shape, create_centred_affine(shape[::-1], Rotation.random(rng=rng).as_matrix() * rng.uniform(0.8, 2, 3)))
        for shape in (labels.shape, (30, 32, 34))
    )
    index_map = np.linalg.inv(grid.affine) @ output_grid.affine
    weights = [
        ndimage.affine_transform((labels == value).T * 1.0, index_map, output_shape=(34, 32, 30), order=1).T
        for value in range(5)
    ]
    np.testing.assert_array_equal(resample_labels(labels, grid, output_grid), np.argmax(weights, axis=0))


def test_a_sphere_in_thick_slices_gets_a_smooth_outline():
    def measure_radii(grid):
        indices = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)
        return np.linalg.norm(indices @ grid.affine[:3, :3].T + grid.affine[:3, 3], axis=-1)

    grid = Grid((15, 80, 80), from_matvec(np.diag([1, 1, 6]), [-40.0, -40, -44]))
    mask = measure_radii(grid) < 32
    output_grid = create_output_grid(mask, grid)
    expected = measure_radii(output_grid) < 32
    index_map = np.linalg.inv(grid.affine) @ output_grid.affine
    stepped = ndimage.affine_transform(mask.T * 1.0, index_map, output_shape=output_grid.shape[::-1], order=1).T >= 0.5
    assert np.count_nonzero(resample_mask(mask, grid, output_grid) != expected) < 0.8 * (stepped != expected).sum()


@pytest.mark.parametrize("seed", range(5))
def test_a_quantized_grid_depends_on_neither_precision_nor_axis_order(seed):
    rng, voxels = np.random.default_rng(seed), np.broadcast_to(0, (40, 256, 512))
    matrix = Rotation.random(rng=rng).as_matrix() * rng.uniform([0.4, 0.8, 3], [0.5, 1, 6])
    grid = Grid(voxels.shape, from_matvec(matrix, rng.uniform(-150, 150, 3)))
    quantized = quantize_grid(grid)
    corners = np.array(np.meshgrid([0, 511], [0, 255], [0, 39], [1])).reshape(4, -1)
    assert np.linalg.norm((quantized.affine - grid.affine) @ corners, axis=0).max() < 0.05
    other_voxels, other_grid = reorient_array(voxels, Grid(grid.shape, grid.affine.astype(np.float32)), "SRA")
    restored = reorient_array(other_voxels, quantize_grid(other_grid), grid.orientation)[1]
    np.testing.assert_allclose(restored.affine, quantized.affine, rtol=0, atol=1e-11)
