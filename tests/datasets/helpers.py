import hashlib

import nibabel as nib
import numpy as np


def rewrite_volume(path, change=lambda voxels: voxels, affine=None):
    """Save a file again through nibabel, with its (x, y, z) voxels changed."""
    image = nib.load(path)
    voxels = change(np.asarray(image.dataobj).copy())
    nib.save(nib.Nifti1Image(voxels, image.affine if affine is None else affine), path)


def read_voxels(path):
    return np.asarray(nib.load(path).dataobj)


def set_voxel(value, dtype=np.float32):
    def change(array):
        array = array.astype(dtype)
        array[1, 2, 3] = value
        return array

    return change


def find_one(directory, pattern):
    (path,) = directory.rglob(pattern)
    return path


def hash_files(directory):
    return {
        path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.rglob("*")
        if path.is_file()
    }


def touch_files(directory, *names):
    """Create empty files, which suffice for tests that read no voxels, and return their paths."""
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths
