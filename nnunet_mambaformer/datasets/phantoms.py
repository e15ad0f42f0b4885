"""Generate synthetic BraTS cases: a skull-stripped brain with a tumour, in four MRI contrasts."""

from pathlib import Path

import numpy as np

from nnunet_mambaformer.brats.editions import STORED_NUMBERING, get_edition, relabel
from nnunet_mambaformer.imaging.geometry import Grid
from nnunet_mambaformer.imaging.image_io import write_image

# Mean intensity in T1, T1ce, T2 and FLAIR.
_MEAN_INTENSITIES = np.array(
    [
        [0, 0, 0, 0],  # background
        [330, 340, 950, 520],  # necrotic core
        [470, 480, 820, 900],  # oedema
        [480, 1150, 700, 760],  # enhancing tumour
        [650, 660, 400, 430],  # white matter
        [510, 540, 530, 520],  # grey matter
        [220, 230, 1100, 170],  # cerebrospinal fluid
    ],
    np.float32,
)
_WHITE_MATTER, _GREY_MATTER, _CSF = 4, 5, 6
_NOISE_STD = 35

_CASE_NAME_FORMATS = {
    "2018": "Brats18_DRAWN_{:03d}_1",
    "2019": "BraTS19_DRAWN_{:03d}_1",
    "2020": "BraTS20_Training_{:03d}",
    "2021": "BraTS2021_{:05d}",
    "2023": "BraTS-GLI-{:05d}-000",
    "2023-men": "BraTS-MEN-{:05d}-000",
    "2023-met": "BraTS-MET-{:05d}-000",
    "2024": "BraTS-GLI-{:05d}-100",
    "2024-ped": "BraTS-PED-{:05d}-000",
    "decathlon": "BRATS_{:03d}",
}


def write_phantom_dataset(
    directory: Path,
    case_count: int = 10,
    size: int | tuple[int, int, int] = 48,
    edition: str = "2019",
    unlabelled_count: int = 0,
    seed: int = 0,
) -> list[str]:
    """Write a download in the edition's layout and numbering, and return the case names, labelled cases first.

    Every fourth case is low-grade, and every eighth has no enhancing tumour. 2018 and 2019 get `HGG/` and `LGG/`.
    Unlabelled cases go into `validation/` (the Decathlon's into `imagesTs/`).

    Args:
        directory: The output directory.
        case_count: Number of labelled cases.
        size: The edge length or the shape (z, y, x), in voxels of 1 mm. Use 16 or more.
        edition: A key of `EDITIONS`.
        unlabelled_count: Number of additional cases without labels.
        seed: Together with its index, it determines each case.
    """
    numbering = get_edition(edition).numbering
    shape = (size, size, size) if isinstance(size, int) else size
    affine = np.diag([-1.0, -1.0, 1.0, 1.0])
    affine[1, 3] = shape[1] - 1
    grid = Grid(shape, affine)
    names = [_CASE_NAME_FORMATS[edition].format(index + 1) for index in range(case_count + unlabelled_count)]
    for index, name in enumerate(names):
        grade = "LGG" if index % 4 == 3 else "HGG"
        images, labels = generate_phantom(
            shape, np.random.default_rng([seed, index]), grade, has_enhancement=index % 8 != 7
        )
        is_labelled = index < case_count
        if edition == "decathlon":
            files = {directory / ("imagesTr" if is_labelled else "imagesTs") / name: images[[3, 0, 1, 2]]}
            label_file = directory / "labelsTr" / name
        else:
            case_directory = (
                directory / ("validation" if not is_labelled else grade if edition in ("2018", "2019") else "") / name
            )
            suffixes = "_t1 _t1ce _t2 _flair _seg" if numbering.et == 4 else "-t1n -t1c -t2w -t2f -seg"
            *image_files, label_file = (case_directory / f"{name}{suffix}" for suffix in suffixes.split())
            files = dict(zip(image_files, images, strict=True))
        if is_labelled:
            files[label_file] = relabel(labels, STORED_NUMBERING, numbering)
        for stem, array in files.items():
            stem.parent.mkdir(parents=True, exist_ok=True)
            write_image(stem.with_name(f"{stem.name}.nii.gz"), array, grid)
    return names


def generate_phantom(
    shape: tuple[int, int, int], rng: np.random.Generator, grade: str = "HGG", has_enhancement: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return int16 images (4, z, y, x) in the order of `CHANNELS`, and uint8 labels in the stored numbering."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij", sparse=True)

    def generate_smooth_noise(frequency: float) -> np.ndarray:
        """Return a smooth random field, mostly within ±1."""
        total = np.zeros(shape, np.float32)
        for _ in range(3):
            z, y, x = (np.sin(axis * rng.uniform(0.5, 1.5) * frequency + rng.uniform(0, 7)) for axis in axes)
            total += z * y * x
        return total

    def compute_distance(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        """Return the normalized distance from the centre of an ellipsoid, which is 1 on its surface."""
        return np.sqrt(sum(((axis - float(c)) / float(r)) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True)))

    head = compute_distance(
        (0, 0, 0), np.array([0.82, 0.9, 0.76]) * rng.uniform(0.94, 1.03, 3)
    ) + 0.02 * generate_smooth_noise(5)
    tissue = np.where(head + 0.16 * generate_smooth_noise(13) > 0.8, np.uint8(_GREY_MATTER), np.uint8(_WHITE_MATTER))
    for offset in (-0.13, 0.13):
        tissue[compute_distance((0.05, 0, offset), (0.14, 0.33, 0.08)) < 1] = _CSF

    centre = rng.uniform(-1, 1, 3) * (0.25, 0.35, 0) + (0, 0, rng.choice([-1, 1]) * rng.uniform(0.2, 0.35))
    radii = rng.uniform(0.34, 0.48, 3)
    tissue[compute_distance(centre, radii) + 0.2 * generate_smooth_noise(7) < 1] = STORED_NUMBERING.ed
    core = compute_distance(
        centre + rng.uniform(-0.04, 0.04, 3), radii * rng.uniform(0.6, 0.72)
    ) + 0.12 * generate_smooth_noise(9)
    tissue[core < 1] = STORED_NUMBERING.et if has_enhancement else STORED_NUMBERING.ncr
    tissue[core < (0.6 if grade == "HGG" else 0.78)] = STORED_NUMBERING.ncr
    brain = head < 1
    tissue[~brain] = 0

    images = np.zeros((4, *shape), np.int16)
    brain_tissue = tissue[brain]
    for image, means in zip(images, _MEAN_INTENSITIES.T, strict=True):
        # Each scan has its own gain and its own low-frequency bias field.
        signal = means[brain_tissue] * (1 + 0.05 * generate_smooth_noise(2)[brain]) + _NOISE_STD * rng.standard_normal(
            brain_tissue.size
        )
        image[brain] = np.maximum(signal * rng.uniform(0.6, 1.6), 1)
    return images, np.where(tissue < _WHITE_MATTER, tissue, 0)
