from itertools import permutations, product

import numpy as np
import pytest
from nibabel import Nifti1Header, affines, eulerangles, orientations
from PIL import ImageDraw

from nnunet_mambaformer.imaging.geometry import Grid, find_bounding_box
from nnunet_mambaformer.imaging.overlay import PANEL_SIZE, get_axial_view, render_planes

CLASSES = {1: ("lesion", (255, 0, 0)), 2: ("rim", (0, 0, 255))}
RAS_DIRECTIONS = {
    letter: sign * np.eye(3)[axis]
    for axis, pair in enumerate(("RL", "AP", "SI"))
    for sign, letter in zip((1, -1), pair, strict=True)
}


@pytest.mark.parametrize("axes", list(permutations(range(3))))
def test_axial_view_does_not_depend_on_the_stored_orientation(axes):
    ras, affine = np.arange(24).reshape(2, 3, 4), np.diag([1.0, 2, 5, 1])
    transform = np.column_stack((axes, (1, -1, -1)))
    stored = orientations.apply_orientation(ras, transform), affine @ orientations.inv_ornt_aff(transform, ras.shape)
    view, pixel_mm = get_axial_view(*stored)
    assert view[0, 0, 0] == ras[-1, -1, 0]  # The inferior slice, with right anterior at the top left.
    np.testing.assert_array_equal(view, ras[::-1, ::-1].T)
    assert pixel_mm == (2, 1)


@pytest.fixture
def drawn_texts(monkeypatch):
    """The text and position of everything that is written into a picture."""
    texts, draw_text = [], ImageDraw.ImageDraw.text

    def record_text(self, position, text, *arguments, **options):
        texts.append((text, np.array(position)))
        draw_text(self, position, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    return texts


def create_head(matrix, lesion_centre_mm):
    """Return a ball of radius 60 mm around the origin, a lesion of radius 12 mm at RAS coordinates, and their grid."""
    shape = np.ceil(150 / np.linalg.norm(matrix, axis=0)).astype(int)
    affine = affines.from_matvec(matrix, -matrix @ (shape - 1) / 2)
    points = affines.apply_affine(affine, np.stack(np.indices(shape[::-1])[::-1], axis=-1))
    labels = (np.linalg.norm(points - lesion_centre_mm, axis=-1) < 12).astype(np.uint8)
    return 100.0 * (np.linalg.norm(points, axis=-1) < 60), labels, Grid(labels.shape, affine)


def find_lesion_pixels(picture, column):
    """Return (x, y) of the red pixels in a panel of the first row."""
    pixels = np.asarray(picture).astype(int)[:PANEL_SIZE]
    points = np.argwhere(pixels[..., 0] > pixels[..., 2] + 20)[:, ::-1]
    return points[points[:, 0] // PANEL_SIZE == column]


@pytest.mark.parametrize("axes", list(permutations(range(3))))
def test_each_mark_is_on_the_side_that_the_affine_gives(axes, drawn_texts):
    rng = np.random.default_rng(axes)
    for flips in product((1, -1), repeat=3):  # With `axes`, all 48 orientations. Each is also tilted.
        matrix = eulerangles.euler2mat(*rng.uniform(-0.2, 0.2, 3)) @ np.eye(3)[:, axes] * flips * (4, 5, 6)
        centre_mm = 25 * rng.choice((1, -1), 3)
        scan, labels, grid = create_head(matrix, centre_mm)
        drawn_texts.clear()
        picture = render_planes({"T1ce": scan}, labels, grid, CLASSES)
        marks = [(text, position) for text, position in drawn_texts if text in RAS_DIRECTIONS]
        assert "".join(text for text, _ in marks) == "RLAP" + "RLSI" + "APSI"
        for text, position in marks:
            column = position[0] // PANEL_SIZE
            panel_centre = np.array([column + 0.5, 0.5]) * PANEL_SIZE
            offset = find_lesion_pixels(picture, column).mean(axis=0) - panel_centre
            assert np.sign(offset @ (position - panel_centre)) == np.sign(RAS_DIRECTIONS[text] @ centre_mm)
        assert marks[0][1][0] < marks[1][1][0]  # Radiological convention.


def test_a_ball_is_round_and_equally_large_in_every_plane_despite_thick_slices():
    scan, labels, grid = create_head(np.diag([1.0, 2, 4]), (20, 0, 0))
    scan[0, 0, 1] = np.nan
    picture = render_planes({"T1ce": scan}, labels, grid, CLASSES)
    diameters = [np.ptp(find_lesion_pixels(picture, column), axis=0) for column in range(3)]
    np.testing.assert_allclose(diameters, np.mean(diameters), rtol=0.12)


def test_the_planes_of_a_scan_share_one_intensity_window():
    scan, labels = np.zeros((21, 21, 21)), np.zeros((21, 21, 21), np.uint8)
    scan[1:-1, 1:-1, 1:-1], scan[1:-1, 1:-1, 1:4] = 100, 400  # The central sagittal slice has no bright voxel.
    pixels = np.asarray(render_planes({"T1ce": scan}, labels, Grid(scan.shape, np.eye(4)), CLASSES))
    assert pixels[PANEL_SIZE // 2, PANEL_SIZE // 2 :: PANEL_SIZE, 0].tolist() == [255 * 100 // 400] * 3


def test_a_file_without_an_orientation_gets_no_direction_marks(drawn_texts):
    scan, labels, grid = create_head(np.eye(3) * 6, (0, 0, 0))
    render_planes({"T1ce": scan}, labels, Grid(grid.shape, grid.affine, Nifti1Header()), CLASSES)
    assert [text for text, _ in drawn_texts if len(text) == 1] == ["?"] * 12


def test_the_legend_names_every_class_inside_the_picture_even_without_labels(drawn_texts):
    classes = {value: (f"structure {value}", (255, 0, 0)) for value in range(1, 40)}
    grid = Grid((1, 9, 7), np.eye(4))
    picture = render_planes({"CT": np.ones(grid.shape)}, np.zeros(grid.shape, np.uint8), grid, classes)
    positions = dict(drawn_texts)
    assert all((positions[name] < np.subtract(picture.size, (80, 7))).all() for name, _ in classes.values())


def test_the_bounding_box_matches_the_coordinates_of_the_voxels():
    rng = np.random.default_rng(0)
    for _ in range(20):
        volume = np.zeros((6, 7, 8), np.uint8)
        points = rng.integers(0, volume.shape, (3, 3))
        assert find_bounding_box(volume) is None
        volume[tuple(points.T)] = 2
        assert find_bounding_box(volume) == tuple(map(slice, points.min(axis=0), points.max(axis=0) + 1))
