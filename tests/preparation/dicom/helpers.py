"""Write synthetic DICOM series, and read DICOM with dcm2niix and dcmqi as independent references."""

import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid
from scipy.spatial.transform import Rotation

from nnunet_mambaformer.datasets.case_discovery import find_cases

PATIENT = {"PatientName": "Müller^Erika", "PatientID": "P0042", "PatientBirthDate": "19640812"}
PROTOCOLS = {
    "T1": {"SeriesNumber": 2, "SeriesDescription": "t1_se_tra", "RepetitionTime": 500, "EchoTime": 10},
    "T2": {"SeriesNumber": 3, "SeriesDescription": "t2_tse_tra", "RepetitionTime": 4500, "EchoTime": 100},
    "FLAIR": {
        "SeriesNumber": 4,
        "SeriesDescription": "t2_tirm_tra",
        "RepetitionTime": 9000,
        "EchoTime": 110,
        "InversionTime": 2500,
    },
    "T1ce": {
        "SeriesNumber": 5,
        "SeriesDescription": "t1_mprage",
        "RepetitionTime": 1900,
        "EchoTime": 3,
        "InversionTime": 900,
        "ContrastBolusAgent": "Dotarem",
    },
}


def create_affine(spacing=(1, 1, 2), angles=(0, 0, 0), shear=(0, 0)):
    """Return a matrix from (x, y, z) indices to LPS. `shear` is the in-plane shift per slice, in pixels."""
    matrix = np.eye(3)
    matrix[:2, 2] = shear
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation @ np.diag(spacing) @ matrix, [-31.5, 12.25, 40])


def create_voxels(shape=(7, 9, 11), seed=0):
    return np.random.default_rng(seed).integers(1, 4000, shape).astype(np.int16)


def create_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_series(directory, voxels=None, affine=None, *, is_enhanced=False, slopes=None, **attributes):
    """Write (z, y, x) `voxels` as MR files with random names and no extension. Return the paths in slice order."""
    voxels, affine = create_voxels() if voxels is None else voxels, create_affine() if affine is None else affine
    attributes = {
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": uid.EnhancedMRImageStorage if is_enhanced else uid.MRImageStorage,
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "StudyDate": "20240131",
        "StudyTime": "101500",
        "AccessionNumber": "A77",
        **PATIENT,
        **attributes,
    }
    for keyword, keys in {
        "StudyInstanceUID": ["PatientID", "StudyDate"],
        "FrameOfReferenceUID": ["PatientID", "StudyDate", "Modality"],
        "SeriesInstanceUID": ["PatientID", "StudyDate", "SeriesNumber"],
    }.items():
        attributes.setdefault(keyword, uid.generate_uid(entropy_srcs=[str(attributes.get(key)) for key in keys]))

    def format_decimals(values):
        return [f"{value:.6f}" for value in values]

    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    plane = {"ImageOrientationPatient": format_decimals((affine[:3, :2] / spacing[:2]).T.ravel())}
    slice_spacing = abs(np.linalg.det(affine)) / spacing[0] / spacing[1]
    measures = {"PixelSpacing": format_decimals(spacing[1::-1])}
    measures |= dict.fromkeys(["SliceThickness", "SpacingBetweenSlices"], f"{slice_spacing:.6f}")
    positions = [{"ImagePositionPatient": format_decimals(affine[:3] @ [0, 0, z, 1])} for z in range(len(voxels))]
    rescales = [{"RescaleSlope": slope, "RescaleIntercept": 0} for slope in slopes or [1] * len(voxels)]
    if is_enhanced:
        shared_group = create_dataset(
            PlaneOrientationSequence=[create_dataset(**plane)],
            PixelMeasuresSequence=[create_dataset(**measures)],
            MRTimingAndRelatedParametersSequence=[
                create_dataset(RepetitionTime=attributes.pop("RepetitionTime", None))
            ],
            MREchoSequence=[create_dataset(EffectiveEchoTime=attributes.pop("EchoTime", None))],
            MRModifierSequence=[create_dataset(InversionTimes=attributes.pop("InversionTime", None))],
        )
        frame_groups = [
            create_dataset(
                PlanePositionSequence=[create_dataset(**position)],
                PixelValueTransformationSequence=[create_dataset(**rescale)],
            )
            for position, rescale in zip(positions, rescales, strict=True)
        ]
        files = [
            (
                voxels,
                {"SharedFunctionalGroupsSequence": [shared_group], "PerFrameFunctionalGroupsSequence": frame_groups},
            )
        ]
    else:
        files = [(image, plane | measures | positions[z] | rescales[z]) for z, image in enumerate(voxels)]
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, (pixels, geometry) in enumerate(files, 1):
        dataset = create_dataset(**{"InstanceNumber": number} | geometry | attributes)
        dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
        paths.append(directory / f"IM{dataset.SOPInstanceUID[-12:]}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_study(directory, names=PROTOCOLS, **attributes):
    """Write a small series of each sequence into one directory. Return their paths by sequence."""
    return {
        name: write_series(directory, create_voxels(seed=seed), **PROTOCOLS[name] | attributes)
        for seed, name in enumerate(names)
    }


def write_case_as_dicom(case_directory, directory, **attributes):
    """Write the NIfTI images of a case, rounded to int16, as one study with a subdirectory per series."""
    (case,) = find_cases(case_directory, allow_missing=True).cases
    for name, path in zip(case.channels, case.images, strict=True):
        if path:
            image = nib.load(path)
            voxels, affine = np.rint(image.get_fdata()).astype(np.int16).T, np.diag([-1, -1, 1, 1]) @ image.affine
            write_series(
                directory / f"SE{PROTOCOLS[name]['SeriesNumber']}", voxels, affine, **PROTOCOLS[name] | attributes
            )


def run_tool(name, *arguments):
    """Run a program of this environment's packages."""
    result = subprocess.run(
        [Path(sys.executable).with_name(name), *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def assert_same_volume(actual, expected):
    """Compare two nibabel images in physical space, whatever their axis orders."""
    actual, expected = nib.as_closest_canonical(actual), nib.as_closest_canonical(expected)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), rtol=1e-6)


def create_nifti(voxels, affine):
    return nib.Nifti1Image(voxels.T, np.diag([-1, -1, 1, 1]) @ affine)
