"""Write phantoms whose sequences are moved onto grids of their own, with SciPy and nibabel only."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunet_mambaformer.datasets.phantoms import generate_phantom

SEQUENCES = ("t1", "t1ce", "t2", "flair")
PHANTOM_SHAPE = (52, 64, 44)  # (x, y, z), in voxels of 1 mm, centred on the origin.


@dataclass
class MovedCase:
    """`motions` maps the phantom's RAS points to those of each sequence."""

    directory: Path
    motions: dict[str, np.ndarray]
    labels: np.ndarray

    def get_path(self, name):
        return self.directory / f"{self.directory.name}_{name}.nii.gz"

    def write_on_grid(self, path, voxels, sequence):
        """Write an array of the phantom's shape as it would be drawn on `sequence`, and return the written voxels."""
        image = nib.load(self.get_path(sequence))
        return write_moved_volume(path, voxels, self.motions[sequence], image.affine, image.shape, order=0)

    def measure_error_mm(self, output, sequence, reference="t1ce"):
        """Return the largest error of the stored transform over points 20 mm from the centre."""
        name = self.directory.name
        transform = sitk.ReadTransform(output / name / f"{name}_{sequence}.tfm")
        points = np.c_[np.r_[np.eye(3), -np.eye(3)] * 20, np.ones(6)]
        starts, expected = ((points @ self.motions[key].T)[:, :3] * (-1, -1, 1) for key in (reference, sequence))
        return np.linalg.norm([transform.TransformPoint(point) for point in starts.tolist()] - expected, axis=1).max()


def create_centred_affine(shape, matrix):
    return nib.affines.from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)


def write_moved_volume(path, voxels, motion, affine, shape, order):
    index_map = np.linalg.inv(motion @ create_centred_affine(PHANTOM_SHAPE, np.eye(3))) @ affine
    moved = ndimage.affine_transform(voxels, index_map, output_shape=shape, order=order)
    nib.save(nib.Nifti1Image(moved, affine), path)
    return moved


def write_moved_case(directory, seed=0, sequences=SEQUENCES, label_sequence=None):
    """Move each sequence by 6 mm and 10 degrees onto an oblique grid with permuted and flipped axes."""
    rng = np.random.default_rng(seed)
    images, labels = generate_phantom(PHANTOM_SHAPE[::-1], rng)
    directory.mkdir(parents=True)
    case = MovedCase(directory, {}, labels.T)
    for sequence in sequences:
        axis, tilt, shift = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(3, 3)))
        motion = nib.affines.from_matvec(Rotation.from_rotvec(10 * axis, degrees=True).as_matrix(), 6 * shift)
        spacing = rng.uniform(1, 1.6, 3)
        axes = Rotation.from_rotvec(8 * tilt, degrees=True).as_matrix()[:, rng.permutation(3)] * rng.choice([-1, 1], 3)
        shape = np.rint(76 / spacing).astype(int)
        affine = create_centred_affine(shape, axes * spacing)
        write_moved_volume(case.get_path(sequence), images[SEQUENCES.index(sequence)].T, motion, affine, shape, order=1)
        case.motions[sequence] = motion
    if label_sequence:
        case.write_on_grid(case.get_path("seg"), case.labels, label_sequence)
    return case


def compute_dice(first, second):
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))
