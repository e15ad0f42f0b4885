"""The `demo` command: a short study of the full-size network on synthetic phantoms, and an image of the result."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnunet_mambaformer.brats.editions import CHANNELS, STORED_NUMBERING
from nnunet_mambaformer.datasets.phantoms import write_phantom_dataset
from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.imaging.image_io import read_image, read_labels
from nnunet_mambaformer.imaging.overlay import LABEL_COLOURS, find_largest_slice, get_axial_view, render_overlay
from nnunet_mambaformer.study.run import run
from nnunet_mambaformer.study.study_directory import StudyDirectory
from nnunet_mambaformer.utils.filesystem import archive_paths, atomic_path, create_staging_directory

PHANTOM_OPTIONS: dict[str, Any] = {"case_count": 12, "size": 64, "unlabelled_count": 2}
RUN_OPTIONS: dict[str, Any] = {"folds": 0, "epochs": 4, "steps": 50, "patch": 48, "settings": {"validation_steps": 2}}
PANEL_SIZE, CAPTION_HEIGHT = 224, 30
ROW_COUNT = 2


def demo(output: str | os.PathLike[str] = "mambaformer-demo", device: str | None = None) -> Path:
    """Generate phantoms in `output`, run a study on them, and return the path of an image of its predictions."""
    output_directory = Path(output).expanduser().resolve()
    phantom_directory, image_path = output_directory / "phantoms", output_directory / "demo.png"
    study = StudyDirectory(output_directory / "study")
    if image_path.exists() and not study.state_path.exists():
        raise InputError(f"{image_path} exists, but the demo's study does not. Move it, or choose another -o.")
    if not phantom_directory.exists():
        with create_staging_directory(output_directory) as staging_directory:
            write_phantom_dataset(staging_directory, **PHANTOM_OPTIONS)
            staging_directory.rename(phantom_directory)
    result = run(phantom_directory, study.path, device=device, **RUN_OPTIONS)

    prediction_paths = sorted(next(iter(result.results.values())).glob("fold_0/validation/*.nii.gz"))
    buffer = io.BytesIO()
    _render_comparison(study.raw_directory, prediction_paths[:ROW_COUNT]).save(buffer, "PNG", optimize=True)
    if image_path.exists() and image_path.read_bytes() != buffer.getvalue():
        archive_paths([image_path], output_directory, study.archive_root)
    with atomic_path(image_path) as partial_path:
        partial_path.write_bytes(buffer.getvalue())
    return image_path


def _render_comparison(raw_directory: Path, prediction_paths: list[Path]) -> Image.Image:
    """Render one row per validation case: T1ce, FLAIR, the reference and the prediction."""
    image = Image.new("RGB", (4 * PANEL_SIZE, len(prediction_paths) * PANEL_SIZE + 2 * CAPTION_HEIGHT))
    for row, prediction_path in enumerate(prediction_paths):
        case = prediction_path.name.removesuffix(".nii.gz")
        labels, grid = read_labels(raw_directory / "labelsTr" / prediction_path.name)
        paths = (raw_directory / "imagesTr" / f"{case}_{CHANNELS.index(name):04d}.nii.gz" for name in ("T1ce", "FLAIR"))
        volumes = [*(read_image(path)[0] for path in paths), labels, read_labels(prediction_path)[0]]
        views = [get_axial_view(volume.T, grid.affine)[0] for volume in volumes]
        t1ce, flair, reference, prediction = (view[find_largest_slice(views[2])] for view in views)
        no_labels = np.zeros_like(reference)
        for column, panel in enumerate(
            [(t1ce, no_labels), (flair, no_labels), (flair, reference), (flair, prediction)]
        ):
            position = column * PANEL_SIZE, CAPTION_HEIGHT + row * PANEL_SIZE
            image.paste(render_overlay(*panel, (1.0, 1.0), PANEL_SIZE), position)

    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    for column, title in enumerate(["T1ce (synthetic)", "FLAIR (synthetic)", "Reference", "MambaFormer3D"]):
        draw.text(((column + 0.5) * PANEL_SIZE, CAPTION_HEIGHT * 0.6), title, "white", font, anchor="mm")
    numbering = STORED_NUMBERING
    legend = {"necrotic core": numbering.ncr, "oedema": numbering.ed, "enhancing tumour": numbering.et}
    for index, (name, label) in enumerate(legend.items()):
        centre = PANEL_SIZE * (2.35 + 0.6 * index), image.height - CAPTION_HEIGHT * 0.6
        draw.text(centre, name, LABEL_COLOURS[label], font, anchor="mm")
    return image
