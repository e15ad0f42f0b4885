"""Synthetic cases, and nnU-Net's loader and transforms as the reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy import ndimage

from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, update_sampling_locations
from nnunet_mambaformer.training.data.augmentation import Augmentation, AugmentationParameters
from nnunet_mambaformer.training.data.case_cache import CaseCache
from nnunet_mambaformer.training.data.device_loader import DeviceLoader

PATCH = (16, 20, 13)
FLAT_PATCH = (4, 20, 17)
MASKS = (True, False, True)

_PLAIN = {"background": 0, "a": 1, "b": 2, "c": 3}
_REGIONS = {"background": 0, "whole": (1, 2, 3), "core": (2, 3), "enhancing": 3}
LABELS = {
    "plain": LabelManager(_PLAIN, None),
    "plain, ignore": LabelManager({**_PLAIN, "ignore": 4}, None),
    "regions": LabelManager(_REGIONS, [1, 2, 3]),
    "regions, ignore": LabelManager({**_REGIONS, "ignore": 4}, [1, 2, 3]),
}


def generate_case(shape, labels, seed=0):
    """Noise with blobs of every label, in a mask that leaves out the corners."""
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(len(MASKS), *shape)).astype(np.float32)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2)
    quantiles = [0.7, 0.85, 0.93, 0.98] if labels.has_ignore_label else [0.8, 0.93, 0.98]
    seg = np.digitize(field, np.quantile(field, quantiles))
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    seg = np.where(sum(axis**2 for axis in axes) < 1.5, seg, -1).astype(np.int8)[None]
    return image, seg


def collect_class_locations(seg, labels):
    """Return the properties in which nnU-Net 2.8.1 stores a case's sampling locations."""
    keys = list(labels.foreground_regions if labels.has_regions else labels.foreground_labels)
    keys += [[-1, *labels.all_labels]] if labels.has_ignore_label else []
    return {"class_locations": DefaultPreprocessor._sample_foreground_locations(seg, keys, min_num_samples=200)}


def write_dataset(directory, cases, labels=LABELS["plain"]):
    """Write (image, seg) pairs in the format of the installed nnU-Net."""
    for index, (image, seg) in enumerate(cases):
        properties = {} if IS_NNUNET_2_9 else collect_class_locations(seg, labels)
        layout = {"chunks": (1, 16, 16, 16), "blocks": (1, 8, 8, 8), "filters": [], "filters_seg": []}
        nnUNetDatasetBlosc2.save_case(image, seg, properties, str(directory / f"case_{index}"), **layout)
    update_sampling_locations(directory, labels, thread_count=1)
    return nnUNetDatasetBlosc2(str(directory))


def create_augmentation(patch, **changes):
    trainer = SimpleNamespace(configuration_manager=SimpleNamespace(patch_size=patch), print_to_log_file=lambda _: None)
    settings = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    return replace(Augmentation(*settings, MASKS), **changes)


def create_loader(dataset, cache=None, **changes):
    settings = {
        "patch_size": PATCH,
        "batch_size": 2,
        "label_manager": LABELS["regions"],
        "augmentation": create_augmentation(changes.get("patch_size", PATCH)),
        "oversample_foreground_percent": 0.33,
        "device": torch.device("cpu"),
        "seed": 0,
        "fold": 0,
        "steps_per_epoch": 5,
    }
    return DeviceLoader(dataset, cache or CaseCache(2**30), **settings | changes)


def create_nnunet_transforms(patch, augmentation, labels):
    target = {"regions": labels.foreground_regions if labels.has_regions else None, "ignore_label": labels.ignore_label}
    if augmentation is None:
        return nnUNetTrainer.get_validation_transforms(None, **target)
    return nnUNetTrainer.get_training_transforms(
        patch,
        augmentation.rotation,
        None,
        augmentation.mirror_axes,
        augmentation.dummy_2d,
        augmentation.use_mask_for_norm,
        **target,
    )


class ParameterRecorder:
    """Records the parameters that nnU-Net's transforms sample, and converts them to `AugmentationParameters`."""

    def __init__(self, transforms):
        self._records = []
        for transform in transforms.transforms:
            self._wrap_transform(transform.transform if isinstance(transform, RandomTransform) else transform)

    def _wrap_transform(self, transform):
        sample_parameters = transform.get_parameters
        transform.benchmark = False

        def get_parameters(**sample):
            parameters = sample_parameters(**sample)
            # Seed nnU-Net's noise, so that the device loader can use the same seed.
            seed = np.random.randint(2**31)
            torch.default_generator.manual_seed(seed)
            self._records.append((type(transform).__name__, parameters, seed))
            return parameters

        transform.get_parameters = get_parameters

    def pop_parameters(self):
        matrix, intensity, mirror_axes = None, {}, ()
        for class_name, parameters, seed in self._records:
            if class_name == "SpatialTransform" and parameters["affine"] is not None:
                matrix = np.eye(3)
                matrix[-len(parameters["affine"]) :, -len(parameters["affine"]) :] = parameters["affine"]
            elif class_name == "MirrorTransform":
                mirror_axes = tuple(parameters["axes"])
            elif class_name == "GaussianNoiseTransform":
                assert parameters["apply_mask"].all()
                intensity["noise"] = {"sigma": parameters["sigmas"], "seed": seed}
            elif class_name == "GaussianBlurTransform":
                channels = np.flatnonzero(parameters["apply_to_channel"]).tolist()
                intensity["blur"] = {"channels": channels, "sigmas": parameters["sigmas"]}
            elif class_name == "GammaTransform":
                intensity["inverted_gamma" if parameters["invert_image"][0] else "gamma"] = parameters
            elif class_name in _NAMES:
                intensity[_NAMES[class_name]] = parameters
        self._records.clear()
        return AugmentationParameters(matrix, intensity, mirror_axes)


_NAMES = {
    "MultiplicativeBrightnessTransform": "brightness",
    "ContrastTransform": "contrast",
    "SimulateLowResolutionTransform": "low_resolution",
}
