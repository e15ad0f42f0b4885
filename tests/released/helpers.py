import numpy as np
import SimpleITK as sitk

CASES = [f"BraTS19_DRAWN_{number:03d}_1" for number in range(1, 7)]
RESULTS = "study/nnUNet_results/Dataset001_Study/nnUNetTrainerMambaFormer3D__nnUNetPlans__main"


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def assert_same_image(actual_path, expected_path):
    actual, expected = sitk.ReadImage(actual_path), sitk.ReadImage(expected_path)
    assert actual.IsSameImageGeometryAs(expected)
    np.testing.assert_array_equal(sitk.GetArrayViewFromImage(actual), sitk.GetArrayViewFromImage(expected))


def snapshot_files(directory, pattern="**/*"):
    """Map each matching file to its modification time and content, so that a rewrite with the same bytes shows too."""
    files = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.glob(pattern) if path.is_file()}
    assert files, f"{pattern} matches no file in {directory}"
    return files
