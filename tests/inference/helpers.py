import csv
import json

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from click.testing import CliRunner

from nnunet_mambaformer.cli import main
from nnunet_mambaformer.nnunet_compat import find_checkpoint, load_checkpoint, save_checkpoint

SHAPE = (24, 28, 26)


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def list_images(case):
    return [case / f"{case.name}_{tag}.nii.gz" for tag in ("t1", "t1ce", "t2", "flair")]


def read_voxels(path):
    return np.asarray(nib.load(path).dataobj)


def read_volumes(output):
    with (output / "volumes.csv").open(newline="") as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


def rewrite_images(files, change):
    for file in files:
        sitk.WriteImage(change(sitk.ReadImage(file)), file)


def change_voxels(change):
    def apply_change(image):
        result = sitk.GetImageFromArray(change(sitk.GetArrayFromImage(image)))
        result.CopyInformation(image)
        return result

    return apply_change


def change_spacing(*spacing):
    def apply_change(image):
        image.SetSpacing(spacing)
        return image

    return apply_change


def find_final_checkpoint(results, fold=0):
    return find_checkpoint(results / f"fold_{fold}", "final")


def add_to_output_bias(results, value):
    path = find_final_checkpoint(results)
    checkpoint = load_checkpoint(path)
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"] += value
    save_checkpoint(checkpoint, path)
