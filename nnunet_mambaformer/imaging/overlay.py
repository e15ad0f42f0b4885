"""Render labels over slices in radiological convention: the patient's right is on the left."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont

from nnunet_mambaformer.imaging.geometry import Grid, find_bounding_box
from nnunet_mambaformer.imaging.image_io import find_label_values

Colour = tuple[int, int, int]

# Okabe and Ito's palette, which is distinguishable with red-green colour blindness.
PALETTE: tuple[Colour, ...] = (
    (213, 94, 0),
    (86, 180, 233),
    (240, 228, 66),
    (0, 158, 115),
    (204, 121, 167),
    (0, 114, 178),
    (230, 159, 0),
)
LABEL_COLOURS: Mapping[int, Colour] = dict(zip(range(1, 256), cycle(PALETTE)))
OPACITY = 0.5
PANEL_SIZE = 300
# The anatomical direction at the left, right, top and bottom edge of each plane.
PLANES = {"axial": "RLAP", "coronal": "RLSI", "sagittal": "APSI"}

_PLANE_OPACITY = 0.2  # Low enough that enhancement is visible under its label.
_MARGIN, _FONT_SIZE, _LATTICE_SIZE = 22, 14, 48
_MARK_POSITIONS = (
    (_MARGIN // 2, PANEL_SIZE // 2),
    (PANEL_SIZE - _MARGIN // 2, PANEL_SIZE // 2),
    (PANEL_SIZE // 2, _MARGIN // 2),
    (PANEL_SIZE // 2, PANEL_SIZE - _MARGIN // 2),
)


def get_axial_view(volume: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    """Return a view of `volume` indexed (slice, row, column), and a pixel's height and width in mm.

    Args:
        volume: Voxels in any stored orientation.
        affine: The 4 × 4 map from the indices of `volume` to RAS coordinates, as nibabel gives it.
    """
    view, (_, height, width) = _get_spl_view(volume, affine)
    return view, (float(height), float(width))


def find_largest_slice(labels: np.ndarray) -> int:
    """Return the index of the slice with the most labelled voxels, or the middle index if there are none."""
    counts = np.count_nonzero(labels, axis=(1, 2))
    return int(counts.argmax()) if counts.any() else len(counts) // 2


def render_overlay(
    scan: np.ndarray | None,
    labels: np.ndarray,
    pixel_size_mm: tuple[float, float],
    size: int = 480,
    colours: Mapping[int, Colour] = LABEL_COLOURS,
    opacity: float = OPACITY,
    window: tuple[float, float] | None = None,
) -> Image.Image:
    """Render a slice of `labels` over a slice of `scan`, or over black. The longer edge has `size` pixels.

    `window` has the intensities that become black and white. By default it is computed from the slice.
    """
    extent = np.multiply(labels.shape, pixel_size_mm)
    height, width = (max(1, round(length)) for length in extent * size / extent.max())
    grey = np.zeros(labels.shape, np.uint8) if scan is None else _apply_window(scan, window or _compute_window(scan))
    image = Image.fromarray(grey).resize((width, height), Image.Resampling.BICUBIC).convert("RGB")
    resized_labels = np.asarray(
        Image.fromarray(labels.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    )

    # Outlines are opaque, so that a small lesion is visible on any background.
    padded = np.pad(resized_labels, 1, mode="edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    outline = np.any([resized_labels != neighbour for neighbour in neighbours], axis=0)
    alpha = np.where(outline | (scan is None), np.uint8(255), np.uint8(255 * opacity))
    for label in find_label_values(labels) & colours.keys():
        image.paste(colours[label], mask=Image.fromarray(alpha * (resized_labels == label)))
    return image


def render_planes(
    scans: Mapping[str, np.ndarray], labels: np.ndarray, grid: Grid, classes: Mapping[int, tuple[str, Colour]]
) -> Image.Image:
    """Render one row of axial, coronal and sagittal panels per scan, all at one scale, above a legend.

    Each panel shows the slice with the most labelled voxels, cropped to the scans' foreground.

    Args:
        scans: (z, y, x) arrays by the name to display.
        labels: The label map, on the same grid.
        grid: That grid. If its file states no orientation, the direction marks are "?".
        classes: The name and colour of each label value.
    """
    labels, voxel_size_mm = _get_spl_view(labels.T, grid.affine)
    volumes = {name: _get_spl_view(scan.T, grid.affine)[0] for name, scan in scans.items()}
    label_box = find_bounding_box(labels)
    windows = {name: _compute_window(volume[_get_lattice(volume.shape)]) for name, volume in volumes.items()}
    box = _find_field_of_view(list(volumes.values()), label_box)
    extent_mm = np.array([part.stop - part.start for part in box]) * voxel_size_mm
    pixels_per_mm = (PANEL_SIZE - 2 * _MARGIN) / extent_mm.max()
    colours = {value: colour for value, (_, colour) in classes.items()}
    font = ImageFont.load_default(_FONT_SIZE)
    legend = _lay_out_legend([classes[value] for value in sorted(classes)], font)
    legend_top = len(volumes) * PANEL_SIZE + _FONT_SIZE
    picture = Image.new("RGB", (len(PLANES) * PANEL_SIZE, legend_top + legend[-1][1] + _FONT_SIZE))
    draw = ImageDraw.Draw(picture)
    for axis, (plane, marks) in enumerate(PLANES.items()):
        index = (box[axis].start + box[axis].stop) // 2
        if label_box:
            index = label_box[axis].start + find_largest_slice(np.moveaxis(labels[label_box], axis, 0))
        selection = tuple(index if other == axis else part for other, part in enumerate(box))
        # Superior is the end of the first axis, and belongs at the top.
        row_step = 1 if axis == 0 else -1
        height_mm, width_mm = np.delete(voxel_size_mm, axis)
        size = max(round(np.delete(extent_mm, axis).max() * pixels_per_mm), 1)
        for row, (name, volume) in enumerate(volumes.items()):
            scan_slice, label_slice = volume[selection][::row_step], labels[selection][::row_step]
            panel = render_overlay(
                scan_slice, label_slice, (height_mm, width_mm), size, colours, _PLANE_OPACITY, windows[name]
            )
            left, top = axis * PANEL_SIZE, row * PANEL_SIZE
            picture.paste(panel, (left + (PANEL_SIZE - panel.width) // 2, top + (PANEL_SIZE - panel.height) // 2))
            # Without the frame, a mark could be read as that of the neighbouring panel.
            draw.rectangle((left - 1, top - 1, left + PANEL_SIZE, top + PANEL_SIZE), outline="#606060", width=2)
            draw.text((left + 5, top + 3), f"{name} {plane}", "#b4b4b4", font)
            for mark, (x, y) in zip(marks if _has_orientation(grid) else "????", _MARK_POSITIONS, strict=True):
                draw.text((left + x, top + y), mark, "white", font, anchor="mm")
    for x, y, name, colour in legend:
        draw.rectangle((x, legend_top + y - 6, x + 12, legend_top + y + 6), colour)
        draw.text((x + 18, legend_top + y), name, "white", font, anchor="lm")
    return picture


def _get_spl_view(volume: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a view whose indices increase towards superior, posterior and left, and its voxel size in mm."""
    transform = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt("SPL"))
    voxel_size_mm = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(transform[:, 0])]
    return orientations.apply_orientation(volume, transform), voxel_size_mm


def _has_orientation(grid: Grid) -> bool:
    return grid.header is None or grid.header["qform_code"] > 0 or grid.header["sform_code"] > 0


def _get_lattice(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(None, None, max(size // _LATTICE_SIZE, 1)) for size in shape)


def _find_field_of_view(volumes: Sequence[np.ndarray], label_box: tuple[slice, ...] | None) -> tuple[slice, ...]:
    """Return the box of the labels and of the voxels that differ from the corner. Only a lattice of those is read."""
    lattice = _get_lattice(volumes[0].shape)
    foreground = np.any([volume[lattice] != volume[0, 0, 0] for volume in volumes], axis=0)
    box = []
    for axis, part in enumerate(find_bounding_box(foreground) or [slice(0, size) for size in foreground.shape]):
        start, stop = (part.start - 1) * lattice[axis].step, part.stop * lattice[axis].step + 1
        if label_box:
            start, stop = min(start, label_box[axis].start), max(stop, label_box[axis].stop)
        box.append(slice(max(start, 0), min(stop, volumes[0].shape[axis])))
    return tuple(box)


def _lay_out_legend(
    entries: Sequence[tuple[str, Colour]], font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> list[tuple[int, int, str, Colour]]:
    """Return each entry with its x and y offset, in as many lines as the picture's width requires."""
    legend, x, y = [], _MARGIN, 0
    for name, colour in entries:
        name = " ".join(name.split())
        width = round(font.getlength(name)) + 40
        if x > _MARGIN and x + width > len(PLANES) * PANEL_SIZE:
            x, y = _MARGIN, y + _FONT_SIZE + 6
        legend.append((x, y, name, colour))
        x += width
    return legend


def _compute_window(scan: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the 99.5th foreground percentile, so that outliers do not darken the rest."""
    scan = _to_finite_float32(scan)
    minimum = float(scan.min())
    tissue = scan[scan > minimum]
    return minimum, float(np.percentile(tissue, 99.5)) if tissue.size else np.inf


def _apply_window(scan: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    return np.interp(_to_finite_float32(scan), window, (0, 255)).astype(np.uint8)


def _to_finite_float32(scan: np.ndarray) -> np.ndarray:
    return np.nan_to_num(scan.astype(np.float32), nan=0, posinf=0, neginf=0)
